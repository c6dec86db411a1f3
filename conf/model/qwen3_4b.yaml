# docs/reference/gpu.md has the settings that fit 24 GB and 80 GB.
id: Qwen/Qwen3-4B
revision: null
architecture: qwen3   # of the miniature under budget=rehearsal
memory: 21GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
merge_memory: 13GB   # its bf16 weights, its embeddings in fp32, and room to spare
chat_template_kwargs: {enable_thinking: false}
