"""`catalog.json`: every trial in a root. It is made from the manifests, the pins and the archive records."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

from orchestrator.errors import UsageError
from orchestrator.store.documents import Json, read_document, read_list, replace_document
from orchestrator.store.layout import Root
from orchestrator.store.locks import Lock
from orchestrator.store.manifest import current_manifest
from orchestrator.store.ranking import UNSETTLED, stages_by_trial

_PATIENCE_SECONDS = 30.0
_KINDS_BY_STAGE = {"rl": "rl_training", "sft": "sft_training"}


def update_catalog(root: Root, manifest: Json | None = None) -> str | None:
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


def _catalog(root: Root, own: Json | None) -> Json:
    experiments: list[Json] = []
    for sweep in root.sweeps():
        # A sweep that is damaged, or is being archived, does not hide the others.
        with contextlib.suppress(UsageError, IndexError, FileNotFoundError):
            experiments += _experiments(
                root, own if own and own["sweep"] == sweep.name else current_manifest(root, sweep)
            )
    archives = [
        {"bundle": str(root.folder / record["bundle"]), "sweeps": list(record["sweeps"])}
        for record in read_list(root.archives, "archives")
        if record["finished_at"]
    ]
    return {
        "updated_at": datetime.now(UTC).isoformat(),
        "experiments": sorted(experiments, key=lambda experiment: experiment["experiment_id"]),
        "reference_experiments": sorted(pin["experiment_id"] for pin in read_list(root.pins, "pins")),
        "archive_bundle": archives[-1]["bundle"] if archives else None,
        "archives": archives,
        "root": str(root.folder),
    }


def _experiments(root: Root, manifest: Json) -> Iterator[Json]:
    stages = stages_by_trial(manifest["stages"])
    segments: dict[str, set[int]] = defaultdict(set)
    sweep_stages = {stage["stage"] for stage in manifest["stages"] if stage["scope"] == "sweep"}
    for row in manifest["commands"]:
        for trial in row["run_ids"] if row["stage"] not in sweep_stages else ():
            segments[trial].add(row["segment"])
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
