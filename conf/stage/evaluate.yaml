# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  evaluate:
    enabled: true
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
      adapter: ${wiring.final_model}
      env: ${task_env}
      api: ${if:${wiring.calls_models},${router.api},null}
      chat_template_kwargs: ${model.chat_template_kwargs}
      problem_cap: ${budget.max_problems}
      token_cap: ${budget.max_tokens}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      gpus: ${stages.evaluate.resources.gpus}
      output_dir: ${out:}
      vllm_service: ${if:${if:${wiring.on_gpu},true,${eq:${oc.select:stages.evaluate.settings.sampler,auto},vllm}},${wiring.engine},null}
      reuse: ${if:${wiring.trains_on},null,${first_out:evaluate_sft}}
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
      gpus: ${if:${wiring.evaluates_anew},${stages.evaluate_sft.resources.gpus},0}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${if:${wiring.evaluates_anew},${stages.evaluate_sft.resources.memory},null}
    preload: ${if:${wiring.evaluates_anew},${wiring.libraries},[]}
    version: 3
evaluate:
  max_length: 2048
  micro_batch_tokens: null
  max_tokens: 512
  sample_batch_size: null
  sampler: auto
  vllm_url: null
  vllm_memory: null
  vllm_args: null
  max_cost_usd: null
  seed: 0
  samples: 4
  sampled_problems: 256
  temperature: 1.0
  max_unscored: null
  preferences: ${if:${wiring.preference_training},true,null}
wiring:
  final_model: ${first_out:${if:${oc.select:stages.dpo_reference.version,0},dpo,rl},rl,sft}
  preference_training: ${eq:${training_mode},preference}
  has_dpo: ${all:${wiring.preference_training},${oc.select:stages.dpo.enabled,false}}
  trains_on: ${if:${wiring.has_dpo},true,${stages.rl.enabled}}
  on_gpu: ${eq:${device},cuda}
  gpu_memory: ${if:${oc.select:share_gpus,false},auto,null}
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
  evaluates_anew: ${eq:${stages.evaluate.args.reuse},null}
  may_be_null:
  - evaluate.sampled_problems
