# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  robustness:
    enabled: ${all:${stages.evaluate.enabled},${wiring.no_environment}}
    cmd:
    - python
    - -m
    - workers.robustness
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${robustness}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${wiring.final_model}
      env: ${task_env}
      api: ${if:${wiring.calls_models},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.robustness.resources.gpus}
      output_dir: ${out:}
      vllm_service: ${if:${if:${wiring.on_gpu},true,${eq:${oc.select:stages.robustness.settings.sampler,auto},vllm}},${wiring.engine},null}
      evaluation: ${out:evaluate}
      max_tokens: ${evaluate.max_tokens}
      max_length: ${evaluate.max_length}
    unkeyed:
    - device
    - micro_batch_tokens
    - sample_batch_size
    - sampler
    - vllm_url
    - vllm_memory
    - vllm_args
    - vllm_service
    - api
    - max_cost_usd
    - gpus
    inputs:
    - ${local_paths:${task_env}}
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
    preload: ${wiring.libraries}
    version: 2
robustness:
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  sampler: ${evaluate.sampler}
  vllm_url: ${evaluate.vllm_url}
  vllm_memory: ${evaluate.vllm_memory}
  vllm_args: ${evaluate.vllm_args}
  max_cost_usd: ${evaluate.max_cost_usd}
  seed: 0
  problems: 256
  perturbations:
  - typos
  - case
  - spacing
  - distraction
wiring:
  final_model: ${first_out:${if:${oc.select:stages.dpo_reference.version,0},dpo,rl},rl,sft}
  on_gpu: ${eq:${device},cuda}
  gpus: ${if:${wiring.on_gpu},1,0}
  gpu_memory: ${if:${oc.select:share_gpus,false},auto,null}
  cpu_memory: ${if:${budget.rehearsal},1GB,${model.memory}}
  memory: ${if:${wiring.on_gpu},null,${wiring.cpu_memory}}
  calls_models: ${if:${router.enabled},true,${has:[${task.reward},${oc.select:task.check,null},${oc.select:rl.environments,null},${oc.select:rl.eval.environments,null}],judge}}
  has_engine: ${oc.select:services.vllm.enabled,false}
  engine: ${if:${wiring.has_engine},${service:vllm},null}
  libraries:
  - torch
  - transformers
  - peft
  - pydantic.main
  - pydantic.fields
  - transformers.models.llama.modeling_llama
  - transformers.models.qwen2.modeling_qwen2
  - transformers.models.qwen3.modeling_qwen3
  no_environment: ${eq:${oc.select:task.environment,null},null}
  may_be_null:
  - robustness.micro_batch_tokens
  - robustness.sample_batch_size
  - robustness.vllm_url
  - robustness.vllm_memory
  - robustness.vllm_args
  - robustness.max_cost_usd
