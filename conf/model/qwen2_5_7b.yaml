id: Qwen/Qwen2.5-7B-Instruct
revision: null
architecture: qwen2   # of the miniature under budget=rehearsal
memory: 35GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
merge_memory: 20GB   # its bf16 weights, its embeddings in fp32, and room to spare
chat_template_kwargs: null
