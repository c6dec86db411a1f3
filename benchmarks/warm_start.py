"""Times today's code beside the first release, on work in which starting a stage is much of the cost.

quickstart  +sweep=quickstart
rehearsal   +sweep=qwen_sizes budget=rehearsal
noop        commands that do nothing
loading     the seconds from a built-in stage's start until it loads its model, in the rehearsal of one model
"""

import argparse
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks import overhead
from benchmarks.launches import TODAY, Version, launch, print_profile, released
from benchmarks.measuring import work_folder
from benchmarks.trainer_inputs import MODEL
from workers.models.weights import fetch_from_hub

PIPELINES = {"quickstart": ["+sweep=quickstart"], "rehearsal": ["+sweep=qwen_sizes", "budget=rehearsal"]}
PARTS = (*PIPELINES, "noop", "loading")
_LOADING = re.compile(rb"^Loading .* on \S+ in ", re.MULTILINE)
_POLL_SECONDS = 0.05


def pipeline(part: str, version: Version, folder: Path) -> float:
    done = launch(version, folder, *PIPELINES[part])
    print_profile(f"{part}, {version.name}", done)
    return done.seconds


def noop(versions: list[Version], folder: Path, trials: int, repeats: int) -> list[float]:
    """The median of each version. They take turns, so that both meet the same noise."""
    times: dict[Version, list[float]] = {version: [] for version in versions}
    for repeat in range(repeats):
        for version in versions:
            (own := folder / f"{version.name}-{repeat}").mkdir(parents=True)
            times[version].append(overhead.ours(own, trials, version=version).seconds)
    for version, seconds in times.items():
        print(f"noop, {version.name}: {', '.join(f'{each:.1f}' for each in seconds)} s", flush=True)
    return [median(seconds) for seconds in times.values()]


def loading(version: Version, folder: Path) -> float:
    """The median over the stages. A log has no times, so the logs are watched while the launch runs."""
    seen_at: dict[Path, float] = {}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(launch, version, folder, *PIPELINES["rehearsal"], "model=qwen2_5_0_5b")
        while not running.done():
            for log in set(folder.glob("outputs/sweeps/*/**/*.log")) - seen_at.keys():
                if _LOADING.search(log.read_bytes()):
                    seen_at[log] = time.time()
            time.sleep(_POLL_SECONDS)
    rows = sorted(running.result().commands(), key=lambda row: row["started_at"])
    waits = [(row["stage"], seen_at[log] - row["started_at"]) for row in rows if (log := Path(row["log"])) in seen_at]
    print(f"\nloading, {version.name}: {', '.join(f'{name} {seconds:.2f} s' for name, seconds in waits)}", flush=True)
    return float(median(seconds for _, seconds in waits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--today-only", action="store_true", help="leave the release out")
    parser.add_argument("--trials", type=int, default=250, help="of noop, each of four commands")
    parser.add_argument("--repeats", type=int, default=3, help="of noop")
    parser.add_argument("--work", type=Path, help="a new folder, in which the results and logs are kept")
    options = parser.parse_args()
    with work_folder(options.work) as folder:
        if "quickstart" in options.parts:
            fetch_from_hub(MODEL, None)  # Neither side's time includes a download.
        TODAY.prepare()
        versions = [TODAY] if options.today_only else [TODAY, released(folder / "source")]
        for part in dict.fromkeys(options.parts):
            if part == "noop":
                seconds = noop(versions, folder / part, options.trials, options.repeats)
            elif part == "loading":
                seconds = [loading(version, folder / part / version.name) for version in versions]
            else:
                seconds = [pipeline(part, version, folder / part / version.name) for version in versions]
            said = [f"{version.name} {each:.2f} s" for version, each in zip(versions, seconds, strict=True)]
            said += [f"{each / seconds[0]:.2f} times as fast" for each in seconds[1:]]
            print(f"\n{part}: {', '.join(said)}", flush=True)


if __name__ == "__main__":
    main()
