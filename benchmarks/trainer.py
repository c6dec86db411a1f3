"""Times the steps of the sft, dpo and rl stages beside a peer's, and checks that both did the same work.

With --gsm8k the model is SmolLM2-135M-Instruct and the peer is TRL. With --random-weights nothing is downloaded or
installed: the stages' sampler and learner run on their own, and the peer is a plain padded loop.
The works dpo and full, which is SFT of all weights, have only TRL for a peer.
"""

import argparse
import json
import shlex
import statistics
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from benchmarks.measuring import PEERS, measure, peer_python
from benchmarks.peers.job import DPO_BETA, GROUP_SIZE, Job, Step, read_rows
from benchmarks.trainer_inputs import SIZES

REPOSITORY = PEERS.parents[1]
LOOPS = {"ours": "benchmarks.our_loop", "trl": "benchmarks.peers.trl_steps", "plain": "benchmarks.peers.plain_loop"}
LOSS_TOLERANCE = {"cpu": 1e-3, "cuda": 2e-2}  # A GPU computes in half precision.
# Each side draws its own replies, so their lengths agree only on average.
TOKEN_TOLERANCE = 0.15


@dataclass(frozen=True)
class Work:
    new_tokens: int | None
    steps: int
    learning_rate: float
    peer_rows: int
    """In one of the peer's micro-batches: the fastest number on a CPU."""


WORKS = {
    "grpo32": Work(32, 3, 1e-6, 2),
    "grpo256": Work(256, 3, 1e-6, 1),
    "sft": Work(None, 5, 2e-4, 1),
    "dpo": Work(None, 3, 2e-5, 1),
    "full": Work(None, 3, 2e-5, 1),
}
TRL_ONLY = ("dpo", "full")


@dataclass(frozen=True)
class Side:
    steps: list[Step]
    process_bytes: int

    @property
    def seconds(self) -> float:
        return statistics.median(step.seconds for step in self.steps)

    @property
    def gigabytes(self) -> float:
        return (self.steps[-1].gpu_bytes or self.process_bytes) / 1e9

    @property
    def tokens(self) -> int:
        return sum(step.tokens for step in self.steps)

    def __str__(self) -> str:
        times = [step.seconds for step in self.steps]
        spread = f"{min(times):.2f} to {max(times):.2f}"
        before = f", after {once:.2f} s for the reference" if (once := self.steps[0].reference_seconds) else ""
        return f"{self.seconds:.2f} s a step ({spread}), {self.gigabytes:.2f} GB, {self.tokens:,} tokens in all{before}"


def command(stage: str, flags: dict[str, object]) -> list[str]:
    return [sys.executable, "-m", f"workers.{stage}", *(f"--{name}={value}" for name, value in flags.items())]


def run_reference(flags: dict[str, object], folder: Path) -> float:
    """The seconds of its passes, without the start of its process."""
    argv = command("dpo_reference", flags | {"output-dir": folder / "reference"})
    measure(argv, folder / "reference.log", REPOSITORY)
    return float(sum(row["time/step"] for row in read_rows(folder / "reference" / "metrics.jsonl")))


def run_stage(job: Job, folder: Path, more_flags: list[str]) -> Side:
    flags: dict[str, object] = {"model": job.model, "corpus": job.corpus, "device": job.device}
    reference_seconds = run_reference(flags | {"adapter": job.adapter}, folder) if job.pairs else 0.0
    flags |= {"output-dir": folder / "ours", "learning-rate": job.learning_rate, "schedule": "constant"}
    if job.new_tokens:
        flags |= {"adapter": job.adapter, "env": json.dumps({"reward": f"{PEERS / 'job.py'}:random_reward"})}
        flags |= {"batch-size": len(job.rows()) * GROUP_SIZE, "rollouts-per-example": GROUP_SIZE}
        flags |= {"max-steps": job.steps, "max-tokens": job.new_tokens, "sampler": "transformers"}
    else:
        flags |= {"batch-size": len(job.rows()), "epochs": job.steps}
    if job.pairs:
        flags |= {"adapter": job.adapter, "reference": folder / "reference", "beta": DPO_BETA}
    if job.full_weights:
        flags["tuning"] = "full"
    stage = "rl" if job.new_tokens else "dpo" if job.pairs else "sft"
    process = measure([*command(stage, flags), *more_flags], folder / "ours.log", REPOSITORY)
    steps = [
        Step(
            row["time/step"],
            row["loss"],
            row["progress/tokens"],
            row["filters/all/is_filtered"] if job.new_tokens else 0.0,
            int(row["peak_memory_gb"] * 1e9) if job.device == "cuda" else 0,
            reference_seconds,
        )
        for row in read_rows(folder / "ours" / "metrics.jsonl")
    ]
    return Side(steps, process.peak_bytes)


def run_loop(name: str, job: Job, folder: Path) -> Side:
    python = peer_python() if name == "trl" else sys.executable
    job.save(folder / "job.json")
    argv: list[str | Path] = [python, "-m", LOOPS[name], folder / "job.json", folder / "steps.jsonl"]
    process = measure(argv, folder / f"{name}.log", REPOSITORY, {"HF_HUB_OFFLINE": "1"})
    return Side([Step(**row) for row in read_rows(folder / "steps.jsonl")], process.peak_bytes)


def loss_gap(ours: Side, peer: Side, steps: int | None = None) -> float:
    return max(abs(one.loss - other.loss) for one, other in zip(ours.steps[:steps], peer.steps[:steps], strict=True))


def difference(job: Job, ours: Side, peer: Side, same_losses: int | None = None) -> str | None:
    """What shows that the sides did not do the same work. SFT's first `same_losses` losses must agree, or all."""
    if not len(ours.steps) == len(peer.steps) == job.steps:
        return f"{len(ours.steps)} steps against {len(peer.steps)}"
    if abs(ours.tokens / peer.tokens - 1) > (TOKEN_TOLERANCE if job.new_tokens else 0):
        return f"{ours.tokens} tokens against {peer.tokens}"
    if any(step.zero_advantage for step in ours.steps + peer.steps):
        return "some replies had no advantage"
    if not job.new_tokens and not (gap := loss_gap(ours, peer, same_losses)) <= LOSS_TOLERANCE[job.device]:
        return f"the losses are {gap:.2g} apart"
    return None


def compare(name: str, options: argparse.Namespace, inputs: Path) -> None:
    work, peer_name = WORKS[name], options.peer
    job = Job(
        model=str(inputs / "model"),
        adapter=str(inputs / "adapter"),
        corpus=str(inputs / "pairs" if name == "dpo" else inputs),
        device=options.device,
        steps=options.steps or work.steps,
        learning_rate=work.learning_rate,
        new_tokens=work.new_tokens,
        micro_batch_rows=options.peer_rows or (work.peer_rows if options.device == "cpu" else 16),
        trl_settings=options.trl_settings,
        pairs=name == "dpo",
        full_weights=name == "full",
    )
    (folder := inputs / name).mkdir()
    ours = run_stage(job, folder, options.our_flags) if options.gsm8k else run_loop("ours", job, folder)
    print(f"{name}\n  ours: {ours}", flush=True)
    print(f"  {peer_name}: {(peer := run_loop(peer_name, job, folder))}")
    if found := difference(job, ours, peer):
        sys.exit(f"The two sides did not do the same work: {found}.")
    if not job.new_tokens:
        first, last = ours.steps[0].loss, ours.steps[-1].loss
        print(f"  loss {first:.4f} to {last:.4f}, at every step within {loss_gap(ours, peer):.1e} of the peer's")
    speed, memory = peer.seconds / ours.seconds, ours.gigabytes / peer.gigabytes
    print(f"  {speed:.2f} times as fast, in {memory:.2f} of the memory", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--gsm8k", type=Path, metavar="FILE", help="GSM8K's train.jsonl")
    source.add_argument("--random-weights", choices=SIZES, help="the size of the model")
    parser.add_argument("--work", nargs="+", choices=WORKS, help="by default, all that the peer can do")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--scale", type=int, default=1, help="multiplies GRPO's 2 prompts, SFT's 8 rows, DPO's 4 pairs")
    parser.add_argument("--steps", type=int, help="how many the median is taken over")
    parser.add_argument("--peer", choices=["trl", "plain"])
    parser.add_argument("--peer-rows", type=int, help="rows or pairs in one of the peer's micro-batches")
    parser.add_argument("--trl-settings", type=json.loads, default={}, help="further settings for TRL, as JSON")
    parser.add_argument("--our-flags", type=shlex.split, default=[], help="further flags for the training stages")
    options = parser.parse_args()
    options.peer = options.peer or ("trl" if options.gsm8k else "plain")
    possible = [work for work in WORKS if options.peer == "trl" or work not in TRL_ONLY]
    if impossible := [work for work in options.work or () if work not in possible]:
        parser.error(f"--work {impossible[0]} needs --peer trl")
    if options.gsm8k and not options.gsm8k.is_file():
        parser.error(f"{options.gsm8k} is not a file")
    if options.our_flags and not options.gsm8k:
        parser.error("--our-flags needs --gsm8k: with random weights no stage runs")
    with tempfile.TemporaryDirectory() as name:
        origin = options.random_weights or options.gsm8k.resolve()
        argv = [sys.executable, "-m", "benchmarks.trainer_inputs", name, origin, options.device, str(options.scale)]
        measure(argv, Path(name) / "inputs.log", REPOSITORY)
        for work in dict.fromkeys(options.work or possible):
            compare(work, options, Path(name))


if __name__ == "__main__":
    main()
