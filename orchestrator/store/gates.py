"""Whether a gate holds: in results, in the trials of one setting, and in a sweep."""

from collections.abc import Iterable
from typing import Final

from orchestrator.records import Json, StageEntry
from orchestrator.store.metrics import value_at

BUILT_IN_GATES: Final = ("improved", "anti_hacking_passed")


def holds(name: str, results: Iterable[Json | None]) -> bool | None:
    """True only if true wherever it was measured."""
    measured = [value for result in results if (value := value_at(result, name)) is not None]
    return all(value is True for value in measured) if measured else None


def unanimous(verdicts: Iterable[bool | None]) -> bool | None:
    """One that was not measured keeps the others from passing."""
    found = set(verdicts)
    return False if False in found else True if found == {True} else None


def gate(name: str, entries: Iterable[StageEntry], completed: set[str]) -> bool | None:
    """True only if true wherever a completed trial or a sweep stage measured it."""
    counted = (e for e in entries if e["scope"] == "sweep" or not completed.isdisjoint(e["run_ids"]))
    return holds(name, (entry.get("figures") for entry in counted))
