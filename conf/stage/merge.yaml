# @package _global_
merge:
  dtype: auto                # auto, float32, bfloat16 or float16
  max_relative_gap: 0.25     # above it, the update counts as lost
  threads: null              # the idle cores, up to 8

stages:
  merge:
    enabled: true
    cmd: [python, -m, workers.merge]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${merge}
    args:
      model: "${out:fetch}"
      corpus: "${out:corpus}"
      adapter: "${first_out:rl,sft}"
      earlier_adapter: "${if:${stages.rl.enabled},${out:sft},null}"
      chat_template_kwargs: ${model.chat_template_kwargs}
      output_dir: "${out:}"
    unkeyed: [threads]
    resources:                 # always on a CPU
      memory: ${if:${budget.rehearsal},1GB,${oc.select:model.merge_memory,${model.memory}}}
