# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  corpus:
    enabled: true
    cmd:
    - python
    - -m
    - workers.corpus
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${corpus}
    args:
      output_dir: ${out:}
      data: ${out:bootstrap}
      system: ${task.system}
      preferences: ${if:${wiring.preference_training},true,null}
      tools: ${oc.select:task.tools,null}
    version: 2
    inputs:
    - ${local_paths:${oc.select:task.tools,null}}
    preload: ${if:${eq:${oc.select:task.tools,null},null},[],${wiring.libraries}}
corpus:
  size: all
  sft_rows: null
  rl_rows: null
  validation_rows: null
  test_rows: null
  disjoint: null
  seed: 0
wiring:
  preference_training: ${eq:${training_mode},preference}
  libraries:
  - torch
  - transformers
  - peft
  - pydantic.main
  - pydantic.fields
  - transformers.models.llama.modeling_llama
  - transformers.models.qwen2.modeling_qwen2
  - transformers.models.qwen3.modeling_qwen3
