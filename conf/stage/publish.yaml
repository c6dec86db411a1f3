# @package _global_
# Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those.
stages:
  publish:
    enabled: true
    cmd:
    - python
    - -m
    - workers.publish
    check:
    - python
    - -m
    - workers.validate
    version_covers:
    - workers
    settings: ${publish}
    args:
      adapter: ${wiring.final_model}
      trials: ${trials:}
      output_dir: ${out:}
      merged: ${first_out:merge}
      card: ${first_out:report}
      manifest: ${sweep_dir:}/status.json
      target: ${sweep_dir:}/best
      repo_id: ${artifact_repo_id}
    scope: sweep
    version: 3
    outputs:
    - ${sweep_dir:}/best
publish:
  upload: ${if:${budget.rehearsal},false,true}
  private: true
  require: null
wiring:
  final_model: ${first_out:${if:${oc.select:stages.dpo_reference.version,0},dpo,rl},rl,sft}
