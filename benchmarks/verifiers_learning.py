"""Trains SmolLM2-135M by GRPO in a verifiers environment, and measures it on words that training never saw.

Run `.ci/verifiers --install` first. Further arguments are overrides for the sweep. Exits 1 unless the 95% interval
after training lies above the one before it.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from benchmarks.measuring import work_folder
from workers.evaluation.formatting import markdown_table
from workers.evaluation.metrics import wilson_interval
from workers.stage.files import read_jsonl

PROBLEMS, STEPS = 128, 12
ENVIRONMENT = {"verifiers": "examples/pick-word", "version": "0.1.0"}
UNUSED = "merge check_sft check_rl baselines evaluate benchmark robustness report publish"


def sweep(python: Path, split: str) -> dict[str, object]:
    held_out = {"args": {"environment": ENVIRONMENT | {"args": {"split": split}}}}
    return {
        "defaults": [{"/pipeline": "posttrain"}, {"/model": "smollm2_135m"}, {"/task": "custom"}, "_self_"],
        "task": {"environment": ENVIRONMENT | {"args": {"split": "train"}, "python": str(python.absolute())}},
        "sft": {"epochs": 0},
        "rl": {
            **{"max_steps": STEPS, "batch_size": 32, "learning_rate": 2e-4, "max_tokens": 4, "micro_batch_tokens": 512},
            "eval": {"num_examples": PROBLEMS, "environments": {"unseen": held_out}},
        },
        "stages": {name: {"enabled": False} for name in UNUSED.split()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", type=Path, default=Path(".venv-verifiers/bin/python"), help="has the environment")
    parser.add_argument("--split", choices=["validation", "test"], default="test", help="the words to measure on")
    parser.add_argument("--work", type=Path, help="keep the sweep in this folder")
    options, overrides = parser.parse_known_args()
    with work_folder(options.work) as work:
        (work / "sweeps").mkdir()
        (work / "sweeps/pick_word.yaml").write_text(json.dumps(sweep(options.python, options.split)), encoding="utf-8")
        argv = [sys.executable, "-m", "orchestrator", "+sweep=pick_word", *overrides]
        if code := subprocess.run(argv, cwd=work).returncode:
            sys.exit(code)
        [trial] = (work / "outputs/sweeps/pick_word/trials").iterdir()
        measured = [row for row in read_jsonl(trial / "rl/metrics.jsonl") if row.get("eval/unseen/avg@1") is not None]
    rows, intervals = [], []
    for row in (measured[0], measured[-1]):
        reward, scored = row["eval/unseen/avg@1"], PROBLEMS - row["eval/unseen/errored_count"]
        intervals.append(wilson_interval([reward] * round(scored)) or [0.0, 1.0])
        rows.append([str(row["step"]), f"{reward:.3f}", "{:.2f} to {:.2f}".format(*intervals[-1]), f"{scored:g}"])
    print("\n" + markdown_table(["step", f"{options.split} reward", "95% interval", "problems"], rows))
    sys.exit(intervals[1][0] <= intervals[0][1])


if __name__ == "__main__":
    main()
