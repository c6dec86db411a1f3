# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  report:
    enabled: true
    cmd:
    - python
    - -m
    - workers.report
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${report}
    args:
      trials: ${trials:}
      output_dir: ${out:}
    scope: sweep
    version: 4
    preload: ${wiring.libraries}
report:
  title: null
  license: null
wiring:
  libraries:
  - torch
  - transformers
  - peft
  - pydantic.main
  - pydantic.fields
  - transformers.models.llama.modeling_llama
  - transformers.models.qwen2.modeling_qwen2
  - transformers.models.qwen3.modeling_qwen3
