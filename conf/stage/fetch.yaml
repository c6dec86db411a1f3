# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  fetch:
    enabled: true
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
      id: ${if:${wiring.keeps_model},${model.id},${wiring.init}}
      revision: ${if:${budget.rehearsal},null,${if:${wiring.keeps_model},${model.revision},null}}
      miniature: ${wiring.miniature}
      as_init: ${if:${wiring.keeps_model},null,true}
    version: 1
    needs: ${wiring.early_checks}
    inputs:
    - ${if:${wiring.keeps_model},${local_paths:${model.id}},${files_in:${wiring.init},${wiring.model_files}}}
    preload: ${wiring.miniature_libraries}
wiring:
  miniature: ${if:${budget.rehearsal},${model.architecture},null}
  early_checks: ${if:${router.enabled},[check_workers],[]}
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
  init: ${if:${wiring.trains_sft},${oc.select:sft.init,null},${wiring.later_init}}
  no_init: ${eq:${wiring.init},null}
  init_adapter: ${files_in:${wiring.init},[adapter_config.json,adapter/adapter_config.json]}
  keeps_model: ${if:${wiring.no_init},true,${if:${wiring.init_adapter},true,false}}
  model_files:
  - '*.safetensors'
  - '*.bin'
  - '*config.json'
  - '*token*'
  - '*.index.json'
  - vocab.json
  - merges.txt
  - '*.jinja'
  - '*.model'
  - model
  - artifact.json
