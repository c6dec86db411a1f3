# @package _global_
bootstrap:
  skip_bad_rows: false   # true counts and skips broken rows; false stops at the first
  seed: 0                # of the generators

stages:
  bootstrap:
    cmd: [python, -m, workers.bootstrap]
    check: [python, -m, workers.validate]
    version: ${if:${eq:${stages.bootstrap.args.demonstration_remove},null},1,2}   # other tasks keep their results
    needs: ${if:${router.enabled},[check_workers],[]}   # a missing key shows before any download
    settings: ${bootstrap}
    args:
      train: ${task.train}
      validation: ${task.validation}
      test: ${task.test}
      splits: ${task.splits}
      prompt: ${task.prompt}
      answer: ${task.answer}
      demonstration: ${task.demonstration}
      answer_pattern: ${task.answer_pattern}
      # Not for the generator that stands in for a rehearsal's data. A task file may be older than this setting.
      demonstration_remove: ${if:${eq:${stages.bootstrap.args.rehearsal},null},${oc.select:task.demonstration_remove,null},null}
      rehearsal: ${if:${budget.rehearsal},${task.rehearsal},null}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task.train}}
      - ${local_paths:${task.validation}}
      - ${local_paths:${task.test}}
      - ${local_paths:${task.splits}}
