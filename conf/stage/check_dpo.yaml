# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  check_dpo:
    enabled: ${wiring.has_dpo}
    cmd:
    - python
    - -m
    - workers.check
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${check_dpo}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:dpo}
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      output_dir: ${out:}
    unkeyed:
    - device
    - micro_batch_tokens
    - sample_batch_size
    inputs:
    - ${local_paths:${task_env}}
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
    preload: ${wiring.libraries}
    version: 3
check_dpo:
  max_length: ${evaluate.max_length}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  max_tokens: ${evaluate.max_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  prompts: 8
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
  may_be_null:
  - check_dpo.micro_batch_tokens
  - check_dpo.sample_batch_size
