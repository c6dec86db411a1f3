# @package _global_
evaluate:
  max_tokens: 512            # in one reply
  max_length: 2048           # in a prompt and its replies
  # These change how the stage runs, not its result.
  micro_batch_tokens: null   # 8192 on a GPU, 1024 on a CPU
  sample_batch_size: null    # 128 on a GPU, 64 on a CPU

stages:
  evaluate:
    cmd: [python, -m, workers.evaluate]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${evaluate}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${first_out:rl,sft}"
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed: [device, micro_batch_tokens, sample_batch_size]
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
