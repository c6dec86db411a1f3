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
      corpus: ${if:${wiring.own_demonstrations},${out:own_demonstrations},${first_out:demonstrate,corpus}}
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.sft.resources.gpus}
      output_dir: ${out:}
      demonstrations: null
    unkeyed:
    - device
    - micro_batch_tokens
    - gpus
    - gradient_checkpointing
    - checkpoint_seconds
    - checkpoint_steps
    - keep_checkpoints
    - wandb_project
    - wandb_entity
    - wandb_run_name
    - tensorboard
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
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
  learning_rate: 0.0002
  schedule: linear
  warmup_ratio: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  seed: 0
  gradient_checkpointing: null
  checkpoint_seconds: 300
  checkpoint_steps: null
  keep_checkpoints: 2
  wandb_project: null
  wandb_entity: null
  wandb_run_name: null
  tensorboard: false
  epochs: 1
  max_steps: null
  batch_size: 16
  lora_rank: 16
  lora_alpha: 32
  demonstrations: given
wiring:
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
  skips_sft: ${eq:${sft.epochs},0}
  asks_for_own_demonstrations: ${eq:${sft.demonstrations},own}
  own_demonstrations: ${if:${wiring.skips_sft},false,${wiring.asks_for_own_demonstrations}}
