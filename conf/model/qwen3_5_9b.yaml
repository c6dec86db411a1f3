# docs/reference/gpu.md has the settings that fit 24 GB and 80 GB.
id: Qwen/Qwen3.5-9B
revision: null
architecture: qwen3_5   # of the miniature under budget=rehearsal
memory: 44GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
merge_memory: 27GB   # its bf16 weights, its embeddings in fp32, and room to spare
chat_template_kwargs: {enable_thinking: false}
