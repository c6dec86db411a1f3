# @package _global_
publish:
  upload: ${if:${budget.rehearsal},false,true}   # to artifact_repo_id, if that is set
  private: true
  require: null   # gates that the best trial must pass to be uploaded: [improved, anti_hacking_passed]

stages:
  publish:
    enabled: true
    scope: sweep
    cmd: [python, -m, workers.publish]
    check: [python, -m, workers.validate]
    version: 1
    settings: ${publish}
    args:
      trials: "${trials:}"
      adapter: "${first_out:rl,sft}"
      merged: "${first_out:merge}"
      card: "${first_out:report}"
      manifest: "${sweep_dir:}/status.json"
      target: "${sweep_dir:}/best"
      repo_id: ${artifact_repo_id}
      output_dir: "${out:}"
    outputs: ["${sweep_dir:}/best"]
