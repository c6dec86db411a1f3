"""Times a sweep with evaluation, beside Hydra's multirun over a TRL script.

`--sweep rates` has 2 SFT by 3 RL learning rates, and `--sweep lengths` has 2 RL learning rates by 4, 8 and 16 steps.
Both sides train SmolLM2-135M-Instruct on the same rows of eight Banking77 intents, for the same steps. On a GPU, TRL
samples with vLLM. With `--against release`, the other side is this project's first release.
"""

import argparse
import json
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from safetensors.numpy import load_file

from benchmarks.banking77 import COMMAND, keep_intents
from benchmarks.launches import TODAY, Version, launch, print_profile, released
from benchmarks.measuring import PEERS, measure, peer_python, work_folder
from benchmarks.trainer_inputs import MODEL
from workers.evaluation.metrics import by_problem, paired_interval, wilson_interval
from workers.evaluation.predictions import read_predictions
from workers.models.artifact import find_base
from workers.models.weights import fetch_from_hub
from workers.stage.files import read_result

SFT_BATCH_SIZE, MAX_TOKENS = 4, 12
# The peer's script has no counterpart of these.
NOT_COMPARED = ("baselines", "evaluate_sft", "ablations", "compare")


@dataclass(frozen=True)
class Grid:
    sft_rates: str
    rl_rates: str
    rl_steps: str
    rl_schedule: str


GRIDS = {
    "rates": Grid("7e-4,1e-3", "5e-5,1e-4,2e-4", "6", "linear"),
    "lengths": Grid("7e-4", "1e-4,2e-4", "4,8,16", "constant"),
}
AXES = ("sft.learning_rate", "rl.learning_rate", "rl.max_steps")
_AXES_HEADING = "| SFT rate | RL rate | RL steps"


@dataclass(frozen=True)
class Trial:
    steps: list[int]
    """Of SFT and of RL."""
    test: dict[str, float]
    """For each problem, 1 if the greedy reply was right."""
    folder: Path


@dataclass(frozen=True)
class Side:
    seconds: float
    trials: dict[tuple[float, ...], Trial]
    """By the values of `AXES`."""

    def by_problem(self) -> list[float]:
        trials = list(self.trials.values())
        return [fmean(trial.test[problem] for trial in trials) for problem in sorted(trials[0].test)]


def grid_of(options: argparse.Namespace) -> Grid:
    grid = GRIDS[options.sweep]
    return replace(grid, rl_steps=options.rl_steps or grid.rl_steps)


def run_ours(options: argparse.Namespace, folder: Path, version: Version) -> Side:
    folder.mkdir()
    for name in ("train.csv", "test.csv"):
        keep_intents(options.data / name, folder / name)
    grid = grid_of(options)
    settings: dict[str, object] = dict(zip(AXES, (grid.sft_rates, grid.rl_rates, grid.rl_steps), strict=True))
    settings |= {"sft.batch_size": SFT_BATCH_SIZE, "rl.schedule": grid.rl_schedule}
    settings |= {"rl.batch_size": options.rl_batch_size, "device": options.device}
    settings |= {"sft.seed": options.seed, "rl.seed": options.seed}
    settings |= {"rl.max_tokens": MAX_TOKENS, "evaluate.max_tokens": MAX_TOKENS, "evaluate.samples": 0}
    settings |= {f"corpus.{split}_rows": getattr(options, f"{split}_rows") for split in ("sft", "validation", "test")}
    settings |= {f"stages.{name}.enabled": "false" for name in NOT_COMPARED} | {"sweep.name": "whole"}
    kept = [word for word in COMMAND if word.split("=")[0] not in settings]
    done = launch(version, folder, *kept, *(f"{name}={value}" for name, value in settings.items()))
    print_profile(version.name, done)

    trials = {}
    for trial in done.manifest["trials"]:
        stages = done.sweep / "trials" / trial["id"]
        trials[tuple(float((settings | trial["params"])[axis]) for axis in AXES)] = Trial(
            [read_result(stages / name)["steps"] for name in ("sft", "rl")],
            by_problem(read_predictions(stages / "evaluate", "test"), "accuracy"),
            stages,
        )
    return Side(done.seconds, trials)


def run_peer(options: argparse.Namespace, folder: Path, stages: Path) -> tuple[Side, float]:
    """It is given our model and splits. Also returns the seconds that it spent on SFT that it had done before."""
    grid = grid_of(options)
    settings: dict[str, object] = {"sft_rate": grid.sft_rates, "rl_rate": grid.rl_rates, "rl_steps": grid.rl_steps}
    settings |= {"rl_schedule": grid.rl_schedule, "sft_batch_size": SFT_BATCH_SIZE, "max_tokens": MAX_TOKENS}
    settings |= {"rl_batch_size": options.rl_batch_size, "device": options.device, "seed": options.seed}
    paths = {"model": find_base(stages / "fetch").folder, "corpus": stages / "corpus"}
    paths["hydra.sweep.dir"] = folder / "multirun"
    settings |= {name: f"'{path.resolve()}'" for name, path in paths.items()}
    argv = [str(peer_python(with_vllm=options.device == "cuda")), "-m", "benchmarks.peers.trl_sweep", "--multirun"]
    argv += [f"{name}={value}" for name, value in settings.items()]
    seconds = measure(argv, folder / "peer.log", PEERS.parents[1], {"HF_HUB_OFFLINE": "1"}).seconds

    results = [json.loads(path.read_text(encoding="utf-8")) for path in folder.glob("multirun/*/result.json")]
    trials = {tuple(result["point"]): Trial(result["steps"], result["test"], folder) for result in results}
    repeated = sum(result["seconds"]["sft"] for result in results) * (1 - len(grid.sft_rates.split(",")) / len(results))
    return Side(seconds, trials), repeated


def expect_same_work(*sides: Side) -> None:
    work = [{point: (trial.steps, set(trial.test)) for point, trial in side.trials.items()} for side in sides]
    if work[0] != work[1]:
        sys.exit("The two sides did not do the same work: their trials, steps or test problems differ.")


def report_against_release(ours: Side, release: Side) -> None:
    speed = release.seconds / ours.seconds
    print(f"\ntoday: {ours.seconds:.0f} s, the release: {release.seconds:.0f} s, {speed:.2f} times as fast")
    expect_same_work(ours, release)
    print(f"\n{_AXES_HEADING} | SFT's adapter | RL's adapter | verdicts that differ | accuracy | the release's |")
    print("| --- " * 8 + "|")
    for point in sorted(ours.trials):
        new, old = ours.trials[point], release.trials[point]
        cells = [f"{value:g}" for value in point]
        cells += [_adapter_difference(new.folder / name, old.folder / name) for name in ("sft", "rl")]
        cells.append(f"{sum(new.test[problem] != old.test[problem] for problem in new.test)} of {len(new.test)}")
        cells += [f"{fmean(trial.test.values()):.3f}" for trial in (new, old)]
        print(f"| {' | '.join(cells)} |")


def _adapter_difference(*stages: Path) -> str:
    files = [stage / "adapter" / "adapter_model.safetensors" for stage in stages]
    if files[0].read_bytes() == files[1].read_bytes():
        return "the same bytes"
    new, old = map(load_file, files)
    if new.keys() != old.keys():
        return "other tensors"
    return f"differs by up to {max(abs(new[name] - old[name]).max() for name in new):.1e}"


def report(ours: Side, peer: Side, repeated_seconds: float) -> None:
    expect_same_work(ours, peer)
    print(f"\n{_AXES_HEADING} | our test accuracy | the peer's |\n{'| --- ' * 5}|")
    for point in sorted(ours.trials):
        ours_own, peers_own = (fmean(side.trials[point].test.values()) for side in (ours, peer))
        print(f"| {' | '.join(f'{value:g}' for value in point)} | {ours_own:.3f} | {peers_own:.3f} |")
    print("\nIntervals are 95%, over the test problems. The noise of training shows in the spread of the trials.")
    for name, side in (("ours", ours), ("peer", peer)):
        shares = side.by_problem()
        print(f"{name}: {side.seconds:.0f} s, mean accuracy {fmean(shares):.3f} ({_span(wilson_interval(shares))})")
    gain = fmean(ours.by_problem()) - fmean(peer.by_problem())
    print(f"ours less the peer's: {gain:+.3f} ({_span(paired_interval(peer.by_problem(), ours.by_problem()))})")
    with_sharing = peer.seconds - repeated_seconds
    print(
        f"{peer.seconds / ours.seconds:.2f} times as fast: {peer.seconds / with_sharing:.2f} from sharing SFT, "
        f"times {with_sharing / ours.seconds:.2f} from growing, the trainer, the sampler and stages side by side"
    )


def _span(interval: list[float] | None) -> str:
    return "{:.3f} to {:.3f}".format(*interval) if interval else "too few problems"


def _has_gpu() -> bool:
    """Asked in another process, so that this one holds nothing of the GPU."""
    return not subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("--work", type=Path, help="a new folder, in which both sides' results and logs are kept")
    parser.add_argument("--against", choices=("peer", "release"), default="peer", help="the other side")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="of both sides")
    parser.add_argument("--sweep", choices=GRIDS, default="rates", help="the axes")
    parser.add_argument("--rl-steps", help="in place of the sweep's own")
    parser.add_argument("--seed", type=int, default=0, help="of both sides' training")
    sizes = {"sft-rows": 128, "rl-batch-size": 32, "validation-rows": 32, "test-rows": 160}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="of each trial")
    options = parser.parse_args()
    if missing := [name for name in ("train.csv", "test.csv") if not (options.data / name).is_file()]:
        parser.error(f"{options.data} has no {missing[0]}")
    if options.device == "cuda" and not _has_gpu():
        parser.error("--device cuda needs a GPU, and torch finds none. Leave it out to compare on the CPU")
    # Neither side's time includes a download.
    if options.against == "peer":
        peer_python(with_vllm=options.device == "cuda")
    TODAY.prepare()
    fetch_from_hub(MODEL, None)
    with work_folder(options.work) as folder:
        release = released(folder / "source") if options.against == "release" else None
        ours = run_ours(options, folder / "ours", TODAY)
        if release:
            report_against_release(ours, run_ours(options, folder / "release", release))
        else:
            report(ours, *run_peer(options, folder, next(iter(ours.trials.values())).folder))


if __name__ == "__main__":
    main()
