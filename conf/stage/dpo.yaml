# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  dpo:
    enabled: ${wiring.preference_training}
    cmd:
    - python
    - -m
    - workers.dpo
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${dpo}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:sft}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      problem_cap: ${budget.max_problems}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.dpo.resources.gpus}
      nodes: ${oc.select:stages.dpo.resources.nodes,null}
      output_dir: ${out:}
      reference: ${out:dpo_reference}
      validation: ${if:${eq:${dpo.validation},{interval:null,num_examples:64}},null,${dpo.validation}}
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
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
    inputs:
    - ${files_in:${dpo.init},${wiring.adapter_files}}
    - ${files_in:${if:${dpo.init_optimizer},${dpo.init},null},[checkpoints/step-*.pt]}
    preload: ${wiring.libraries}
    version: 1
    uses:
      corpus:
      - rl.jsonl
      - validation.jsonl
      sft: ${wiring.used_of_sft}
    grows:
    - max_steps
    - epochs
    disposable:
    - checkpoints/*
    grace: 60s
dpo:
  max_length: 2048
  micro_batch_tokens: null
  loss: dpo
  learning_rate: ${if:${wiring.tunes_all},0.000001,0.00001}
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
  epochs: 1
  max_steps: null
  batch_size: 16
  validation:
    interval: null
    num_examples: 64
  keep: null
  plateau_patience: null
  plateau_min_delta: null
  beta: 0.1
  sft_weight: 0.0
  desirable_weight: 1.0
  undesirable_weight: 1.0
  init: null
  init_optimizer: null
wiring:
  preference_training: ${eq:${training_mode},preference}
  on_gpu: ${eq:${device},cuda}
  gpus: ${if:${wiring.on_gpu},1,0}
  gpu_memory: ${if:${oc.select:share_gpus,false},auto,null}
  cpu_memory: ${if:${budget.rehearsal},1GB,${model.memory}}
  memory: ${if:${wiring.on_gpu},null,${wiring.cpu_memory}}
  libraries:
  - torch
  - transformers
  - peft
  - pydantic.main
  - pydantic.fields
  - transformers.models.llama.modeling_llama
  - transformers.models.qwen2.modeling_qwen2
  - transformers.models.qwen3.modeling_qwen3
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
