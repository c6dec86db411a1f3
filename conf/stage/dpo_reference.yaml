# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  dpo_reference:
    enabled: ${wiring.has_dpo}
    cmd:
    - python
    - -m
    - workers.dpo_reference
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${dpo_reference}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:sft}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      output_dir: ${out:}
      loss: ${dpo.loss}
      max_length: ${dpo.max_length}
    unkeyed:
    - device
    - micro_batch_tokens
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
    preload: ${wiring.libraries}
    version: 1
    uses:
      corpus:
      - rl.jsonl
      - validation.jsonl
      sft: ${wiring.used_of_sft}
dpo_reference:
  micro_batch_tokens: ${dpo.micro_batch_tokens}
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
  tuning: ${oc.select:model.tuning,lora}
  tunes_all: ${eq:${wiring.tuning},full}
  used_of_sft: ${if:${wiring.trains_sft},null,${if:${wiring.tunes_all},[model/*],[adapter/*]}}
  may_be_null:
  - dpo_reference.micro_batch_tokens
