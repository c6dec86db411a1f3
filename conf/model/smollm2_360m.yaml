id: HuggingFaceTB/SmolLM2-360M-Instruct
revision: null
architecture: llama   # of the miniature under budget=rehearsal
memory: 6GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
chat_template_kwargs: null
