# @package _global_
# Runs with sft.demonstrations=own. No setting of SFT or RL is in its key, so trials that differ in those share it.
own_demonstrations:
  problems: ${corpus.sft_rows}   # null tries all of SFT's rows
  samples: 4                 # replies to each problem
  temperature: 0.7
  max_tokens: 512            # in one reply
  max_length: 2048           # in a prompt and its replies
  rows_per_problem: null     # null keeps every distinct right reply
  min_reward: null           # what a kept reply must earn; null is over 0, or 1 for one that has no verdict
  seed: 0
  # These change how the stage runs, not its result.
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  sampler: ${evaluate.sampler}
  vllm_url: ${evaluate.vllm_url}
  vllm_memory: ${evaluate.vllm_memory}
  vllm_args: ${evaluate.vllm_args}

stages:
  own_demonstrations:
    enabled: ${if:${eq:${sft.epochs},0},false,${eq:${sft.demonstrations},own}}
    cmd: [python, -m, workers.own_demonstrations]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${own_demonstrations}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      dry_run: ${if:${budget.rehearsal},true,${eq:${budget.name},smoke}}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.own_demonstrations.resources.gpus}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed: [device, gpus, micro_batch_tokens, sample_batch_size, sampler, vllm_url, vllm_memory, vllm_args]
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
