# docs/reference/gpu.md has the settings that fit 24 GB and 80 GB.
id: google/gemma-3-1b-it   # gated: accept its licence on the Hub, and set HF_TOKEN
revision: null
architecture: gemma3_text   # of the miniature under budget=rehearsal
memory: 12GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
chat_template_kwargs: null
