# @package _global_
stages:
  check_workers:
    enabled: ${router.enabled}
    cmd: [python, -m, workers.check_workers]
    check: [python, -m, workers.validate]
    version: 1
    args:
      router:
        stand_ins: ${router_env.stand_ins}
        workers: ${router_env.workers}
      api: ${router.api}
      output_dir: "${out:}"
    unkeyed: [api]
