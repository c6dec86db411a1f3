# @package _global_
evaluate:
  max_tokens: 512            # in one reply
  max_length: 2048           # in a prompt and its replies
  samples: 4                 # the k of avg@k and pass@k; 0 samples nothing
  sampled_problems: 256      # of each split; null for all. Greedy replies always cover all
  temperature: 1.0           # of the samples
  seed: 0
  # These change how the stage runs, not its result.
  micro_batch_tokens: null   # what fits a GPU; 1024 on a CPU
  sample_batch_size: null    # what fits a GPU; 64 on a CPU
  sampler: auto              # transformers or vllm; auto is vllm on a GPU where it is installed
  vllm_url: null             # a running server
  vllm_memory: null          # its share of the GPU: 0.4
  vllm_args: null
  max_cost_usd: null         # paid to the router's workers, by each stage that evaluates

stages:
  evaluate:
    enabled: true
    cmd: [python, -m, workers.evaluate]
    check: [python, -m, workers.validate]
    version: 2
    settings: ${evaluate}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${first_out:rl,sft}"
      # Without RL the final adapter is SFT's, which is measured already. The stage then loads no model.
      reuse: "${if:${stages.rl.enabled},null,${first_out:evaluate_sft}}"
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.evaluate.resources.gpus}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
    unkeyed: [device, gpus, micro_batch_tokens, sample_batch_size, sampler, vllm_url, vllm_memory, vllm_args,
              api, max_cost_usd]
    resources:
      gpus: ${if:${eq:${stages.evaluate.args.reuse},null},${stages.evaluate_sft.resources.gpus},0}
      memory: ${if:${eq:${stages.evaluate.args.reuse},null},${stages.evaluate_sft.resources.memory},null}
