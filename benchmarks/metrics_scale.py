"""The time and memory that a launch, its index and its report take over a large metrics.jsonl."""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import measure

_SWEEP = "sweep: {metric: train.score}\nstages: {train: {from: made}}\n"


def write_metrics(path: Path, megabytes: int, metrics: int) -> None:
    """The run is resumed halfway, and repeats ten steps."""
    draw, step, resumed = random.Random(0), 0, False
    tails = [json.dumps({f"m{n}": round(draw.random(), 4) for n in range(metrics)})[1:] for _ in range(101)]
    with path.open("w") as file:
        written = 0
        while written < megabytes * 10**6:
            written += file.write(f'{{"step": {step}, {draw.choice(tails)}\n')
            step += 1
            if not resumed and written > megabytes * 10**6 / 2:
                step, resumed = step - 10, True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=300)
    parser.add_argument("--metrics", type=int, default=20, help="in each row")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for path, text in {"sweeps/large.yaml": _SWEEP, "made/result.json": '{"score": 1}'}.items():
            (folder / path).parent.mkdir()
            (folder / path).write_text(text)
        write_metrics(folder / "made/metrics.jsonl", arguments.megabytes, arguments.metrics)
        for words in (["+sweep=large"], ["status", "large"], ["report", "made/metrics.jsonl"]):
            command = [sys.executable, "-m", "orchestrator", *words]
            taken = measure(command, folder / "log", folder, {"PYTHONPATH": str(Path(__file__).resolve().parents[1])})
            print(f"| `{' '.join(words)}` | {taken.seconds:.1f} s | {taken.peak_bytes / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
