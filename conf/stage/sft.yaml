# @package _global_
defaults:
  - own_demonstrations
  - _self_

sweep:
  choices:
    sft.demonstrations: [given, own]

sft:
  demonstrations: given      # or own: the starting model's replies that the reward calls right
  epochs: 1
  batch_size: 16
  learning_rate: 2e-4
  schedule: linear           # constant, linear or cosine
  warmup_ratio: 0.0
  weight_decay: 0.0
  max_grad_norm: 1.0
  lora_rank: 16
  lora_alpha: 32
  max_length: 2048           # longer rows are counted and left out
  seed: 0
  # These change how the stage runs, not its result.
  micro_batch_tokens: null   # what fits a GPU; 1024 on a CPU
  gradient_checkpointing: null   # where a GPU needs it, and on a CPU above 1B parameters
  checkpoint_seconds: 300
  checkpoint_steps: null
  keep_checkpoints: 2
  wandb_project: null        # set it to copy the metrics to Weights & Biases
  wandb_entity: null
  wandb_run_name: null
  tensorboard: false

stages:
  sft:
    cmd: [python, -m, workers.sft]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${sft}
    args:
      model: "${out:fetch}"
      # Named outright, so that switching that stage off is an error and not a quiet return to the given rows.
      corpus: "${if:${if:${eq:${sft.epochs},0},false,${eq:${sft.demonstrations},own}},${out:own_demonstrations},${first_out:demonstrate,corpus}}"
      demonstrations: null   # it chooses that folder, and is no flag
      chat_template_kwargs: ${model.chat_template_kwargs}
      step_cap: ${budget.max_steps}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.sft.resources.gpus}
      output_dir: "${out:}"
    unkeyed: [device, gpus, micro_batch_tokens, checkpoint_seconds, checkpoint_steps, keep_checkpoints,
              wandb_project, wandb_entity, wandb_run_name, tensorboard, gradient_checkpointing]
    grace: 60s
    resources:
      gpus: ${if:${eq:${device},cuda},1,0}
      memory: ${if:${eq:${device},cuda},null,${if:${budget.rehearsal},1GB,${model.memory}}}
