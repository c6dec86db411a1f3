# @package _global_
bootstrap:
  skip_bad_rows: false   # true counts and skips broken rows; false stops at the first
  seed: 0                # of the generators

stages:
  bootstrap:
    cmd: [python, -m, workers.bootstrap]
    check: [python, -m, workers.validate]
    version: 1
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
      rehearsal: ${if:${budget.rehearsal},${task.rehearsal},null}
      output_dir: "${out:}"
    inputs:
      - ${local_paths:${task.train}}
      - ${local_paths:${task.validation}}
      - ${local_paths:${task.test}}
      - ${local_paths:${task.splits}}
