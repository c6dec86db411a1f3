"""Runs the tools sweep, or finds it done, and then takes the trained model's tools away.

Further arguments are overrides for the sweep. Exits 1 unless the model is good, RL made it so, and it needs its tools.
"""

import argparse
import functools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from workers import evaluate
from workers.chat.offering import with_tools
from workers.data.generators import refunds
from workers.data.problem import read_split
from workers.envs.settings import EnvSettings
from workers.evaluation.formatting import format_gain, format_metric, markdown_table
from workers.evaluation.metrics import paired_gain, split_metrics
from workers.evaluation.predictions import Prediction, read_predictions
from workers.stage.files import read_result, write_jsonl


@functools.wraps(refunds.order)
def _another_order(number: int) -> dict[str, int]:
    return refunds.order(1000 + (number + 1) % 9000)


ANOTHER_SHOP = [_another_order, refunds.subtract]
# With no tools the model may give no answer at all. With another shop's, it still gives one, but knows nothing.
CONTROLS = {"with no tools": None, "with another shop's orders": f"{__file__}:ANOTHER_SHOP"}


def control(trial: Path, tools: str | None, folder: Path) -> list[Prediction]:
    problems = [replace(each, messages=with_tools(each.messages, [])) for each in read_split(trial / "corpus", "test")]
    for split, rows in {"test": problems, "validation": problems[:1]}.items():
        write_jsonl(folder / f"{split}.jsonl", (row.as_row() for row in rows))
    recipe = read_result(trial / "evaluate")["recipe"]
    # Without tools, any reply that ends in the right number counts.
    env = EnvSettings.model_validate(recipe["env"] | {"tools": tools} if tools else {"reward": "numeric"})
    folders = {"model": trial / "fetch", "adapter": trial / "rl", "corpus": folder, "output_dir": folder}
    evaluate.run(
        evaluate.Settings.model_validate(folders | {"env": env, "samples": 0, "max_tokens": recipe["max_tokens"]})
    )
    return read_predictions(folder, "test")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="where the sweep runs")
    options, overrides = parser.parse_known_args()
    sweep = [sys.executable, "-m", "orchestrator", "+sweep=tools", "--root", options.root, *overrides]
    if code := subprocess.run(sweep).returncode:
        sys.exit(code)
    trial = next((options.root / "sweeps/tools/trials").iterdir())

    measured = {
        "majority answer": read_predictions(trial / "baselines", "test", "majority"),
        "base model": read_predictions(trial / "baselines", "test"),
        "SFT": read_predictions(trial / "evaluate_sft", "test"),
        "SFT and RL": read_predictions(trial / "evaluate", "test"),
    }
    for number, (label, tools) in enumerate(CONTROLS.items()):
        measured[label] = control(trial, tools, options.root / f"controls/{number}")
    metrics = {label: split_metrics(rows) for label, rows in measured.items()}
    cells = [
        [label, *(format_metric(own, name) for name in ("accuracy", "validity"))] for label, own in metrics.items()
    ]
    gain = paired_gain(measured["SFT"], measured["SFT and RL"], "accuracy")
    print(f"\n{markdown_table(['test', 'accuracy', 'valid'], cells)}\n\nRL's gain over SFT: {format_gain(gain)}")
    is_blind = all(metrics[label]["accuracy"] < 0.1 for label in CONTROLS)
    sys.exit(not (metrics["SFT and RL"]["accuracy"] >= 0.7 and (gain["gain"] or 0) >= 0.1 and is_blind))


if __name__ == "__main__":
    main()
