# docs/reference/gpu.md has the settings that fit 24 GB and 80 GB.
id: meta-llama/Llama-3.1-8B-Instruct   # gated: accept its licence on the Hub, and set HF_TOKEN
revision: null
architecture: llama   # of the miniature under budget=rehearsal
memory: 37GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
merge_memory: 21GB   # its bf16 weights, its embeddings in fp32, and room to spare
chat_template_kwargs: null
