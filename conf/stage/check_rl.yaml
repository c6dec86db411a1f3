# @package _global_
check_rl:
  prompts: 8
  max_tokens: ${evaluate.max_tokens}
  max_length: ${evaluate.max_length}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}

stages:
  check_rl:
    enabled: ${stages.rl.enabled}
    cmd: [python, -m, workers.check]
    check: [python, -m, workers.validate]
    version: 2
    settings: ${check_rl}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${out:rl}"
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed: [device, micro_batch_tokens, sample_batch_size]
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
