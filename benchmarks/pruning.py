"""What pruning saves, and whether it keeps the winner: real sweeps of 27 trials with noisy, crossing curves.

python benchmarks/pruning.py
"""

import argparse
import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TRIALS, STEPS, FACTOR = 27, 81, 3
NOISE, SECONDS_A_STEP = 0.02, 0.1


def true_curve(seed: int, trial: int, spread: float) -> list[float]:
    """Rises towards a level of its own, at a speed of its own, so that a fast starter may end behind."""
    chance = random.Random(f"{seed} {trial}")
    level, steps_to_learn = chance.uniform(0.4, 0.9), 10 * chance.lognormvariate(0, spread)
    return [level * (1 - math.exp(-step / steps_to_learn)) for step in range(1, STEPS + 1)]


def train(seed: int, trial: int, spread: float, folder: Path) -> None:
    chance = random.Random(f"noise {seed} {trial}")
    scores = [score + chance.gauss(0, NOISE) for score in true_curve(seed, trial, spread)]
    with (folder / "metrics.jsonl").open("a") as file:
        for step, score in enumerate(scores, 1):
            time.sleep(SECONDS_A_STEP)
            print(json.dumps({"step": step, "total_steps": STEPS, "score": score}), file=file, flush=True)
    (folder / "result.json").write_text(json.dumps({"score": sum(scores[-9:]) / 9}))


def sweep(seed: int, spread: float, min_step: int, slots: int, folder: Path) -> tuple[float, int]:
    """The share of all steps that ran, and the true place of the trial that won."""
    command = ["python", str(Path(__file__).resolve()), "--spread", spread, "--train", seed, "${n}", "${out:}"]
    config = {
        "n": 0,
        "sweep": {
            "params": {"n": list(range(TRIALS))},
            "metric": "train.score",
            "prune": {"method": "asha", "metric": "score", "min_step": min_step, "factor": FACTOR},
        },
        "stages": {"train": {"cmd": command}},
        "cluster": {"cpus": slots, "dashboard": False},
    }
    (folder / "sweeps").mkdir()
    (folder / "sweeps" / "curves.yaml").write_text(json.dumps(config))
    subprocess.run([sys.executable, "-m", "orchestrator", "+sweep=curves"], cwd=folder, check=True, capture_output=True)
    manifest = json.loads((folder / "outputs/sweeps/curves/status.json").read_text())
    steps = sum(len(Path(stage["metrics"]).read_text().splitlines()) for stage in manifest["stages"])
    winner = next(trial["params"]["n"] for trial in manifest["trials"] if trial["id"] == manifest["best_run_id"])
    finals = [true_curve(seed, trial, spread)[-1] for trial in range(TRIALS)]
    return steps / (TRIALS * STEPS), 1 + sum(final > finals[winner] for final in finals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--min-step", type=int, default=9)
    parser.add_argument("--slots", type=int, default=4, help="trials at once; they mostly sleep")
    parser.add_argument("--spread", type=float, default=0.2, help="deviation of the logarithm of the learning speeds")
    parser.add_argument("--train", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        return train(int(arguments.train[0]), int(arguments.train[1]), arguments.spread, Path(arguments.train[2]))
    shares, places = [], []
    for seed in range(arguments.seeds):
        with tempfile.TemporaryDirectory() as folder:
            share, place = sweep(seed, arguments.spread, arguments.min_step, arguments.slots, Path(folder))
        print(f"seed {seed}: {share:.1%} of the steps; the winner is truly in place {place}", flush=True)
        shares.append(share)
        places.append(place)
    print(f"Steps: {sum(shares) / len(shares):.1%} on average, {max(shares):.1%} at most (target: at most 40%).")
    print(f"Winner among the true best three: {sum(p <= 3 for p in places)} of {len(places)} (target: 9 of 10).")
    return None


if __name__ == "__main__":
    main()
