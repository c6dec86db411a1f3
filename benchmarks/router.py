"""Trains SmolLM2-135M to route among the stand-ins, and checks what rejection fine-tuning adds to a short SFT.

Further arguments are overrides for the sweep. Finished stages are reused, so it can be stopped and run again.
"""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from workers.envs.router.actions import steps_of
from workers.envs.router.env import ALWAYS
from workers.evaluation.formatting import format_metric, format_number, markdown_table
from workers.evaluation.metrics import paired_gain
from workers.evaluation.predictions import baseline_labels, read_predictions
from workers.stage.files import read_result

LEAST_GAIN = 0.2
NOT_NEEDED = ("merge", "check_sft", "check_rl", "benchmark", "robustness", "report", "publish")


def measure(trial: Path) -> bool:
    """Prints the figures of one trial, and tells whether it meets both targets."""
    base, final = read_result(trial / "baselines"), read_predictions(trial / "evaluate", "test")
    policies = {"base model": (base, read_predictions(trial / "baselines", "test"))}
    for name, label in baseline_labels(key for key in base if key.startswith(ALWAYS)).items():
        policies[label] = base[name], read_predictions(trial / "baselines", "test", name)
    for label, stage in (("SFT", "evaluate_sft"), ("SFT and RFT", "evaluate")):
        policies[label] = read_result(trial / stage), read_predictions(trial / stage, "test")

    lines, gains = [], {}
    for label, (figures, rows) in policies.items():
        gains[label] = gain = paired_gain(rows, final, "accuracy")
        calls = sum(bool(step.tag and step.answer) for row in rows for step in steps_of(row["conversation"]))
        lead = "" if label == "SFT and RFT" else format_number(gain["gain"], gain["interval"], signed=True)
        accuracies = format_number(figures["validation_accuracy"]), format_metric(figures, "accuracy")
        lines.append([label, *accuracies, f"{calls / len(rows):.2f}", lead])
    print(f"\n{trial.name}: {read_result(trial / 'corpus')['splits']}\n")
    print(markdown_table(["policy", "validation", "test", "calls a question", "RFT's lead on the test"], lines))
    actions = Counter(", ".join(m["content"] for m in row["conversation"] if m["role"] == "assistant") for row in final)
    print(f"\nThe commonest episodes after RFT: {actions.most_common(6)}")

    intervals = [gain["interval"] for label, gain in gains.items() if label.startswith("always")]
    beats_all = all(interval and interval[0] > 0 for interval in intervals)
    beats_sft = (gains["SFT"]["gain"] or 0) >= LEAST_GAIN
    print(f"At least {LEAST_GAIN} above SFT: {beats_sft}. Above every worker: {beats_all}.")
    return beats_all and beats_sft


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("outputs/router"), help="where the sweep runs")
    options, overrides = parser.parse_known_args()
    off = [f"stages.{name}.enabled=false" for name in NOT_NEEDED]
    argv = [sys.executable, "-m", "orchestrator", "+sweep=router_stand_ins", f"root={options.work}", *off, *overrides]
    if code := subprocess.run(argv).returncode:
        sys.exit(code)
    sweep = options.work / "sweeps" / "router_stand_ins"
    trials = json.loads((sweep / "status.json").read_text(encoding="utf-8"))["trials"]
    met = [measure(sweep / "trials" / trial["id"]) for trial in trials]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()
