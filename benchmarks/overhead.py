"""What orchestration costs: commands that do nothing, beside Snakemake and Hydra's Ray launcher, and ten times as many.

python -m benchmarks.overhead peers
python -m benchmarks.overhead scale
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import median

from benchmarks.launches import ORCHESTRATOR, TODAY, Version
from benchmarks.measuring import CORES, PEERS, Measurement, measure, peer_python
from orchestrator.run.cluster.embedded import prepare_embedded

STAGES = "abcd"


def ours(folder: Path, trials: int, *overrides: str, version: Version = TODAY) -> Measurement:
    """With the default settings, the dashboard included."""
    stages = {
        name: {"cmd": ["touch", "${out:}/done-${n}"], "needs": list(STAGES[:position][-1:])}
        for position, name in enumerate(STAGES)
    }
    (folder / "sweeps").mkdir(exist_ok=True)
    config = {"n": 0, "sweep": {"params": {"n": f"range(0,{trials})"}}, "stages": stages}
    (folder / "sweeps" / "noop.yaml").write_text(json.dumps(config))
    measured = measure([*ORCHESTRATOR, "+sweep=noop", *overrides], folder / "log", folder, version.environment())
    expect_files(folder, "outputs/stages/*/done-*", trials)
    return measured


def ours_without_dashboard(folder: Path, trials: int) -> Measurement:
    """As Hydra's Ray is run."""
    return ours(folder, trials, "cluster.dashboard=false")


def snakemake(folder: Path, trials: int) -> Measurement:
    fastest = ["--scheduler", "greedy", "--max-jobs-per-timespan", "100000/1s", "--quiet", "all"]
    fastest += ["--scheduler-greedy-omit-prioritize-by-temp-and-input"]
    argv: list[str | Path] = [peer_python(), "-m", "snakemake", "--snakefile", PEERS / "Snakefile"]
    measured = measure([*argv, "--cores", str(CORES), *fastest, "--config", f"trials={trials}"], folder / "log", folder)
    expect_files(folder, "out/*/*", trials)
    return measured


def hydra_on_ray(folder: Path, trials: int) -> Measurement:
    fastest = ["+hydra.launcher.ray.init.include_dashboard=false", "hydra.output_subdir=null"]
    fastest += ["hydra/job_logging=disabled", "hydra/hydra_logging=disabled"]
    argv: list[str | Path] = [peer_python(), PEERS / "hydra_commands.py", "--multirun", "hydra/launcher=ray", *fastest]
    return on_ray([*argv, f"+n=range(0,{trials})", f"+out={folder / 'out'}"], folder, trials)


def ray_alone(folder: Path, trials: int) -> Measurement:
    return on_ray([peer_python(), PEERS / "bare_ray.py", folder / "out", str(trials)], folder, trials)


def on_ray(argv: list[str | Path], folder: Path, trials: int) -> Measurement:
    scratch, offline = prepare_embedded([])  # A peer's Ray, too, stays on this machine.
    try:
        measured = measure(argv, folder / "log", folder, offline)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    expect_files(folder, "out/*/*", trials)
    return measured


def expect_files(folder: Path, pattern: str, trials: int) -> None:
    if (found := len(list(folder.glob(pattern)))) != trials * len(STAGES):
        sys.exit(f"Expected {trials * len(STAGES)} files {pattern}, and found {found}.")


def beside_peers(trials: int, repeats: int) -> None:
    tools: dict[str, Callable[[Path, int], Measurement]] = {
        "ours": ours,
        "ours, no dashboard": ours_without_dashboard,
        "Snakemake": snakemake,
        "Hydra": hydra_on_ray,
        "Ray alone": ray_alone,
    }
    first, again = defaultdict(list), defaultdict(list)
    for _ in range(repeats):
        for name, tool in tools.items():
            with tempfile.TemporaryDirectory() as folder:
                first[name].append(tool(Path(folder), trials).seconds)
                if tool in (ours, snakemake):  # The other peers would run everything again.
                    again[name].append(tool(Path(folder), trials).seconds)
    for title, times in ((f"{trials * len(STAGES):,} commands", first), ("Again, with nothing to do", again)):
        print(title)
        for name, seconds in times.items():
            ratio = median(seconds) / median(times["ours"])
            print(
                f"  {name:18} {median(seconds):6.1f} s  {ratio:4.1f}x ours  ({', '.join(f'{s:.1f}' for s in seconds)})"
            )


def at_scale(trials: int) -> None:
    times = []
    for count in (trials, 10 * trials):
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            run = ours(folder, count)
            status = median(
                measure([*ORCHESTRATOR, "status", "noop"], folder / "log", folder).seconds for _ in range(3)
            )
        times.append(run.seconds)
        print(
            f"{count * len(STAGES):,} commands: {run.seconds:.1f} s ({run.seconds / times[0]:.1f}x); "
            f"largest process {run.peak_bytes / 1e6:.0f} MB; status {status:.2f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=("peers", "scale"))
    parser.add_argument("--trials", type=int, default=250)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    TODAY.prepare()
    if arguments.what == "peers":
        beside_peers(arguments.trials, arguments.repeats)
    else:
        at_scale(arguments.trials)


if __name__ == "__main__":
    main()
