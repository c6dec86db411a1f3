id: Qwen/Qwen2.5-0.5B-Instruct
revision: null
architecture: qwen2   # of the miniature under budget=rehearsal
memory: 7GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
chat_template_kwargs: null
