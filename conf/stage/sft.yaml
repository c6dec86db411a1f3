# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
defaults:
- own_demonstrations
- _self_
sweep:
  choices:
    sft.demonstrations:
    - given
    - own
    model.tuning:
    - lora
    - qlora
    - full
model:
  tuning: lora
stages:
  sft:
    enabled: true
    cmd:
    - python
    - -m
    - workers.sft
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${sft}
    args:
      model: ${out:fetch}
      corpus: ${wiring.demonstrations}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.sft.resources.gpus}
      nodes: ${oc.select:stages.sft.resources.nodes,null}
      output_dir: ${out:}
      demonstrations: null
      held_out: ${if:${eq:${sft.validation.interval},null},null,${out:corpus}}
      hand_on: ${wiring.later_init}
      optional: ${if:${wiring.no_environment},null,true}
      tuning: ${if:${eq:${wiring.tuning},lora},null,${wiring.tuning}}
      planned: ${if:${wiring.no_init},null,${wiring.planned}}
      validation: ${if:${eq:${sft.validation},{interval:null,num_examples:64}},null,${sft.validation}}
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
    - planned
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
    inputs:
    - ${files_in:${wiring.init},${wiring.adapter_files}}
    - ${files_in:${if:${sft.init_optimizer},${sft.init},null},[checkpoints/step-*.pt]}
    preload: ${wiring.libraries}
    version: 2
    uses:
      corpus:
      - sft.jsonl
    grows:
    - max_steps
    - epochs
    disposable:
    - checkpoints/*
    grace: 60s
sft:
  max_length: 2048
  micro_batch_tokens: null
  learning_rate: ${if:${wiring.tunes_all},0.00002,0.0002}
  schedule: linear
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
  lora_rank: 16
  lora_alpha: 32
  lora_targets: null
  lora_dropout: null
  lora_rslora: null
  lora_dora: null
  lora_embeddings: null
  init: null
  init_optimizer: null
  demonstrations: given
wiring:
  preference_training: ${eq:${training_mode},preference}
  has_dpo: ${all:${wiring.preference_training},${oc.select:stages.dpo.enabled,false}}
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
  init: ${if:${wiring.trains_sft},${oc.select:sft.init,null},${wiring.later_init}}
  no_init: ${eq:${wiring.init},null}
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
  skips_sft: ${if:${wiring.trains_sft},${eq:${sft.epochs},0},true}
  asks_for_own_demonstrations: ${eq:${sft.demonstrations},own}
  own_demonstrations: ${if:${wiring.skips_sft},false,${wiring.asks_for_own_demonstrations}}
  demonstrations: ${if:${wiring.own_demonstrations},${out:own_demonstrations},${first_out:demonstrate,corpus}}
  planned:
    model: ${model.id}
    revision: ${model.revision}
    rehearsal: ${budget.rehearsal}
    own_demonstrations: ${wiring.asks_for_own_demonstrations}
    next_stage: ${if:${wiring.has_dpo},dpo,rl}
  no_environment: ${eq:${oc.select:task.environment,null},null}
