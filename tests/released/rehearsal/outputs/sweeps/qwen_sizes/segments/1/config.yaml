root: outputs
sweep:
  name: null
  params:
    model:
    - qwen2_5_0_5b
    - qwen2_5_1_5b
    - qwen2_5_3b
  cases: []
  choices:
    device:
    - auto
    - cuda
    - cpu
    training_mode:
    - full
    - sft-baseline
  without_gpus:
    budget: smoke
  metric: ${if:${stages.evaluate.enabled},evaluate.validation_${if:${eq:${task.reward},null},loss,accuracy},null}
  goal: ${if:${eq:${sweep.metric},evaluate.validation_loss},min,max}
  average_over: []
  require: []
  caveat: '${if:${router.enabled},${if:${router.stand_ins},''The workers are stand-ins:
    their prices are made up, and nothing was paid.'',null},null}'
  search:
    method: grid
    trials: null
    seed: 0
    startup: null
    parallel: null
  prune:
    method: null
    stage: null
    metric: null
    goal: null
    min_step: null
    factor: null
cluster:
  address: null
  cpus: 2
  gpus: null
  memory: null
  dashboard: false
  autoscale: auto
stages:
  check_workers:
    enabled: ${router.enabled}
    cmd:
    - python
    - -m
    - workers.check_workers
    check:
    - python
    - -m
    - workers.validate
    version: 1
    args:
      router:
        stand_ins: ${router_env.stand_ins}
        workers: ${router_env.workers}
      api: ${router.api}
      output_dir: ${out:}
    unkeyed:
    - api
  bootstrap:
    cmd:
    - python
    - -m
    - workers.bootstrap
    check:
    - python
    - -m
    - workers.validate
    version: 1
    needs: ${if:${router.enabled},[check_workers],[]}
    settings: ${bootstrap}
    args:
      train: ${task.train}
      validation: ${task.validation}
      test: ${task.test}
      splits: ${task.splits}
      prompt: ${task.prompt}
      answer: ${task.answer}
      demonstration: ${task.demonstration}
      answer_pattern: ${task.answer_pattern}
      rehearsal: ${if:${budget.rehearsal},${task.rehearsal},null}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task.train}}
    - ${local_paths:${task.validation}}
    - ${local_paths:${task.test}}
    - ${local_paths:${task.splits}}
  fetch:
    cmd:
    - python
    - -m
    - workers.fetch
    check:
    - python
    - -m
    - workers.validate
    version: 1
    needs: ${if:${router.enabled},[check_workers],[]}
    args:
      id: ${model.id}
      revision: ${if:${budget.rehearsal},null,${model.revision}}
      miniature: ${if:${budget.rehearsal},${model.architecture},null}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${model.id}}
  corpus:
    cmd:
    - python
    - -m
    - workers.corpus
    check:
    - python
    - -m
    - workers.validate
    version: 1
    settings: ${corpus}
    args:
      data: ${out:bootstrap}
      system: ${task.system}
      output_dir: ${out:}
  demonstrate:
    enabled: ${router.enabled}
    cmd:
    - python
    - -m
    - workers.demonstrate
    check:
    - python
    - -m
    - workers.validate
    version: 1
    settings: ${demonstrate}
    args:
      corpus: ${out:corpus}
      router:
        stand_ins: ${router_env.stand_ins}
        workers: ${router_env.workers}
        max_steps_per_traj: ${router_env.max_steps_per_traj}
        reply_characters: ${router_env.reply_characters}
      api: ${router.api}
      problem_cap: ${budget.max_problems}
      output_dir: ${out:}
    unkeyed:
    - api
  sft:
    cmd:
    - python
    - -m
    - workers.sft
    check:
    - python
    - -m
    - workers.validate
    version: 1
    settings: ${sft}
    args:
      model: ${out:fetch}
      corpus: ${first_out:demonstrate,corpus}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      device: ${device}
      gpus: ${stages.sft.resources.gpus}
      output_dir: ${out:}
    unkeyed:
    - device
    - gpus
    - micro_batch_tokens
    - checkpoint_seconds
    - checkpoint_steps
    - keep_checkpoints
    - wandb_project
    - wandb_entity
    - wandb_run_name
    - tensorboard
    - gradient_checkpointing
    grace: 60s
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  fetch_teacher:
    enabled: ${all:${eq:${training_mode},full},${if:${eq:${rl.teacher},null},false,true}}
    cmd:
    - python
    - -m
    - workers.fetch
    check:
    - python
    - -m
    - workers.validate
    version: 1
    args:
      id: ${rl.teacher}
      miniature: ${if:${budget.rehearsal},${model.architecture},null}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${rl.teacher}}
  rl:
    enabled: ${eq:${training_mode},full}
    cmd:
    - python
    - -m
    - workers.rl
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${rl}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:sft}
      teacher: ${first_out:fetch_teacher}
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpus: ${stages.rl.resources.gpus}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    - ${local_paths:${rl.environments}}
    - ${local_paths:${rl.eval.environments}}
    unkeyed:
    - device
    - gpus
    - micro_batch_tokens
    - sample_batch_size
    - checkpoint_seconds
    - checkpoint_steps
    - keep_checkpoints
    - sampler
    - vllm_url
    - vllm_gpus
    - vllm_memory
    - vllm_args
    - max_inflight_rollouts
    - transcript_steps
    - wandb_project
    - wandb_entity
    - wandb_run_name
    - tensorboard
    - api
    - gradient_checkpointing
    grace: 60s
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  merge:
    enabled: true
    cmd:
    - python
    - -m
    - workers.merge
    check:
    - python
    - -m
    - workers.validate
    version: 1
    settings: ${merge}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${first_out:rl,sft}
      earlier_adapter: ${if:${stages.rl.enabled},${out:sft},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      output_dir: ${out:}
    resources:
      memory: ${if:${budget.rehearsal},1GB,${model.memory}}
  check_sft:
    enabled: true
    cmd:
    - python
    - -m
    - workers.check
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${check_sft}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:sft}
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    unkeyed:
    - device
    - micro_batch_tokens
    - sample_batch_size
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  check_rl:
    enabled: ${stages.rl.enabled}
    cmd:
    - python
    - -m
    - workers.check
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${check_rl}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:rl}
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    unkeyed:
    - device
    - micro_batch_tokens
    - sample_batch_size
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  baselines:
    enabled: true
    cmd:
    - python
    - -m
    - workers.baselines
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${baselines}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpus: ${stages.baselines.resources.gpus}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    unkeyed:
    - device
    - gpus
    - micro_batch_tokens
    - sample_batch_size
    - sampler
    - vllm_url
    - vllm_memory
    - vllm_args
    - api
    - max_cost_usd
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  evaluate_sft:
    enabled: ${stages.evaluate.enabled}
    cmd:
    - python
    - -m
    - workers.evaluate
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${evaluate}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:sft}
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      micro_batch_tokens: ${evaluate_sft.micro_batch_tokens}
      sample_batch_size: ${evaluate_sft.sample_batch_size}
      device: ${device}
      gpus: ${stages.evaluate_sft.resources.gpus}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    unkeyed:
    - device
    - gpus
    - micro_batch_tokens
    - sample_batch_size
    - sampler
    - vllm_url
    - vllm_memory
    - vllm_args
    - api
    - max_cost_usd
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  evaluate:
    enabled: true
    cmd:
    - python
    - -m
    - workers.evaluate
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${evaluate}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${first_out:rl,sft}
      reuse: ${if:${stages.rl.enabled},null,${first_out:evaluate_sft}}
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpus: ${stages.evaluate.resources.gpus}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    unkeyed:
    - device
    - gpus
    - micro_batch_tokens
    - sample_batch_size
    - sampler
    - vllm_url
    - vllm_memory
    - vllm_args
    - api
    - max_cost_usd
    resources:
      gpus: ${if:${eq:${stages.evaluate.args.reuse},null},${stages.evaluate_sft.resources.gpus},0}
      memory: ${if:${eq:${stages.evaluate.args.reuse},null},${stages.evaluate_sft.resources.memory},null}
  ablations:
    enabled: ${stages.evaluate.enabled}
    cmd:
    - python
    - -m
    - workers.ablations
    check:
    - python
    - -m
    - workers.validate
    version: 1
    args:
      base: ${first_out:baselines}
      sft: ${if:${stages.rl.enabled},${first_out:evaluate_sft},${out:evaluate}}
      rl: ${if:${stages.rl.enabled},${out:evaluate},null}
      output_dir: ${out:}
  compare:
    enabled: ${stages.evaluate.enabled}
    cmd:
    - python
    - -m
    - workers.compare
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${compare}
    args:
      base: ${first_out:baselines}
      sft: ${if:${stages.rl.enabled},${first_out:evaluate_sft},${out:evaluate}}
      rl: ${if:${stages.rl.enabled},${out:evaluate},null}
      training: ${first_out:rl}
      output_dir: ${out:}
  benchmark:
    enabled: true
    cmd:
    - python
    - -m
    - workers.benchmark
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${benchmark}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${first_out:rl,sft}
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  robustness:
    enabled: ${stages.evaluate.enabled}
    cmd:
    - python
    - -m
    - workers.robustness
    check:
    - python
    - -m
    - workers.validate
    version: 1
    settings: ${robustness}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${first_out:rl,sft}
      evaluation: ${out:evaluate}
      max_tokens: ${evaluate.max_tokens}
      max_length: ${evaluate.max_length}
      env: ${task_env}
      api: ${if:${router.enabled},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpus: ${stages.robustness.resources.gpus}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    unkeyed:
    - device
    - gpus
    - micro_batch_tokens
    - sample_batch_size
    - sampler
    - vllm_url
    - vllm_memory
    - vllm_args
    - api
    - max_cost_usd
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
  report:
    enabled: true
    scope: sweep
    cmd:
    - python
    - -m
    - workers.report
    check:
    - python
    - -m
    - workers.validate
    version: 2
    settings: ${report}
    args:
      trials: ${trials:}
      output_dir: ${out:}
  publish:
    enabled: true
    scope: sweep
    cmd:
    - python
    - -m
    - workers.publish
    check:
    - python
    - -m
    - workers.validate
    version: 1
    settings: ${publish}
    args:
      trials: ${trials:}
      adapter: ${first_out:rl,sft}
      merged: ${first_out:merge}
      card: ${first_out:report}
      manifest: ${sweep_dir:}/status.json
      target: ${sweep_dir:}/best
      repo_id: ${artifact_repo_id}
      output_dir: ${out:}
    outputs:
    - ${sweep_dir:}/best
training_mode: ${if:${eq:${task.reward},null},sft-baseline,full}
artifact_repo_id: null
budget:
  name: rehearsal
  max_steps: 2
  max_problems: 8
  max_tokens: 16
  rehearsal: true
bootstrap:
  skip_bad_rows: false
  seed: 0
corpus:
  size: all
  sft_rows: null
  rl_rows: null
  validation_rows: null
  test_rows: null
  seed: 0
demonstrate:
  rows: 256
  seed: 0
sft:
  epochs: 1
  batch_size: 16
  learning_rate: 0.0002
  schedule: linear
  warmup_ratio: 0.05
  weight_decay: 0.0
  max_grad_norm: 1.0
  lora_rank: 16
  lora_alpha: 32
  max_length: 2048
  seed: 0
  micro_batch_tokens: null
  gradient_checkpointing: null
  checkpoint_seconds: 300
  checkpoint_steps: null
  keep_checkpoints: 2
  wandb_project: null
  wandb_entity: null
  wandb_run_name: null
  tensorboard: false
rl:
  method: null
  max_steps: 200
  epochs: null
  batch_size: 64
  rollouts_per_example: 8
  temperature: 1.0
  temp_start: null
  temp_end: null
  max_tokens: 512
  max_length: 2048
  learning_rate: 2.0e-05
  schedule: constant
  warmup_ratio: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  scale_advantages: true
  clip_low: 0.2
  clip_high: 0.2
  kl_weight: 0.0
  mask_truncated: false
  teacher: null
  teacher_weight: 1.0
  reward_weight: 1.0
  rft_accept_exact_only: null
  rft_keep_best: null
  rft_diversity_boost: null
  rft_diversity_threshold: null
  rft_force_diverse_rollouts: null
  plateau_patience: null
  plateau_min_delta: null
  plateau_window: null
  max_cost_usd: null
  max_async_level: 0
  oversampling_factor: 1.0
  environments: null
  buffer:
    easy_threshold: null
    hard_threshold: null
    skip_epochs: 3
  filters:
    gibberish: watch
    repetition: watch
    repetition_tokens: null
  eval:
    environments: null
    interval: 50
    num_examples: 64
    rollouts_per_example: 1
    eval_base_model: true
    sampling:
      temperature: 0.0
      max_tokens: null
      chat_template_kwargs: null
  validation:
    interval: null
    num_examples: 64
    rollouts_per_example: 1
    sampling:
      temperature: 0.0
      max_tokens: null
      chat_template_kwargs: null
  keep: last
  sampler: auto
  vllm_url: null
  vllm_gpus: 0
  vllm_memory: null
  vllm_args: null
  max_inflight_rollouts: null
  transcript_steps: 10
  micro_batch_tokens: null
  gradient_checkpointing: null
  sample_batch_size: null
  checkpoint_seconds: 300
  checkpoint_steps: null
  keep_checkpoints: 2
  wandb_project: null
  wandb_entity: null
  wandb_run_name: null
  tensorboard: false
merge:
  dtype: auto
  max_relative_gap: 0.25
check_sft:
  prompts: 8
  max_tokens: ${evaluate.max_tokens}
  max_length: ${evaluate.max_length}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
check_rl:
  prompts: 8
  max_tokens: ${evaluate.max_tokens}
  max_length: ${evaluate.max_length}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
baselines:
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
evaluate_sft:
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
evaluate:
  max_tokens: 512
  max_length: 2048
  samples: 4
  sampled_problems: 256
  temperature: 1.0
  seed: 0
  micro_batch_tokens: null
  sample_batch_size: null
  sampler: auto
  vllm_url: null
  vllm_memory: null
  vllm_args: null
  max_cost_usd: null
compare:
  max_exploit_rate: 0.35
  max_reward_gap: 0.25
  min_validity: 0.8
  high_reward: null
benchmark:
  prompts: 16
  max_tokens: ${evaluate.max_tokens}
  max_length: ${evaluate.max_length}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
robustness:
  problems: 256
  perturbations:
  - typos
  - case
  - spacing
  - distraction
  seed: 0
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  sampler: ${evaluate.sampler}
  vllm_url: ${evaluate.vllm_url}
  vllm_memory: ${evaluate.vllm_memory}
  vllm_args: ${evaluate.vllm_args}
  max_cost_usd: ${evaluate.max_cost_usd}
report:
  title: null
  license: null
publish:
  upload: ${if:${budget.rehearsal},false,true}
  private: true
device: auto
model:
  id: Qwen/Qwen2.5-0.5B-Instruct
  revision: null
  architecture: qwen2
  memory: 7GB
  chat_template_kwargs: null
router:
  enabled: false
  workers: null
  stand_ins: ${budget.rehearsal}
  max_steps_per_traj: 8
  reply_characters: 300
  api:
    concurrency: 8
    timeout: 60
    retries: 3
  rewards:
    correct: 7.0
    partial: 1.5
    wrong: -1.5
    plan_first: 0.5
    verify_finish: 1.0
    no_verify: -0.5
    sig_correct: 0.5
    sig_ignored: -1.0
    step_cost: -0.05
    max_step: -2.0
    repeat3: -0.3
    plan_late: -0.5
    diversity: 1.5
    cross_verify: 1.0
    early_exit: 1.0
    single_model: -1.5
    long_wrong: -1.0
    error_recover: 1.0
    intermediate_answer: 0.3
    clear_verification: 0.2
    stuck_same_worker: -0.3
    low_confidence_switch: 0.4
router_env:
  stand_ins: ${router.stand_ins}
  workers: ${if:${router.stand_ins},null,${router.workers}}
  max_steps_per_traj: ${router.max_steps_per_traj}
  reply_characters: ${router.reply_characters}
  rewards: ${router.rewards}
task:
  name: gsm8k
  train:
  - hub: openai/gsm8k
    config: main
  validation: null
  test:
  - hub: openai/gsm8k
    config: main
  splits: null
  prompt: question
  answer: answer
  demonstration: null
  answer_pattern: '####\s*(.+)$'
  system: 'Solve the problem step by step. End with a line of the form: #### NUMBER'
  reward: numeric
  reward_args: null
  reward_files: null
  reward_modes: null
  reward_mode: null
  check: null
  rehearsal: arithmetic
task_env:
  reward: ${task.reward}
  reward_args: ${task.reward_args}
  reward_files: ${task.reward_files}
  reward_modes: ${task.reward_modes}
  reward_mode: ${task.reward_mode}
  check: ${task.check}
  router: ${if:${router.enabled},${router_env},null}
