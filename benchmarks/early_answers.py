"""How much earlier scores come, and how long a sweep takes, against an order by the longest remaining path alone.

The real scheduler runs random sweeps of the pipeline's shape, on a simulated clock.

python -m benchmarks.early_answers
"""

import argparse
import heapq
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.jobs import Job
from orchestrator.run.scheduling.placement import Machine
from orchestrator.run.scheduling.protocol import Action, CacheMiss, LookUp, Start, Succeeded
from orchestrator.run.scheduling.scheduler import Scheduler

ESTIMATES = ("exact", "noisy", "unknown")
_ESTIMATE_NOISE, _RUN_NOISE = 0.3, 0.1
_MODEL_SIZES: list[list[float]] = [[1], [1], [1, 2.5], [1, 2.5, 6], [6, 2.5, 1]]
_CARD_BYTES = 80 * 10**9
_CPU, _GPU = Resources(), Resources(gpus=1)


@dataclass
class Sweep:
    machine: Machine
    jobs: dict[str, Job] = field(default_factory=dict)
    """With their true durations."""

    def add(
        self, trial: str, job: str, needs: Sequence[str], request: Resources, seconds: float, after: Sequence[str] = ()
    ) -> str:
        """A job that is there already is shared."""
        known = self.jobs.get(job, Job(job, tuple(needs), request, 0, seconds, after=tuple(after)))
        self.jobs[job] = replace(known, trials=(*known.trials, trial))
        return job


class Times(NamedTuple):
    first_score: float
    mean_score: float
    total: float


def machine_with(gpus: int) -> Machine:
    return Machine("node", "node", {"CPU": 32, "GPU": gpus}, (_CARD_BYTES,) * gpus)


def plain_sweep(trials: int, slots: int) -> Sweep:
    """Equal trials that share only their corpus."""
    sweep = Sweep(machine_with(slots))
    for trial in map(str, range(trials)):
        last = sweep.add(trial, "corpus", [], _CPU, 30)
        for stage, seconds in (("sft", 300), ("rl", 1200), ("evaluate", 120)):
            last = sweep.add(trial, f"{stage} {trial}", [last], _GPU, seconds)
    return sweep


def random_sweep(chance: random.Random, slots: int) -> Sweep:
    requests = [_GPU, Resources(gpus=0.5), Resources(gpus=1, gpu_memory=35 * 10**9)]
    gpu = _GPU if slots % 2 else chance.choice(requests)
    sweep, trials = Sweep(machine_with(slots if gpu == _GPU else slots // 2)), chance.randint(2, 40)
    usual = {"sft": 300, "rl": 1200, "evaluate": 120, "check": 60}
    seconds = {stage: usual[stage] * 3 ** chance.uniform(-1, 1) for stage in usual}
    sizes = chance.choice(_MODEL_SIZES)
    rl_per_sft, is_chain = chance.randint(1, 4), chance.random() < 0.3
    evaluates_sft, checks = chance.random() < 0.5, chance.randint(0, 2)
    for number in range(trials):
        trial, (group, place) = str(number), divmod(number, rl_per_sft)
        size = sizes[group * rl_per_sft * len(sizes) // trials]
        takes = {stage: seconds[stage] * size * chance.lognormvariate(0, _RUN_NOISE) for stage in seconds}
        corpus = sweep.add(trial, "corpus", [], _CPU, 30)
        sft = sweep.add(trial, f"sft {group}", [corpus], gpu, takes["sft"])
        if evaluates_sft:
            sweep.add(trial, f"evaluate_sft {group}", [sft], gpu, takes["evaluate"])
        # Each run of a chain is twice as long as the last, and trains only the difference.
        after = [f"rl {number - 1}"] if is_chain and place else []
        rl = sweep.add(trial, f"rl {trial}", [sft], gpu, takes["rl"] * (2 ** (place - 1) if after else 1), after)
        last = sweep.add(trial, f"evaluate {trial}", [rl], gpu, takes["evaluate"])
        for check in range(checks):
            last = sweep.add(trial, f"check{check} {trial}", [last], _CPU, takes["check"])
    return sweep


def as_estimated(sweep: Sweep, estimates: str, chance: random.Random) -> list[Job]:
    def estimate(seconds: float) -> float:
        return {"exact": seconds, "noisy": seconds * chance.lognormvariate(0, _ESTIMATE_NOISE), "unknown": 1}[estimates]

    return [replace(job, expected_seconds=estimate(job.expected_seconds)) for job in sweep.jobs.values()]


def simulate(sweep: Sweep, jobs: Sequence[Job]) -> Times:
    """`jobs` are what the scheduler is told."""
    scheduler, now, scores = Scheduler(), 0.0, []
    ends: list[tuple[float, str]] = []

    def perform(actions: list[Action]) -> None:
        pending = deque(actions)
        while pending:
            match pending.popleft():
                case LookUp(job):
                    pending += scheduler.handle(CacheMiss(job))
                case Start(job):
                    heapq.heappush(ends, (now + sweep.jobs[job].expected_seconds, job))

    perform(scheduler.add(jobs))
    while not scheduler.idle:
        perform(scheduler.advance(now, [sweep.machine]))
        now, job = heapq.heappop(ends)
        scores += [now] * job.startswith("evaluate ")
        perform(scheduler.handle(Succeeded(job)))
    return Times(scores[0], fmean(scores), now)


def ratios(sweep: Sweep, estimates: str, chance: random.Random) -> Times:
    """Jobs that belong to no trial go by their paths alone."""
    jobs = as_estimated(sweep, estimates, chance)
    ours, by_path = simulate(sweep, jobs), simulate(sweep, [replace(job, trials=()) for job in jobs])
    return Times(*(a / b for a, b in zip(ours, by_path, strict=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=40, help="for each row")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("Ratios, as mean (worst).\n\n| durations | slots | first score | mean time to a score | total |")
    print("| --- " * 5 + "|")
    everything: list[Times] = []

    def show(estimates: str, slots: str, rows: list[Times]) -> None:
        cells = (f"{fmean(column):.3f} ({max(column):.2f})" for column in zip(*rows, strict=True))
        print(f"| {estimates} | {slots} | {' | '.join(cells)} |")

    for estimates in ESTIMATES:
        for label, slots in (("1", [1]), ("2-4", [2, 3, 4]), ("5-8", [5, 6, 7, 8])):
            chances = (random.Random(f"{options.seed} {label} {n}") for n in range(options.sweeps))
            rows = [ratios(random_sweep(chance, chance.choice(slots)), estimates, chance) for chance in chances]
            show(estimates, label, rows)
            everything += rows
    show("all", "1-8", everything)


if __name__ == "__main__":
    main()
