"""Makes links from one place in a root to another relative, so that they survive when the root moves."""

import contextlib
import os
import stat
from collections.abc import Collection
from pathlib import Path

from orchestrator.store.history import read_header
from orchestrator.store.layout import Root
from orchestrator.store.trees import walk


def make_links_relative(root: Root, folder: Path, earlier_places: Collection[Path] = ()) -> None:
    """`earlier_places` are where the root has been."""
    for link, status in walk(folder, lenient=True):
        for place in (root.folder, *earlier_places) if stat.S_ISLNK(status.st_mode) else ():
            if (target := link.readlink()).is_relative_to(place):
                relative = os.path.relpath(root.folder / target.relative_to(place), link.parent)
                with contextlib.suppress(OSError):  # A container may own the folder.
                    partial = link.with_name(f".{os.urandom(6).hex()}.partial")
                    partial.symlink_to(relative)
                    partial.replace(link)
                break


def mend_links_after_a_move(root: Root) -> None:
    """For results of the first release, whose links may be absolute."""
    headers = (read_header(sweep.segments()[-1]) for sweep in root.sweeps())
    if earlier := {Path(header["root"]) for header in headers if header} - {root.folder}:
        make_links_relative(root, root.results_folder, earlier)
