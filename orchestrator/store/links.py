"""`sweeps/<name>/trials/<id>/<stage>`: relative links to result folders."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

from orchestrator.store.layout import SweepPaths


def link_result(sweep: SweepPaths, trial: str, stage: str, folder: Path) -> None:
    link = sweep.trials / trial / stage
    target = Path(os.path.relpath(folder, link.parent))
    if link.is_symlink():
        if link.readlink() == target:
            return
        link.unlink()
    link.parent.mkdir(parents=True, exist_ok=True)
    # A copy of the root may have turned the link into a folder, and that is not ours to delete.
    with contextlib.suppress(FileExistsError):
        link.symlink_to(target)


def drop_links_except(sweep: SweepPaths, wanted: Collection[tuple[str, str]]) -> None:
    """So that no link leads to a result of an earlier config."""
    for trial in sweep.trials.glob("*/"):
        for link in trial.iterdir():
            if (trial.name, link.name) not in wanted and link.is_symlink():
                link.unlink()
        with contextlib.suppress(OSError):
            trial.rmdir()
