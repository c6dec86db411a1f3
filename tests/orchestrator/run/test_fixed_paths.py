"""A pipeline of fifteen scripts that pass files through fixed paths, written as a sweep over three models."""

import json
import os
from pathlib import Path

import pytest

from tests.orchestrator.harness import Project

MODELS = ["Qwen/Qwen2.5-0.5B-Instruct", "Qwen/Qwen2.5-1.5B-Instruct", "Qwen/Qwen2.5-3B-Instruct"]
# What a plain loop over these scripts would log for one model, with made-up times. The variable names a real run's log.
LOG = Path(os.environ.get("REFERENCE_PIPELINE_LOG") or Path(__file__).with_name("pipeline_log.json"))
SWEEP = """
model: {id: null}
home: checkpoints/sweeps/${slug:${model.id}}
reports: outputs/reports/sweeps/${slug:${model.id}}
training_mode: full
artifact_repo_id: someone/models
sweep: {params: {model.id: %s}}
stages:
  bootstrap: {cmd: python scripts/bootstrap_data.py, outputs: [data/raw]}
  corpus:
    cmd: python scripts/build_training_corpus.py
    args: {profile: massive, with_local: true, with_synthetic: true, with_hf: true}
    inputs: [data/raw]
    outputs: [data/processed]
  sft:
    cmd: python scripts/train_sft_trl.py
    args:
      model_id: ${model.id}
      dataset_path: data/processed/training_corpus_sft.json
      output_dir: ${home}
      report_path: ${reports}/sft_trl_run.json
      epochs: 2
      max_steps: 0
      batch_size: 2
      max_seq_len: 512
      learning_rate: 2e-5
      use_unsloth: true
    inputs: ["${..args.dataset_path}"]
    outputs: ["${home}/sft_adapter", "${..args.report_path}"]
  grpo:
    cmd: python scripts/train_grpo_trl.py
    args:
      model_id: ${model.id}
      prompts_path: data/processed/training_corpus_grpo_prompts.jsonl
      output_dir: ${home}
      report_path: ${reports}/grpo_trl_run.json
      max_prompts: 0
      max_steps: 0
      epochs: 1.0
      batch_size: 2
      grad_accum: 1
      num_generations: 2
      max_prompt_length: 384
      max_completion_length: 64
      learning_rate: 1e-6
      use_unsloth: true
    inputs: ["${..args.prompts_path}", "${home}/sft_adapter"]
    outputs: ["${home}/grpo_adapter", "${..args.report_path}"]
  merge:
    cmd: python scripts/merge_adapters_safe.py --adapter-dir ${home}/sft_adapter --output-dir ${home}/merged
    inputs: ["${home}/sft_adapter"]
    outputs: ["${home}/merged"]
  check_sft:
    cmd: python scripts/test_inference_postsave.py --samples 5 --base-model ${model.id}
    args: {merged_model: "${home}/merged", adapter_dir: "${home}/sft_adapter", output: "${..result}"}
    inputs: ["${home}/merged"]
    result: ${reports}/postsave_inference_sft.json
  check_grpo:
    cmd: python scripts/test_inference_postsave.py --samples 5 --base-model ${model.id}
    args: {merged_model: "${home}/missing_merged_grpo", adapter_dir: "${home}/grpo_adapter", output: "${..result}"}
    inputs: ["${home}/grpo_adapter"]
    result: ${reports}/postsave_inference_grpo.json
  ablations:
    cmd: python scripts/evaluate_policy_ablations.py --episodes 8 --checkpoint-dir ${home} --output ${.result}
    needs: [grpo]
    result: ${reports}/grpo_ablation_report.json
  grpo_adapter: {from: checkpoints/grpo_adapter, scope: sweep}
  baselines: {cmd: python scripts/evaluate_baselines.py, scope: sweep, outputs: [outputs/reports/baselines.json]}
  evaluate:
    cmd: python scripts/evaluate_all.py
    scope: sweep
    needs: [grpo_adapter]
    outputs: [outputs/reports/benchmark_report.json]
  compare:
    cmd: python scripts/evaluate_compare_runs.py
    args:
      baseline: outputs/reports/baselines.json
      candidate: outputs/reports/benchmark_report.json
      output: ${..result}
    scope: sweep
    inputs: ["${..args.baseline}", "${..args.candidate}"]
    result: outputs/reports/improvement_report.json
  benchmark: {cmd: python scripts/benchmark_inference.py, scope: sweep}
  robustness: {cmd: python scripts/run_robustness_suite.py, scope: sweep}
  report: {cmd: python scripts/generate_hf_training_report.py --mode full, scope: sweep, needs: [compare]}
"""
STAND_IN = """
import json, pathlib, sys
flags = dict(zip(sys.argv[1:], sys.argv[2:]))
for flag in ("--dataset-path", "--prompts-path", "--adapter-dir", "--baseline", "--candidate"):
    assert flag not in flags or pathlib.Path(flags[flag]).exists(), flag
written = [name.format(flags.get("--output-dir")) for name in %r]
for name in written + [flags[flag] for flag in ("--report-path", "--output") if flag in flags]:
    pathlib.Path(name).parent.mkdir(parents=True, exist_ok=True)
    pathlib.Path(name).write_text(json.dumps(dict(improved=True, anti_hacking_passed="3b" not in name)))
"""
SCRIPTS = {
    "bootstrap_data": ["data/raw/rows"],
    "build_training_corpus": [
        "data/processed/training_corpus_sft.json",
        "data/processed/training_corpus_grpo_prompts.jsonl",
    ],
    "train_sft_trl": ["{}/sft_adapter/weights"],
    "train_grpo_trl": ["{}/grpo_adapter/weights"],
    "merge_adapters_safe": ["{}/weights"],
    "evaluate_baselines": ["outputs/reports/baselines.json"],
    "evaluate_all": ["outputs/reports/benchmark_report.json"],
    **{name: [] for name in ("test_inference_postsave", "evaluate_policy_ablations", "evaluate_compare_runs")},
    **{name: [] for name in ("benchmark_inference", "run_robustness_suite", "generate_hf_training_report")},
}


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("fixed"))
    project.sweep(SWEEP % json.dumps(MODELS))
    for name, written in SCRIPTS.items():
        project.write(f"scripts/{name}.py", STAND_IN % written)
    project.write("checkpoints/grpo_adapter/weights", "")
    project.output = project.run("+sweep=s")
    yield project
    project.clean_up()


def rows_of(manifest, trial):
    return [row for row in manifest["commands"] if trial in row["run_ids"]]


def test_three_models_share_what_they_can_and_a_second_launch_runs_nothing(done):
    manifest = done.manifest()
    assert (len(manifest["commands"]), len(rows_of(manifest, "qwen-qwen2-5-3b-instruct"))) == (2 + 3 * 6 + 7, 15)
    assert manifest["model_sweep"] == MODELS
    assert (manifest["training_mode"], manifest["improved"], manifest["anti_hacking_passed"]) == ("full", True, False)
    assert "GATE FAILED: anti_hacking_passed" in done.output
    assert " ".join(done.stage("grpo")["args"]).endswith(
        "--max-completion-length 64 --learning-rate 1e-06 --use-unsloth"
    )
    assert "0 to run" in done.run("+sweep=s")


def test_the_manifest_has_the_argv_and_keys_of_the_pipelines_own_log(done):
    log, manifest = json.loads(LOG.read_text()), done.manifest()
    ours = rows_of(manifest, *log["completed_run_ids"])

    def argvs(rows):
        return sorted(row["args"][:2] if row["args"][0] == "reuse_artifact" else row["args"] for row in rows)

    def types(record, keys):
        return {key: type(record[key]) for key in keys}

    assert argvs(ours) == argvs(log["commands"])
    assert types(manifest, log) == types(log, log)
    first = log["commands"][0]
    assert [types(row, first) for row in ours] == [types(row, first) for row in log["commands"]]
