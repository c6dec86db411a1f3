# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  evaluate_sft:
    enabled: ${all:${stages.evaluate.enabled},${wiring.measures_sft}}
    cmd:
    - python
    - -m
    - workers.evaluate
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${evaluate}
    args:
      model: ${out:fetch}
      corpus: ${out:corpus}
      adapter: ${out:sft}
      env: ${task_env}
      api: ${if:${wiring.calls_models},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.evaluate_sft.resources.gpus}
      output_dir: ${out:}
      vllm_service: ${if:${if:${wiring.on_gpu},true,${eq:${oc.select:stages.evaluate_sft.settings.sampler,auto},vllm}},${wiring.engine},null}
      micro_batch_tokens: ${evaluate_sft.micro_batch_tokens}
      sample_batch_size: ${evaluate_sft.sample_batch_size}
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
evaluate_sft:
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  sample_batch_size: ${evaluate.sample_batch_size}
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
  rl_init: ${if:${oc.select:stages.rl.enabled,false},${oc.select:rl.init,null},null}
  later_init: ${if:${eq:${training_mode},preference},${oc.select:dpo.init,null},${wiring.rl_init}}
  trains_sft: ${eq:${wiring.later_init},null}
  init: ${if:${wiring.trains_sft},${oc.select:sft.init,null},${wiring.later_init}}
  no_init: ${eq:${wiring.init},null}
  skips_sft: ${if:${wiring.trains_sft},${eq:${sft.epochs},0},true}
  asks_for_own_demonstrations: ${eq:${sft.demonstrations},own}
  own_demonstrations: ${if:${wiring.skips_sft},false,${wiring.asks_for_own_demonstrations}}
  no_environment: ${eq:${oc.select:task.environment,null},null}
  sft_has_nothing: ${all:${eq:${task.train},null},${wiring.no_init},${eq:${wiring.own_demonstrations},false}}
  measures_sft: ${if:${wiring.no_environment},true,${eq:${wiring.sft_has_nothing},false}}
  may_be_null:
  - evaluate_sft.micro_batch_tokens
  - evaluate_sft.sample_batch_size
