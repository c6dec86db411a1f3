# @package _global_
rl:
  max_steps: 100
  batch_size: 64             # episodes in one update
  rollouts_per_example: 8
  temperature: 1.0
  max_tokens: 512            # in one reply
  max_length: 2048           # in a prompt and its replies
  learning_rate: 2e-5
  schedule: constant         # constant, linear or cosine
  warmup_ratio: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  # These change how the stage runs, not its result.
  micro_batch_tokens: null   # 8192 on a GPU, 1024 on a CPU
  sample_batch_size: null    # 128 on a GPU, 64 on a CPU
  checkpoint_seconds: 300
  checkpoint_steps: null
  keep_checkpoints: 2

stages:
  rl:
    enabled: ${eq:${training_mode},full}
    cmd: [python, -m, workers.rl]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${rl}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${out:sft}"
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpus: ${stages.rl.resources.gpus}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed:
      [device, gpus, micro_batch_tokens, sample_batch_size, checkpoint_seconds, checkpoint_steps, keep_checkpoints]
    grace: 60s
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
