"""Trains the quickstart's model on eight Banking77 intents: SFT on 128 rows, then RL with three seeds.

Further arguments are overrides for the sweep. Finished stages are reused, so it can be stopped and run again.
"""

import argparse
import csv
import json
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

from workers.stage.files import read_result

INTENTS = {
    "age_limit",
    "apple_pay_or_google_pay",
    "cancel_transfer",
    "card_arrival",
    "exchange_rate",
    "pin_blocked",
    "request_refund",
    "terminate_account",
}
NOT_NEEDED = ("merge", "check_sft", "check_rl", "benchmark", "robustness", "report", "publish")
COMMAND = [
    *("+sweep=quickstart", "task=custom", "task.train=train.csv", "task.test=test.csv"),
    *("task.prompt=text", "task.answer=category", "task.reward=exact", "task.system=Name the intent."),
    *("corpus.sft_rows=128", "sft.batch_size=4", "sft.learning_rate=7e-4", "rl.learning_rate=2e-4"),
    *(f"stages.{name}.enabled=false" for name in NOT_NEEDED),
]


def keep_intents(source: Path, target: Path) -> int:
    with source.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file) if row["category"].lower() in INTENTS]
    with target.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "category"), *rows])
    return len(rows)


def sweep(folder: Path, name: str, overrides: list[str]) -> list[tuple[dict[str, Any], Path]]:
    """Each trial's parameters and folder."""
    argv = [sys.executable, "-m", "orchestrator", *COMMAND, f"sweep.name={name}", *overrides]
    if code := subprocess.run(argv, cwd=folder).returncode:
        sys.exit(code)
    results = folder / "outputs" / "sweeps" / name
    trials = json.loads((results / "status.json").read_text(encoding="utf-8"))["trials"]
    return [(trial["params"], results / "trials" / trial["id"]) for trial in trials]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("--work", type=Path, default=Path("outputs/banking77"), help="where the sweeps run")
    options, overrides = parser.parse_known_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows = {
        split: keep_intents(options.data / f"{split}.csv", options.work / f"{split}.csv") for split in ("train", "test")
    }

    all_test_rows = [f"corpus.test_rows={rows['test']}", *overrides]
    sft_trial = sweep(options.work, "banking77_sft", [*all_test_rows, "training_mode=sft-baseline"])[0][1]
    by_setting = defaultdict(list)
    for params, trial in sweep(options.work, "banking77_rl", ["rl.seed=0,1,2", *all_test_rows]):
        setting = " ".join(f"{name}={value}" for name, value in params.items() if name != "rl.seed")
        by_setting[setting].append(read_result(trial / "evaluate"))

    base, sft = read_result(sft_trial / "baselines"), read_result(sft_trial / "evaluate")
    print(f"\nRows: {read_result(sft_trial / 'corpus')['splits']}\n")
    print("| model | validation | test | test, by RL seed | gain over SFT |\n| --- | --- | --- | --- | --- |")
    for name, result in (("base", base), ("SFT", sft)):
        print(f"| {name} | {result['validation_accuracy']:.3f} | {result['accuracy']:.3f} | | |")
    for setting, results in by_setting.items():
        validation, test = (statistics.mean(r[key] for r in results) for key in ("validation_accuracy", "accuracy"))
        seeds = ", ".join(f"{result['accuracy']:.3f}" for result in results)
        print(f"| SFT and RL {setting} | {validation:.3f} | {test:.3f} | {seeds} | {test - sft['accuracy']:+.3f} |")


if __name__ == "__main__":
    main()
