"""Notices stages that use one file of the project as their own at the same time, such as a `best.pt`."""

from collections.abc import Iterator

from orchestrator.store.receipts import Attempt


class SharedFiles:
    def __init__(self) -> None:
        self._last_ends: dict[str, float] = {}
        self._noticed: set[str] = set()

    def notices(self, stage: str, attempt: Attempt) -> Iterator[str]:
        """Call it for each attempt that has succeeded. A stage is noticed once."""
        shared = [path for path in attempt.read_back if self._last_ends.get(path, 0) > attempt.started_at]
        for path in attempt.read_back:
            self._last_ends[path] = max(self._last_ends.get(path, 0), attempt.finished_at or 0)
        if shared and stage not in self._noticed:
            self._noticed.add(stage)
            yield (
                f"{stage} may have wrong results: it and a stage that ran beside it both read {shared[0]}, which was "
                "written while they ran. Unless they are meant to share that file, let each write to its own folder "
                f"(${{out:}}, or for a Hydra app hydra.job.chdir=true), or rerun one at a time with --force {stage} "
                "cluster.cpus=1."
            )
