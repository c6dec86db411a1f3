id: Qwen/Qwen3-0.6B
revision: null
architecture: qwen3   # of the miniature under budget=rehearsal
memory: 8GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
chat_template_kwargs: {enable_thinking: false}
