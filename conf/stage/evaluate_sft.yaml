# @package _global_
# A stage of its own, so that all trials with one SFT adapter share it, in both training modes.
evaluate_sft:                # all else is `evaluate`'s
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}

stages:
  evaluate_sft:
    enabled: ${stages.evaluate.enabled}
    cmd: [python, -m, workers.evaluate]
    check: [python, -m, workers.validate]
    version: 2
    settings: ${evaluate}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${out:sft}"
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      micro_batch_tokens: ${evaluate_sft.micro_batch_tokens}
      sample_batch_size: ${evaluate_sft.sample_batch_size}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.evaluate_sft.resources.gpus}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed: [device, gpus, micro_batch_tokens, sample_batch_size, sampler, vllm_url, vllm_memory, vllm_args,
              api, max_cost_usd]
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
