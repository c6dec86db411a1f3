"""Finds and deletes the results that nothing needs.

Only a result's folder goes. Its receipt and lock stay, so its generation is never given out again, and whatever was
built on it cannot be taken for a result of a later run.
"""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from orchestrator.store.history import History
from orchestrator.store.housekeeping import (
    Tell,
    discard,
    empty_trash,
    housekeeping,
    launches_held_back,
    refuse_blind_removal,
    trash,
)
from orchestrator.store.layout import Root
from orchestrator.store.needs import REFERRED, Needs
from orchestrator.store.pins import read_pins
from orchestrator.store.trees import space_freed


@dataclass(frozen=True)
class Garbage:
    sizes: dict[Path, int]
    spared: dict[str, list[Path]]
    """What stays although no sweep's last launch refers to it, by reason."""


def find_garbage(root: Root, *, dropped: bool) -> Garbage:
    refuse_blind_removal(root)
    folders, spared = _survey(root, dropped)
    return Garbage(space_freed([*folders, *trash(root)]), spared)


def collect_garbage(root: Root, tell: Tell, *, dropped: bool) -> Garbage:
    refuse_blind_removal(root)
    with housekeeping(root, tell):
        with launches_held_back(root, tell):
            folders, spared = _survey(root, dropped)
            places = {path: path for path in trash(root)} | {folder: discard(folder) for folder in folders}
        garbage = Garbage(dict(zip(places, space_freed(places.values()).values(), strict=True)), spared)
        empty_trash(root)
    return garbage


def _survey(root: Root, dropped: bool) -> tuple[list[Path], dict[str, list[Path]]]:
    needs = Needs(root)
    histories = [History.load(root, sweep.name) for sweep in root.sweeps()]
    for history in histories:
        needs.add_sweep(history)
    needs.add_pins(read_pins(root))
    for history in () if dropped else histories:
        needs.add_dropped(history)
    needs.add_safeguards(histories)
    folders = [root.result_folder(result) for result in needs.unneeded(needs.stored)]
    spared = defaultdict(list)
    for result in needs.stored:
        if (why := needs.results.get(result, REFERRED)) != REFERRED:
            spared[why].append(root.result_folder(result))
    return folders, spared
