"""Growing and halving, with SmolLM2-135M on eight Banking77 intents.

`equal` compares runs that were grown, and killed on the way, with runs trained straight through. `halving` compares
halving over 9 RL learning rates with the full grid.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import psutil

from benchmarks.banking77 import COMMAND, keep_intents
from benchmarks.launches import ORCHESTRATOR, Row
from benchmarks.measuring import measure, work_folder
from workers.evaluation.metrics import by_problem, paired_interval
from workers.evaluation.predictions import read_predictions
from workers.stage.files import read_log, read_result

RATES = "1e-5,2e-5,5e-5,1e-4,2e-4,4e-4,7e-4,1e-3,2e-3"
FIRST_ROUND, STEPS = 3, 18
_COMMON = {"rl.batch_size": 32, "rl.schedule": "constant", "evaluate.samples": 0}
_COMMON |= {f"stages.{name}.enabled": "false" for name in ("baselines", "evaluate_sft", "ablations", "compare")}
_OF_THE_RUN = re.compile(r"(time|timing)/.*|timestamp|run_id|peak_memory_gb|.*_per_second")
_KILLED_AFTER_STEP = 6


def _argv(name: str, settings: Row) -> list[str]:
    settings = _COMMON | settings | {"sweep.name": name}
    kept = (word for word in COMMAND if word.split("=")[0] not in settings)
    return [*ORCHESTRATOR, *kept, *(f"{key}={value}" for key, value in settings.items())]


def _sweep(folder: Path, name: str, settings: Row) -> Row:
    measure(_argv(name, settings), folder / f"{name}.log", folder)
    return _manifest(folder, name, settings)


def _manifest(folder: Path, name: str, settings: Row) -> Row:
    path = folder / settings.get("root", "outputs") / "sweeps" / name / "status.json"
    return dict(json.loads(path.read_bytes())) if path.exists() else {"stages": []}


def _folder(manifest: Row, stage: str, trial: str) -> Path:
    return next(Path(s["path"]) for s in manifest["stages"] if s["stage"] == stage and trial in s["run_ids"])


def _steps_trained(manifest: Row, stage: str) -> int:
    """By the logs of this sweep's own commands, so that a step trained twice counts twice."""
    logs = (Path(row["log"]) for row in manifest["commands"] if row["stage"] == stage and row["log"])
    return sum(len(re.findall(r"^step \d+/", log.read_text(encoding="utf-8"), re.MULTILINE)) for log in logs)


def _kill_midway(folder: Path, name: str, settings: Row) -> None:
    """SIGKILL for the launch and all its processes, while the longest RL run is growing."""
    with (folder / f"{name}-killed.log").open("wb") as log:
        launch = subprocess.Popen(_argv(name, settings), cwd=folder, stdout=log, stderr=log)
    while launch.poll() is None:
        stages = _manifest(folder, name, settings)["stages"]
        if any(s["stage"] == "rl" and (s["progress"] or {}).get("step", 0) >= _KILLED_AFTER_STEP for s in stages):
            for process in [psutil.Process(launch.pid), *psutil.Process(launch.pid).children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            launch.wait()
            return
        time.sleep(0.2)
    sys.exit("The sweep ended before it could be killed.")


def _differences(grown: Path, straight: Path) -> list[str]:
    def rows(folder: Path) -> list[Row]:
        return [
            {k: v for k, v in r.items() if not _OF_THE_RUN.fullmatch(k)} for r in read_log(folder / "metrics.jsonl")
        ]

    weights = [(folder / "adapter" / "adapter_model.safetensors").read_bytes() for folder in (grown, straight)]
    equal = {"key": grown.name.partition(".")[0] == straight.name, "weights": weights[0] == weights[1]}
    equal |= {"metrics": rows(grown) == rows(straight), "result": read_result(grown) == read_result(straight)}
    return [name for name, holds in equal.items() if not holds]


def equal(folder: Path) -> bool:
    print("| schedule | stage | steps | trained in all | differs from the straight run in |\n" + "| --- " * 5 + "|")
    holds = True
    for schedule in ("constant", "wsd"):
        settings: Row = {"sft.schedule": schedule, "rl.schedule": schedule, "rl.learning_rate": 2e-4}
        settings |= {"stages.evaluate.enabled": "false", "sweep.metric": "null", "sweep.require": "[]"}
        settings |= {"rl.checkpoint_steps": 1, "rl.max_steps": 10}
        straight = _sweep(folder, f"straight_{schedule}", settings | {"root": f"straight_{schedule}"})
        settings |= {"root": f"grown_{schedule}", "rl.max_steps": "2,4,10"}
        _sweep(folder, f"grown_{schedule}", settings | {"sft.epochs": 0.5, "stages.rl.enabled": "false"})
        _kill_midway(folder, f"grown_{schedule}", settings)
        grown = _sweep(folder, f"grown_{schedule}", settings)
        for stage in ("sft", "rl"):
            ours, theirs = (_folder(side, stage, side["trials"][-1]["id"]) for side in (grown, straight))
            differences = _differences(ours, theirs)
            holds &= not differences
            cells = schedule, stage, read_result(ours)["steps"], _steps_trained(grown, stage)
            print(f"| {' | '.join(map(str, cells))} | {', '.join(differences) or 'nothing'} |", flush=True)
    return holds


def halving(folder: Path, seeds: list[int]) -> bool:
    """The grid runs second and grows from halving's results, which `equal` shows to be the same as starting anew."""
    print("| seed | steps | halving's best | its test accuracy | the grid's best | its | difference, 95% |")
    print("| --- " * 7 + "|")
    holds = True
    for seed in seeds:
        settings: Row = {"rl.learning_rate": RATES, "rl.max_steps": STEPS, "rl.seed": seed, "sweep.require": "[]"}
        settings |= {"corpus.validation_rows": 96, "corpus.test_rows": 160}
        pruning = {"sweep.prune.method": "halving", "sweep.prune.min_step": FIRST_ROUND}
        halved, grid = _sweep(folder, f"halving_{seed}", settings | pruning), _sweep(folder, f"grid_{seed}", settings)
        steps, whole = _steps_trained(halved, "rl"), STEPS * len(grid["trials"])
        cells, scores = [str(seed), f"{steps} of {whole} ({steps / whole:.0%})"], []
        for side in (halved, grid):
            best = next(trial for trial in side["trials"] if trial["id"] == side["best_run_id"])
            verdicts = by_problem(read_predictions(_folder(side, "evaluate", best["id"]), "test"), "accuracy")
            scores.append([verdicts[problem] for problem in sorted(verdicts)])
            length = best["params"].get("rl.max_steps", STEPS)
            cells += [f"{best['params']['rl.learning_rate']:g} at {length}", f"{fmean(scores[-1]):.3f}"]
        low, high = paired_interval(scores[1], scores[0]) or (0, 0)
        holds &= high >= 0 and steps <= 0.45 * whole
        cells.append(f"{fmean(scores[0]) - fmean(scores[1]):+.3f} [{low:+.3f}, {high:+.3f}]")
        print(f"| {' | '.join(cells)} |", flush=True)
    return holds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("equal", "halving"))
    parser.add_argument("data", type=Path, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("--work", type=Path, help="a new folder, in which the results and logs are kept")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="of RL, for halving")
    options = parser.parse_args()
    with work_folder(options.work) as folder:
        for name in ("train.csv", "test.csv"):
            keep_intents(options.data / name, folder / name)
        if not (equal(folder) if options.what == "equal" else halving(folder, options.seeds)):
            sys.exit("That misses the target.")


if __name__ == "__main__":
    main()
