"""What trials gain from sharing a vLLM engine and a GPU.

cpu      4 RL trials of a miniature and their evaluations, with one real engine and then with one for each stage.
         Run it with an interpreter that has vLLM's CPU build.
logical  qwen_sizes with 3 RL learning rates on a logical 80 GB GPU, beside the first release. It is planned for the
         real models, but its commands only sleep, so it needs neither a GPU nor vLLM, and says nothing of speed.

Further arguments are overrides for today's sweeps.
"""

import argparse
import shutil
import sys
from pathlib import Path

from benchmarks import timed_command
from benchmarks.banking77 import NOT_NEEDED
from benchmarks.launches import TODAY, Launch, Row, Version, launch, print_profile, released
from benchmarks.measuring import work_folder
from benchmarks.whole_sweep import NOT_COMPARED
from workers.sampling.settings import has_vllm
from workers.stage.files import read_jsonl

RL_RATES = "5e-4,1e-3,2e-3,4e-3"
LOGICAL = [
    *("+sweep=qwen_sizes", "rl.learning_rate=1e-5,3e-5,1e-4"),
    *("cluster.gpus=1", "cluster.cpus=16", "cluster.memory=128GB"),
]
# It differs between any two replies, so every step makes an update.
_REWARD = "def total(completions, completion_ids, **_):\n    return list(map(sum, completion_ids))\n"
_OWN_ENGINE = "Sampling with vLLM on"
# Planning gets the real package. A stage finds the stand-ins first.
_SHADOW = 'import sys\n\n__path__ = ([] if "workers.validate" in sys.orig_argv else __path__) + [{real!r}]\n'


def on_cpu(folder: Path, steps: int, overrides: list[str]) -> None:
    from workers.models.miniature import build_miniature

    # vLLM's CPU attention has no smaller head. The weights are large enough for another trial's adapter to show.
    build_miniature("qwen3", folder / "model", initializer_range=0.15, head_dim=32)
    (folder / "reward.py").write_text(_REWARD, encoding="utf-8")
    words = ["+sweep=quickstart", "budget=rehearsal", "device=cpu", f"budget.max_steps={steps}"]
    words += [f"model.id='{folder / 'model'}'", "wiring.miniature=null", f"task.reward='{folder / 'reward.py'}:total'"]
    words += [f"rl.learning_rate={RL_RATES}", "rl.sampler=vllm", "evaluate.sampler=vllm"]
    words += [f"stages.{name}.enabled=false" for name in (*NOT_NEEDED, *NOT_COMPARED)]
    seconds = []
    for name, more in {"shared": [], "an engine for each stage": ["services.vllm.enabled=false"]}.items():
        done = launch(TODAY, folder / name.replace(" ", "_"), *words, *overrides, *more)
        seconds.append(done.seconds)
        print_profile(name, done)
        own = sum(_OWN_ENGINE in Path(row["log"]).read_text(encoding="utf-8") for row in done.commands())
        print(f"  engine starts: {len(done.services())} as a service, {own} inside stages")
        _print_trials(done)
    print(f"\nSharing the engine is {seconds[1] / seconds[0]:.2f} times as fast.")


def _print_trials(done: Launch) -> None:
    """Exits unless each trial moved its adapter at every step, and to weights of its own."""
    adapters = set()
    for trial in done.manifest["trials"]:
        rl = done.sweep / "trials" / trial["id"] / "rl"
        steps = [row for row in read_jsonl(rl / "metrics.jsonl") if row["step"]]
        if not all(row["grad_norm"] > 0 for row in steps):
            sys.exit(f"Trial {trial['id']} has a step without an update, so its log-probabilities show little.")
        adapters.add((rl / "adapter" / "adapter_model.safetensors").read_bytes())
        gap, rate = max(row["logprob_mismatch"] for row in steps), trial["params"]["rl.learning_rate"]
        print(f"  rate {rate:g}: {len(steps)} updates, largest logprob_mismatch {gap:.1e}", flush=True)
    if len(adapters) != len(done.manifest["trials"]):
        sys.exit("Two trials ended with the same adapter, so a mix-up between them would not show.")


def on_logical_gpu(version: Version, folder: Path, *more: str) -> None:
    # `python -m` looks in the working folder first.
    real, shadow = version.source / "workers", folder / "workers"
    shadow.mkdir(parents=True)
    for command in real.glob("*.py"):
        if command.stem != "validate":
            shutil.copy(timed_command.__file__, shadow / command.name)
    (shadow / "__init__.py").write_text(_SHADOW.format(real=str(real)), encoding="utf-8")
    (folder / "vllm.py").touch()
    done = launch(version, folder, *LOGICAL, *more)
    training = done.commands("rl")
    print(f"{version.name}: {len(done.services())} starts of a shared engine, ", end="")
    print(f"and up to {most_at_once(training)} of {len(training)} rl attempts at once", flush=True)


def most_at_once(attempts: list[Row]) -> int:
    starts = [row["started_at"] for row in attempts]
    return max(sum(row["started_at"] <= start < row["finished_at"] for row in attempts) for start in starts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("cpu", "logical"))
    parser.add_argument("--steps", type=int, default=4, help="of each trial on the CPU")
    parser.add_argument("--today-only", action="store_true", help="leave the release out of logical")
    parser.add_argument("--work", type=Path, help="a new folder, in which the results and logs are kept")
    options, overrides = parser.parse_known_args()
    if options.part == "cpu" and not has_vllm():
        parser.error(f"cpu needs vLLM, and {sys.executable} has none. `.ci/vllm` shows how to install its CPU build")
    TODAY.prepare()
    with work_folder(options.work) as folder:
        if options.part == "cpu":
            on_cpu(folder, options.steps, overrides)
            return
        on_logical_gpu(TODAY, folder / "today", "cluster.gpu_memory=80GB", *overrides)
        if not options.today_only:
            on_logical_gpu(released(folder / "source"), folder / "release")


if __name__ == "__main__":
    main()
