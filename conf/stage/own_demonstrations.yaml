# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  own_demonstrations:
    enabled: ${wiring.own_demonstrations}
    cmd:
    - python
    - -m
    - workers.own_demonstrations
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${own_demonstrations}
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
      gpus: ${stages.own_demonstrations.resources.gpus}
      output_dir: ${out:}
      vllm_service: ${if:${if:${wiring.on_gpu},true,${eq:${oc.select:stages.own_demonstrations.settings.sampler,auto},vllm}},${wiring.engine},null}
      dry_run: ${if:${budget.rehearsal},true,${wiring.smoke}}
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
    uses:
      corpus:
      - sft.jsonl
      - rl.jsonl
      - training.json
own_demonstrations:
  max_length: 2048
  micro_batch_tokens: ${evaluate.micro_batch_tokens}
  max_tokens: 512
  sample_batch_size: ${evaluate.sample_batch_size}
  sampler: ${evaluate.sampler}
  vllm_url: ${evaluate.vllm_url}
  vllm_memory: ${evaluate.vllm_memory}
  vllm_args: ${evaluate.vllm_args}
  max_cost_usd: ${evaluate.max_cost_usd}
  seed: 0
  problems: ${corpus.sft_rows}
  samples: 4
  temperature: 0.7
  rows_per_problem: null
  min_reward: null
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
  skips_sft: ${if:${wiring.trains_sft},${eq:${sft.epochs},0},true}
  asks_for_own_demonstrations: ${eq:${sft.demonstrations},own}
  own_demonstrations: ${if:${wiring.skips_sft},false,${wiring.asks_for_own_demonstrations}}
  smoke: ${eq:${budget.name},smoke}
  may_be_null:
  - own_demonstrations.micro_batch_tokens
  - own_demonstrations.sample_batch_size
  - own_demonstrations.vllm_url
  - own_demonstrations.vllm_memory
  - own_demonstrations.vllm_args
  - own_demonstrations.max_cost_usd
  - own_demonstrations.problems
