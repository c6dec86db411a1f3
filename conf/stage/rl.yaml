# @package _global_
# docs/rl.md explains these.
rl:
  method: null               # grpo, the default, or rft
  max_steps: 100
  epochs: null               # in place of max_steps
  batch_size: 64             # episodes in one update
  rollouts_per_example: 8
  temperature: 1.0
  temp_start: null           # it moves evenly to temp_end; each defaults to temperature
  temp_end: null
  max_tokens: 512            # in one reply
  max_length: 2048           # in a prompt and its replies
  learning_rate: 2e-5
  schedule: constant         # constant, linear or cosine
  warmup_ratio: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  scale_advantages: true     # divide by the group's standard deviation
  clip_low: 0.2
  clip_high: 0.2
  kl_weight: 0.0             # of the divergence from the SFT policy
  mask_truncated: false
  teacher: null              # a Hub id or a local folder, to distil from
  teacher_weight: 1.0
  reward_weight: 1.0         # 0 learns from the teacher alone
  rft_accept_exact_only: null        # true
  rft_keep_best: null                # all of a group's accepted episodes
  rft_diversity_boost: null          # 3
  rft_diversity_threshold: null      # 0.5
  rft_force_diverse_rollouts: null   # true
  plateau_patience: null     # batches without a rise in reward; null never stops
  plateau_min_delta: null    # 0
  plateau_window: null       # 1
  max_cost_usd: null         # paid to the router's workers, over all attempts; another limit starts RL again
  max_async_level: 0         # how many steps sampling may run ahead; 0 is synchronous
  oversampling_factor: 1.0
  environments: null         # NAME: {weight, split, where, args}; null is the task itself, named train
  buffer:
    easy_threshold: null     # skip a problem whose episodes all earn at least this
    hard_threshold: null     # or at most this
    skip_epochs: 3
  filters:
    gibberish: watch         # watch or drop
    repetition: watch
    repetition_tokens: null  # 3/4 of max_tokens, and 128 at most
  eval:
    environments: null       # NAME: {split, where, args}, and any of the settings below but eval_base_model
    interval: 50
    num_examples: 64
    rollouts_per_example: 1
    eval_base_model: true
    sampling: {temperature: 0.0, max_tokens: null, chat_template_kwargs: null}
  validation:
    interval: null
    num_examples: 64
    rollouts_per_example: 1
    sampling: {temperature: 0.0, max_tokens: null, chat_template_kwargs: null}
  keep: last                 # last, or best by validation
  # These change how the stage runs, not what it computes.
  sampler: auto              # transformers or vllm; auto is vllm on a GPU where it is installed
  vllm_url: null             # a running server
  vllm_gpus: 0               # how many of the stage's GPUs are vLLM's alone
  vllm_memory: null          # its share of a GPU: 0.4, or 0.9 of its own
  vllm_args: null
  max_inflight_rollouts: null
  transcript_steps: 10
  micro_batch_tokens: null   # what fits a GPU; 1024 on a CPU
  gradient_checkpointing: null   # where a GPU needs it, and on a CPU above 1B parameters
  sample_batch_size: null    # what fits a GPU; 64 on a CPU
  checkpoint_seconds: 300
  checkpoint_steps: null
  keep_checkpoints: 2
  wandb_project: null        # set it to copy the metrics to Weights & Biases
  wandb_entity: null
  wandb_run_name: null
  tensorboard: false

stages:
  fetch_teacher:
    enabled: ${all:${eq:${training_mode},full},${if:${eq:${rl.teacher},null},false,true}}
    cmd: [python, -m, workers.fetch]
    check: [python, -m, workers.validate]
    version: 1
    args:
      id: ${rl.teacher}
      miniature: ${if:${budget.rehearsal},${model.architecture},null}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${rl.teacher}}
  rl:
    enabled: ${eq:${training_mode},full}
    cmd: [python, -m, workers.rl]
    check: [python, -m, workers.validate]
    version: 2
    settings: ${rl}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${out:sft}"
      teacher: "${first_out:fetch_teacher}"
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.rl.resources.gpus}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task_env}}
      - ${local_paths:${rl.environments}}
      - ${local_paths:${rl.eval.environments}}
    unkeyed: [device, gpus, micro_batch_tokens, sample_batch_size, checkpoint_seconds, checkpoint_steps,
              keep_checkpoints, sampler, vllm_url, vllm_gpus, vllm_memory, vllm_args, max_inflight_rollouts,
              transcript_steps, wandb_project, wandb_entity, wandb_run_name, tensorboard, api,
              gradient_checkpointing]
    grace: 60s
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
