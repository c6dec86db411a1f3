# @package _global_
robustness:
  problems: 256              # of the test split
  perturbations: [typos, case, spacing, distraction]
  seed: 0
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  sampler: ${evaluate.sampler}
  vllm_url: ${evaluate.vllm_url}
  vllm_memory: ${evaluate.vllm_memory}
  vllm_args: ${evaluate.vllm_args}
  max_cost_usd: ${evaluate.max_cost_usd}

stages:
  robustness:
    enabled: ${stages.evaluate.enabled}
    cmd: [python, -m, workers.robustness]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${robustness}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${first_out:rl,sft}"
      evaluation: "${out:evaluate}"
      max_tokens: ${evaluate.max_tokens}
      max_length: ${evaluate.max_length}
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.robustness.resources.gpus}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed: [device, gpus, micro_batch_tokens, sample_batch_size, sampler, vllm_url, vllm_memory, vllm_args,
              api, max_cost_usd]
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
