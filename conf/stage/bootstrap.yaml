# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  bootstrap:
    enabled: true
    cmd:
    - python
    - -m
    - workers.bootstrap
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${bootstrap}
    args:
      output_dir: ${out:}
      train: ${task.train}
      validation: ${task.validation}
      test: ${task.test}
      splits: ${task.splits}
      prompt: ${task.prompt}
      answer: ${task.answer}
      demonstration: ${task.demonstration}
      answer_pattern: ${task.answer_pattern}
      demonstration_remove: ${if:${wiring.real_data},${oc.select:task.demonstration_remove,null},null}
      rehearsal: ${if:${all:${budget.rehearsal},${wiring.no_environment}},${task.rehearsal},null}
      openenv: ${if:${wiring.no_openenv},null,true}
      verifiers: ${wiring.verifiers}
      held_out_only: null
    version: 3
    needs: ${wiring.early_checks}
    inputs:
    - ${local_paths:${task.train}}
    - ${local_paths:${task.validation}}
    - ${local_paths:${task.test}}
    - ${local_paths:${task.splits}}
    - ${local_paths:${wiring.verifiers}}
bootstrap:
  skip_bad_rows: false
  seed: 0
wiring:
  early_checks: ${if:${router.enabled},[check_workers],[]}
  no_environment: ${eq:${oc.select:task.environment,null},null}
  no_openenv: ${eq:${oc.select:task.environment.openenv,null},null}
  no_verifiers: ${eq:${oc.select:task.environment.verifiers,null},null}
  verifiers: ${if:${wiring.no_verifiers},null,${oc.select:task.environment,null}}
  real_data: ${eq:${stages.bootstrap.args.rehearsal},null}
