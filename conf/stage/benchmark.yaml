# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  benchmark:
    enabled: true
    cmd:
    - python
    - -m
    - workers.benchmark
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${benchmark}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${wiring.final_model}
      env: ${task_env}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      output_dir: ${out:}
    inputs:
    - ${local_paths:${task_env}}
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: null
      memory: ${wiring.memory}
    preload: ${wiring.libraries}
    version: 3
benchmark:
  max_length: ${evaluate.max_length}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  max_tokens: ${evaluate.max_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  prompts: 16
wiring:
  final_model: ${first_out:${if:${oc.select:stages.dpo_reference.version,0},dpo,rl},rl,sft}
  on_gpu: ${eq:${device},cuda}
  gpus: ${if:${wiring.on_gpu},1,0}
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
  - benchmark.micro_batch_tokens
  - benchmark.sample_batch_size
