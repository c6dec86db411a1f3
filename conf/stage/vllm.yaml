# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
services:
  vllm:
    enabled: true
    cmd:
    - python
    - -m
    - workers.serve
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${vllm}
    args:
      model: ${out:fetch}
      device: ${device}
      gpu_dtype: ${oc.select:gpu_dtype,null}
      output_dir: ${out:}
      host: ${host:}
      port: ${port:}
      lora_rank: ${max:64,${oc.select:sft.lora_rank,null}}
      max_length: ${max:${oc.select:rl.max_length,null},${oc.select:evaluate.max_length,null},${oc.select:baselines.max_length,null},${oc.select:own_demonstrations.max_length,null}}
    unkeyed:
    - host
    - port
    - device
    - use
    resources:
      gpus: ${wiring.gpus}
      gpu_memory: ${wiring.gpu_memory}
      memory: ${wiring.memory}
      cpus: 0
    version: 1
    optional: true
    ready: /health
vllm:
  max_loras: 8
  args: null
  use: auto
wiring:
  on_gpu: ${eq:${device},cuda}
  gpus: ${if:${wiring.on_gpu},1,0}
  gpu_memory: ${if:${oc.select:share_gpus,false},auto,null}
  cpu_memory: ${if:${budget.rehearsal},1GB,${model.memory}}
  memory: ${if:${wiring.on_gpu},null,${wiring.cpu_memory}}
