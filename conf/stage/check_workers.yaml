# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  check_workers:
    enabled: ${router.enabled}
    cmd:
    - python
    - -m
    - workers.check_workers
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    args:
      api: ${router.api}
      output_dir: ${out:}
      router:
        stand_ins: ${router_env.stand_ins}
        workers: ${router_env.workers}
    unkeyed:
    - api
    version: 1
