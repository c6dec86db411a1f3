# @package _global_
baselines:                   # follows `evaluate`, so that the two can be compared
  max_tokens: ${evaluate.max_tokens}
  max_length: ${evaluate.max_length}
  samples: ${evaluate.samples}
  sampled_problems: ${evaluate.sampled_problems}
  temperature: ${evaluate.temperature}
  seed: ${evaluate.seed}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  sampler: ${evaluate.sampler}
  vllm_url: ${evaluate.vllm_url}
  vllm_memory: ${evaluate.vllm_memory}
  vllm_args: ${evaluate.vllm_args}
  max_cost_usd: ${evaluate.max_cost_usd}

stages:
  baselines:
    enabled: true
    cmd: [python, -m, workers.baselines]
    check: [python, -m, workers.validate]
    version: 2
    settings: ${baselines}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.baselines.resources.gpus}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed: [device, gpus, micro_batch_tokens, sample_batch_size, sampler, vllm_url, vllm_memory, vllm_args,
              api, max_cost_usd]
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
