# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  fetch_teacher:
    enabled: ${all:${wiring.full_training},${wiring.has_teacher}}
    cmd:
    - python
    - -m
    - workers.fetch
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    args:
      output_dir: ${out:}
      id: ${rl.teacher}
      revision: null
      miniature: ${wiring.miniature}
      as_init: null
    version: 1
    inputs:
    - ${local_paths:${rl.teacher}}
    preload: ${wiring.miniature_libraries}
  rl:
    enabled: ${wiring.full_training}
    cmd:
    - python
    - -m
    - workers.rl
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${rl}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:sft}
      env: ${task_env}
      api: ${if:${wiring.calls_models},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.rl.resources.gpus}
      nodes: ${oc.select:stages.rl.resources.nodes,null}
      output_dir: ${out:}
      vllm_service: ${if:${if:${wiring.on_gpu},true,${eq:${oc.select:stages.rl.settings.sampler,auto},vllm}},${wiring.engine},null}
      teacher: ${first_out:fetch_teacher}
      demonstrations: ${if:${eq:${oc.select:rl.imitation_weight,null},null},null,${wiring.demonstrations}}
    unkeyed:
    - device
    - micro_batch_tokens
    - gpus
    - nodes
    - shard
    - gradient_checkpointing
    - checkpoint_seconds
    - checkpoint_steps
    - keep_checkpoints
    - wandb_project
    - wandb_entity
    - wandb_run_name
    - mlflow_experiment
    - tensorboard
    - sample_batch_size
    - sampler
    - vllm_url
    - vllm_memory
    - vllm_args
    - vllm_service
    - api
    - max_inflight_rollouts
    - vllm_gpus
    - transcript_steps
    inputs:
    - ${local_paths:${task_env}}
    - ${local_paths:${rl.environments}}
    - ${local_paths:${rl.eval.environments}}
    - ${local_paths:${oc.select:rl.loss,null}}
    - ${local_paths:${oc.select:rl.advantage,null}}
    - ${local_paths:${oc.select:rl.filter,null}}
    - ${files_in:${rl.init},${wiring.adapter_files}}
    - ${files_in:${if:${rl.init_optimizer},${rl.init},null},[checkpoints/step-*.pt]}
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
    preload: ${wiring.libraries}
    version: 3
    uses:
      corpus:
      - rl.jsonl
      sft: ${wiring.used_of_sft}
    grows:
    - epochs
    - max_steps
    - max_cost_usd
    disposable:
    - checkpoints/*
    grace: 60s
rl:
  max_length: 2048
  micro_batch_tokens: null
  learning_rate: ${if:${wiring.tunes_all},0.000002,0.00002}
  schedule: constant
  decay_ratio: null
  min_learning_rate: null
  warmup_ratio: 0.0
  warmup_steps: null
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  shard: null
  gradient_checkpointing: null
  checkpoint_seconds: 300
  checkpoint_steps: null
  keep_checkpoints: 2
  wandb_project: null
  wandb_entity: null
  wandb_run_name: null
  mlflow_experiment: null
  tensorboard: false
  max_tokens: 512
  sample_batch_size: null
  sampler: auto
  vllm_url: null
  vllm_memory: null
  vllm_args: null
  max_cost_usd: null
  loss: null
  loss_args: null
  advantage: null
  advantage_args: null
  filter: null
  filter_args: null
  max_sampling_rounds: null
  importance_cap: null
  batch_passes: null
  minibatches: null
  imitation_weight: null
  imitation_batch_size: null
  teacher_context: null
  self_teacher: null
  environments: null
  method: null
  max_steps: 100
  epochs: null
  batch_size: 64
  rollouts_per_example: 8
  temperature: 1.0
  temp_start: null
  temp_end: null
  rft_accept_exact_only: null
  rft_keep_best: null
  rft_diversity_boost: null
  rft_diversity_threshold: null
  rft_force_diverse_rollouts: null
  plateau_patience: null
  plateau_min_delta: null
  plateau_window: null
  scale_advantages: true
  clip_low: 0.2
  clip_high: 0.2
  kl_weight: 0.0
  mask_truncated: false
  teacher_weight: 1.0
  reward_weight: 1.0
  buffer:
    easy_threshold: null
    hard_threshold: null
    skip_epochs: 3
  filters:
    gibberish: watch
    repetition: watch
    repetition_tokens: null
  max_async_level: 0
  oversampling_factor: 1.0
  max_inflight_rollouts: null
  vllm_gpus: 0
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
  transcript_steps: 10
  init: null
  init_optimizer: null
  teacher: null
wiring:
  on_gpu: ${eq:${device},cuda}
  gpus: ${if:${wiring.on_gpu},1,0}
  gpu_memory: ${if:${oc.select:share_gpus,false},auto,null}
  cpu_memory: ${if:${budget.rehearsal},1GB,${model.memory}}
  memory: ${if:${wiring.on_gpu},null,${wiring.cpu_memory}}
  miniature: ${if:${budget.rehearsal},${model.architecture},null}
  calls_models: ${if:${router.enabled},true,${has:[${task.reward},${oc.select:task.check,null},${oc.select:rl.environments,null},${oc.select:rl.eval.environments,null}],judge}}
  has_engine: ${oc.select:services.vllm.enabled,false}
  engine: ${if:${wiring.has_engine},${service:vllm},null}
  libraries:
  - torch
  - transformers
  - peft
  - pydantic.main
  - pydantic.fields
  - transformers.models.llama.modeling_llama
  - transformers.models.qwen2.modeling_qwen2
  - transformers.models.qwen3.modeling_qwen3
  miniature_libraries: ${if:${budget.rehearsal},${wiring.libraries},[]}
  rl_init: ${if:${oc.select:stages.rl.enabled,false},${oc.select:rl.init,null},null}
  later_init: ${if:${eq:${training_mode},preference},${oc.select:dpo.init,null},${wiring.rl_init}}
  trains_sft: ${eq:${wiring.later_init},null}
  adapter_files:
  - adapter_config.json
  - adapter_model.*
  - adapter/adapter_config.json
  - adapter/adapter_model.*
  - artifact.json
  - adapter_quantization.json
  - adapter/adapter_quantization.json
  tuning: ${oc.select:model.tuning,lora}
  tunes_all: ${eq:${wiring.tuning},full}
  used_of_sft: ${if:${wiring.trains_sft},null,${if:${wiring.tunes_all},[model/*],[adapter/*]}}
  full_training: ${eq:${training_mode},full}
  no_teacher: ${eq:${rl.teacher},null}
  has_teacher: ${if:${wiring.no_teacher},false,true}
  skips_sft: ${if:${wiring.trains_sft},${eq:${sft.epochs},0},true}
  asks_for_own_demonstrations: ${eq:${sft.demonstrations},own}
  own_demonstrations: ${if:${wiring.skips_sft},false,${wiring.asks_for_own_demonstrations}}
  demonstrations: ${if:${wiring.own_demonstrations},${out:own_demonstrations},${first_out:demonstrate,corpus}}
