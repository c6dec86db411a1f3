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
      id: ${model.id}
      revision: ${if:${budget.rehearsal},null,${model.revision}}
      miniature: ${wiring.miniature}
    version: 1
    needs: ${wiring.early_checks}
    inputs:
    - ${local_paths:${model.id}}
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
