"""Trains SmolLM2-135M-Instruct on pairs made from eight Banking77 intents: a short SFT, then DPO.

The true intent is chosen, and another one rejected. Further arguments are overrides for the sweep, and may be axes.
The trial that is best on validation is then set beside its SFT on the test split. Finished stages are reused.
"""

import argparse
import csv
import json
import random
import subprocess
import sys
from pathlib import Path

from benchmarks.banking77 import INTENTS
from workers.evaluation.formatting import format_metric, markdown_table
from workers.stage.files import read_result, write_jsonl

NOT_NEEDED = ("merge", "check_sft", "check_dpo", "baselines", "benchmark", "robustness", "report", "publish")
SWEEP = {
    "defaults": [{"/pipeline": "posttrain"}, {"/model": "smollm2_135m"}, {"/task": "custom"}, "_self_"],
    "training_mode": "preference",
    "task": {"train": "train.jsonl", "test": "test.jsonl", "answer": "intent", "reward": "exact"}
    | {"system": "Name the intent."},
    "model": {"memory": "2GB"},
    "corpus": {"sft_rows": 128, "rl_rows": 384, "validation_rows": 96, "test_rows": 192},
    "sft": {"batch_size": 4, "learning_rate": 7e-4, "micro_batch_tokens": 512},
    "dpo": {"beta": 0.1, "learning_rate": 2e-4, "sft_weight": 1, "batch_size": 8, "micro_batch_tokens": 512},
    "evaluate": {"max_tokens": 12, "samples": 0, "micro_batch_tokens": 512},
    "stages": {name: {"enabled": False} for name in NOT_NEEDED},
}
METRICS = {"preference_accuracy": "gain_over_sft", "accuracy": "accuracy_gain_over_sft"}


def write_pairs(source: Path, target: Path) -> None:
    with source.open(encoding="utf-8", newline="") as file:
        rows = [(row["text"], row["category"]) for row in csv.DictReader(file) if row["category"].lower() in INTENTS]
    intents, draw = sorted({intent for _, intent in rows}), random.Random(source.name)
    wrong = (draw.choice([other for other in intents if other != intent]) for _, intent in rows)
    pairs = ({"prompt": text, "chosen": it, "rejected": next(wrong), "intent": it} for text, it in rows)
    write_jsonl(target, pairs)


def table(trial: Path, prefix: str) -> str:
    sft, dpo, compared = (read_result(trial / stage) for stage in ("evaluate_sft", "evaluate", "compare"))
    rows = [
        [
            name,
            *(format_metric(own, prefix + name) for own in (sft, dpo)),
            format_metric(compared, prefix + gain, signed=True),
        ]
        for name, gain in METRICS.items()
    ]
    return markdown_table([f"of {dpo[f'{prefix}problems']}", "SFT", "SFT and DPO", "paired gain"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("--work", type=Path, default=Path("outputs/preferences"), help="where the sweep runs")
    options, overrides = parser.parse_known_args()
    for split in ("train", "test"):
        if not (source := options.data / f"{split}.csv").is_file():
            parser.error(f"{source} is not a file")
        write_pairs(source, options.work / f"{split}.jsonl")
    (options.work / "sweeps").mkdir(exist_ok=True)
    (options.work / "sweeps" / "banking77_dpo.yaml").write_text(json.dumps(SWEEP), encoding="utf-8")
    argv = [sys.executable, "-m", "orchestrator", "+sweep=banking77_dpo", *overrides]
    if code := subprocess.run(argv, cwd=options.work).returncode:
        sys.exit(code)

    results = options.work / "outputs" / "sweeps" / "banking77_dpo"
    manifest = json.loads((results / "status.json").read_text(encoding="utf-8"))
    for trial in manifest["trials"]:
        print(f"\nValidation, {trial['id']}\n\n{table(results / 'trials' / trial['id'], 'validation_')}")
    best = results / "trials" / manifest["best_run_id"]
    print(f"\nTest, {best.name}\n\n{table(best, '')}\n\nRows: {read_result(best / 'corpus')['splits']}")
    if read_result(best / "compare")["gain_over_sft_interval"][0] <= 0:
        sys.exit("DPO did not surely beat its SFT in preference accuracy on the test split.")


if __name__ == "__main__":
    main()
