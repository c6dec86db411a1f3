# @package _global_
stages:
  fetch:
    cmd: [python, -m, workers.fetch]
    check: [python, -m, workers.validate]
    version: 1
    needs: ${if:${router.enabled},[check_workers],[]}   # a missing key shows before any download
    args:
      id: ${model.id}
      revision: ${if:${budget.rehearsal},null,${model.revision}}
      miniature: ${if:${budget.rehearsal},${model.architecture},null}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${model.id}}
