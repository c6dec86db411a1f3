id: Qwen/Qwen3.5-2B
revision: null
architecture: qwen3_5   # of the miniature under budget=rehearsal
memory: 12GB   # of a stage on a CPU, in fp32, at 1024 tokens a micro-batch
chat_template_kwargs: {enable_thinking: false}
