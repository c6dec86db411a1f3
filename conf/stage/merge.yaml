# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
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
    version_covers:
    - workers
    settings: ${merge}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${wiring.final_model}
      chat_template_kwargs: ${model.chat_template_kwargs}
      output_dir: ${out:}
      earlier_adapter: ${wiring.earlier_model}
    unkeyed:
    - threads
    preload: ${wiring.libraries}
    resources:
      memory: ${if:${budget.rehearsal},1GB,${oc.select:model.merge_memory,${model.memory}}}
    version: 2
    uses:
      corpus:
      - validation.jsonl
merge:
  dtype: auto
  max_relative_gap: 0.25
  threads: null
wiring:
  final_model: ${first_out:${if:${oc.select:stages.dpo_reference.version,0},dpo,rl},rl,sft}
  earlier_model: ${if:${wiring.trains_on},${out:sft},null}
  preference_training: ${eq:${training_mode},preference}
  has_dpo: ${all:${wiring.preference_training},${oc.select:stages.dpo.enabled,false}}
  trains_on: ${if:${wiring.has_dpo},true,${stages.rl.enabled}}
  libraries:
  - torch
  - transformers
  - peft
  - pydantic.main
  - pydantic.fields
  - transformers.models.llama.modeling_llama
  - transformers.models.qwen2.modeling_qwen2
  - transformers.models.qwen3.modeling_qwen3
