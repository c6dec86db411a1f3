"""The least that a tool on Ray can take: a task for each command, all submitted at once, and no record of any."""

import subprocess
import sys
from pathlib import Path
from typing import Any

import ray


def touch(path: Path, _previous: None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["touch", path], check=True)


def main(out: Path, trials: int) -> None:
    ray.init("local", include_dashboard=False, log_to_driver=False, object_store_memory=100_000_000)
    task: Any = ray.remote(touch)
    latest: list[Any] = [None] * trials
    for name in "abcd":
        latest = [task.remote(out / str(trial) / name, previous) for trial, previous in enumerate(latest)]
    ray.get(latest)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
