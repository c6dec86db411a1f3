# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  fetch:
    enabled: true
    cmd:
    - python
    - -m
    - workers.fetch
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    args:
      output_dir: ${out:}
      id: ${model.id}
      revision: ${if:${budget.rehearsal},null,${model.revision}}
      miniature: ${wiring.miniature}
    version: 1
    needs: ${wiring.early_checks}
    inputs:
    - ${local_paths:${model.id}}
wiring:
  miniature: ${if:${budget.rehearsal},${model.architecture},null}
  early_checks: ${if:${router.enabled},[check_workers],[]}
