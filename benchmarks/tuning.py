"""Trains SmolLM2-135M on eight Banking77 intents with LoRA, QLoRA and full weights, and compares their test accuracy.

Each tuning's learning rate is chosen on validation. Finished stages are reused, so it can be stopped and run again.
"""

import argparse
import sys
from pathlib import Path

from benchmarks.banking77 import keep_intents, sweep
from workers.evaluation.metrics import by_problem, paired_interval
from workers.evaluation.predictions import read_predictions
from workers.stage.files import read_result

RATES = {"lora,qlora": "7e-4", "full": "1e-4,3e-4"}
SETTINGS = ["training_mode=sft-baseline", "corpus.sft_rows=256", "corpus.validation_rows=64", "evaluate.samples=0"]
SETTINGS += [f"stages.{name}.enabled=false" for name in ("baselines", "evaluate_sft", "ablations", "compare")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("--work", type=Path, default=Path("outputs/tuning"), help="where the sweeps run")
    options, overrides = parser.parse_known_args()
    options.work.mkdir(parents=True, exist_ok=True)
    rows = [keep_intents(options.data / name, options.work / name) for name in ("train.csv", "test.csv")]

    tried: dict[str, list[Path]] = {}
    for number, (tunings, rates) in enumerate(RATES.items()):
        axes = [f"model.tuning={tunings}", f"sft.learning_rate={rates}", f"corpus.test_rows={rows[1]}"]
        for params, trial in sweep(options.work, f"tuning_{number}", [*SETTINGS, *axes, *overrides]):
            tried.setdefault(params.get("model.tuning", tunings), []).append(trial)
    chosen = {
        tuning: max(trials, key=lambda trial: read_result(trial / "evaluate")["validation_accuracy"])
        for tuning, trials in tried.items()
    }

    print("\n| tuning | learning rate | validation | test | less LoRA's |\n" + "| --- " * 5 + "|")
    worse = []
    for tuning, trials in tried.items():
        for trial in trials:
            result, lora, own = read_result(trial / "evaluate"), _verdicts(chosen["lora"]), _verdicts(trial)
            low, high = paired_interval(lora, own) or (0.0, 0.0)
            gain = f"{(sum(own) - sum(lora)) / len(own):+.3f} [{low:+.3f}, {high:+.3f}]" * (tuning != "lora")
            rate = f"{read_result(trial / 'sft')['recipe']['learning_rate']:g}" + " (chosen)" * (
                len(trials) > 1 and trial == chosen[tuning]
            )
            print(f"| {tuning} | {rate} | {result['validation_accuracy']:.3f} | {result['accuracy']:.3f} | {gain} |")
            worse += [tuning] * (trial == chosen[tuning] and high < 0)
    if worse:
        sys.exit(f"Below LoRA by more than noise: {', '.join(worse)}.")


def _verdicts(trial: Path) -> list[float]:
    return [right for _, right in sorted(by_problem(read_predictions(trial / "evaluate", "test"), "accuracy").items())]


if __name__ == "__main__":
    main()
