"""`pins.json`: the trials that the user has marked as references, each with the folders of its results."""

import time

from orchestrator.store.catalog import experiment_id
from orchestrator.store.documents import Json, read_list, replace_document
from orchestrator.store.layout import Root
from orchestrator.store.ranking import stages_by_trial


def read_pins(root: Root) -> list[Json]:
    return read_list(root.pins, "pins")


def write_pins(root: Root, pins: list[Json]) -> None:
    replace_document(root.pins, {"pins": pins}, durable=True, indent=2)


def add_pins(root: Root, manifest: Json, trials: list[str]) -> None:
    """A trial that is pinned again keeps its earlier results too: only taking the pin away frees anything."""
    pins = {pin["experiment_id"]: pin for pin in read_pins(root)}
    stages = stages_by_trial(manifest["stages"])
    for trial in trials:
        name = experiment_id(manifest["sweep"], trial)
        folders = [root.folder / stage["path"] for stage in stages[trial].values()]
        # A `from` folder may be another sweep's link, which moves on to that sweep's next result.
        paths = [root.relative(path) for folder in folders for path in (folder, folder.resolve())]
        pins[name] = {
            "experiment_id": name,
            "sweep": manifest["sweep"],
            "trial": trial,
            "pinned_at": time.time(),
            "paths": list(dict.fromkeys([*paths, *pins.get(name, {}).get("paths", ())])),
        }
    write_pins(root, list(pins.values()))
