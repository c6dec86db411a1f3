# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  baselines:
    enabled: true
    cmd:
    - python
    - -m
    - workers.baselines
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${baselines}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      env: ${task_env}
      api: ${if:${wiring.calls_models},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.baselines.resources.gpus}
      output_dir: ${out:}
      vllm_service: ${if:${if:${wiring.on_gpu},true,${eq:${oc.select:stages.baselines.settings.sampler,auto},vllm}},${wiring.engine},null}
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
    version: 3
baselines:
  max_length: ${evaluate.max_length}
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  max_tokens: ${evaluate.max_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
  sampler: ${evaluate.sampler}
  vllm_url: ${evaluate.vllm_url}
  vllm_memory: ${evaluate.vllm_memory}
  vllm_args: ${evaluate.vllm_args}
  max_cost_usd: ${evaluate.max_cost_usd}
  seed: ${evaluate.seed}
  samples: ${evaluate.samples}
  sampled_problems: ${evaluate.sampled_problems}
  temperature: ${evaluate.temperature}
  max_unscored: ${evaluate.max_unscored}
  preferences: ${evaluate.preferences}
wiring:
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
  may_be_null:
  - baselines.micro_batch_tokens
  - baselines.sample_batch_size
  - baselines.vllm_url
  - baselines.vllm_memory
  - baselines.vllm_args
  - baselines.max_cost_usd
  - baselines.sampled_problems
