"""`catalog.json`, which lists every trial in a root, and `pins.json`, the trials that the user keeps as references."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import TypedDict

from orchestrator.errors import UsageError
from orchestrator.records import UNSETTLED, Manifest, Pin
from orchestrator.store.coordination import Lock
from orchestrator.store.documents import read_document, read_list, replace_document
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest
from orchestrator.store.ranking import stages_by_trial
from orchestrator.store.whole_sweep import whole_sweep

_PATIENCE_SECONDS = 30.0
_KINDS_BY_STAGE = {"rl": "rl_training", "dpo": "dpo_training", "sft": "sft_training"}


class _Experiment(TypedDict):
    experiment_id: str
    kind: str
    segments: int
    path: str


def update_catalog(root: Root, manifest: Manifest | None = None) -> str | None:
    """`manifest` is the caller's own sweep's. Returns why the catalog was not written, as that must stop no sweep."""
    try:
        lock = Lock.acquire(root.catalog_lock, patience=_PATIENCE_SECONDS)
        if lock is None:
            return f"{root.catalog} was not updated: it is busy."
        # Everything is read under the lock, so that the last writer has seen all that the others wrote.
        with lock:
            read_document(root.catalog)  # Refuses a newer release's.
            replace_document(root.catalog, _catalog(root, manifest), indent=2)
    except (OSError, UsageError) as error:
        return f"{root.catalog} was not updated: {error}"
    return None


def ensure_catalog(root: Root) -> None:
    """Make it again if it is lost or corrupt, or has the paths of a root that has moved."""
    with contextlib.suppress(OSError, UsageError):
        if (read_document(root.catalog) or {}).get("root") != str(root.folder):
            update_catalog(root)


def experiment_id(sweep: str, trial: str) -> str:
    return f"{sweep}/{trial}"


def _catalog(root: Root, own: Manifest | None) -> dict[str, object]:
    experiments: list[_Experiment] = []
    for sweep in root.sweeps():
        # A sweep that is damaged, or is being archived, does not hide the others.
        with contextlib.suppress(UsageError, IndexError, FileNotFoundError):
            manifest = own if own and own["sweep"] == sweep.name else current_manifest(root, sweep)
            experiments += _experiments(root, whole_sweep(manifest))
    archives = [
        {"bundle": str(root.folder / record["bundle"]), "sweeps": list(record["sweeps"])}
        for record in root.read_archives()
        if record["finished_at"]
    ]
    return {
        "updated_at": datetime.now(UTC).isoformat(),
        "experiments": sorted(experiments, key=lambda experiment: experiment["experiment_id"]),
        "reference_experiments": sorted(pin["experiment_id"] for pin in read_pins(root)),
        "archive_bundle": archives[-1]["bundle"] if archives else None,
        "archives": archives,
        "root": str(root.folder),
    }


def _experiments(root: Root, manifest: Manifest) -> Iterator[_Experiment]:
    stages = stages_by_trial(manifest["stages"])
    segments: dict[str, set[int]] = defaultdict(set)
    sweep_stages = {stage["stage"] for stage in manifest["stages"] if stage["scope"] == "sweep"}
    for row in manifest["commands"]:
        for name in row["run_ids"] if row["stage"] not in sweep_stages else ():
            segments[name].add(row["segment"])
    for trial in manifest["trials"]:
        name = trial["id"]
        if trial["state"] in UNSETTLED or not segments[name]:
            segments[name].add(manifest["segment"])
        yield {
            "experiment_id": experiment_id(manifest["sweep"], name),
            "kind": next((kind for stage, kind in _KINDS_BY_STAGE.items() if stage in stages[name]), "commands"),
            "segments": len(segments[name]),
            "path": str(root.sweep(manifest["sweep"]).trials / name),
        }


def read_pins(root: Root) -> list[Pin]:
    return read_list(root.pins, "pins", {"experiment_id": str, "sweep": str, "trial": str, "paths": list})


def write_pins(root: Root, pins: list[Pin]) -> None:
    replace_document(root.pins, {"pins": pins}, durable=True, indent=2)


def add_pins(root: Root, manifest: Manifest, trials: list[str]) -> None:
    """A trial that is pinned again keeps its earlier results too: only taking the pin away frees anything."""
    pins = {pin["experiment_id"]: pin for pin in read_pins(root)}
    stages = stages_by_trial(manifest["stages"])
    for trial in trials:
        name = experiment_id(manifest["sweep"], trial)
        folders = [root.folder / stage["path"] for stage in stages[trial].values() if stage["path"]]
        # A `from` folder may be another sweep's link, which moves on to that sweep's next result.
        paths = [root.relative(path) for folder in folders for path in (folder, folder.resolve())]
        pins[name] = {
            "experiment_id": name,
            "sweep": manifest["sweep"],
            "trial": trial,
            "pinned_at": time.time(),
            "paths": list(dict.fromkeys([*paths, *(pins[name]["paths"] if name in pins else ())])),
        }
    write_pins(root, list(pins.values()))
