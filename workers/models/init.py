"""The model that a training stage is told to start from: finds it, and judges whether it suits the stage's base."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from workers.models import weights
from workers.models.artifact import (
    RECORD,
    UNKNOWN,
    WEIGHTS_FOLDERS,
    Artifact,
    Base,
    find_base,
    find_trained,
    is_adapter,
    read_artifact,
)
from workers.stage.errors import StageError, near_match
from workers.stage.files import result_if_any

FETCHED_ADAPTER = "init"
"""Where in its folder `fetch` puts an adapter from the Hub."""


@dataclass(frozen=True)
class Init:
    name: str
    """For people: it has no folder of this machine in it."""
    model: Artifact
    """As far as it is recorded. The base of an adapter is the one that it was trained on."""
    adapter: Path | None = None
    full: Path | None = None
    """The folder of a full model, unless that is on the Hub."""
    stage: Path | None = None
    """The folder with its result, metrics and checkpoints, if it has any."""


def is_hub_id(init: str) -> bool:
    """False for a folder. Raises for a path that leads nowhere, which would otherwise be looked up on the Hub."""
    path = Path(init).expanduser()
    if init.strip() and path.is_dir():
        return False
    if path.is_file():
        raise StageError(f"{init} is a file. Name its folder, {path.parent}.")
    if re.fullmatch(weights.HUB_ID, init) and "/" in init and not path.parent.exists():
        return True
    there = next(above for above in path.parents if above.is_dir()) if path.parents else path
    missing = str(there / path.relative_to(there).parts[0]) if path != there else init
    hint = near_match(missing, map(str, there.glob("*"))) or "."
    raise StageError(f"there is no folder {init!r}, and it is not taken for a Hub id such as owner/name{hint}")


def local_init(init: str) -> Init:
    """Of a folder with both an adapter and its merge, as a sweep's best/ is, the adapter."""
    folder = Path(init).expanduser()
    stage = folder.parent if folder.name in WEIGHTS_FOLDERS.values() and _is_recorded(folder.parent) else folder
    name = _name(stage) + f"/{folder.name}" * (stage != folder)
    if adapter := next(filter(is_adapter, (folder / "adapter", folder)), None):
        model = find_trained(stage)
        return Init(name, replace(model, base=_trained_on(model, stage)), adapter=adapter, stage=stage)
    full = next((path for path in (folder, folder / "model") if (path / "config.json").is_file()), None)
    if full is None and result_if_any(folder).get("source") != "hub":
        raise StageError(
            f"{folder} holds no model and no adapter. Name the folder of a finished training stage, a sweep's best/, "
            "or a folder with a config.json or an adapter_config.json."
        )
    if full:
        weights.files_in(full, str(full))
    model = read_artifact(stage)
    return Init(name, replace(model, base=_trained_on(model, stage)), full=full, stage=stage)


def find_init(init: str, model: Path) -> Init:
    """`model` is the stage's `--model`, which must be the init itself or its base."""
    fetched, base = result_if_any(model), find_base(model)
    is_fetched = fetched.get("init") == init
    if not is_hub_id(init):
        found = local_init(init)
        stands_in = is_fetched and (base.miniature or not found.full)
        if not (found.adapter or stands_in or _fingerprint(found) == weights.fingerprint(base.folder)):
            raise StageError(f"{init} is a full model, and another than --model {model}. Leave --model out.")
    elif is_fetched and (revision := fetched.get("adapter_revision")):
        adapter = model / FETCHED_ADAPTER
        found = Init(f"{init}@{revision[:12]}", replace(find_trained(adapter), base=base), adapter=adapter)
    elif is_fetched or (fetched.get("source"), base.id) == ("hub", init):
        found = Init(init, Artifact(base))
    else:
        raise StageError(how_to_fetch(init))
    if found.adapter:
        require_base(found.model.base, base, init)
    return found


def how_to_fetch(init: str) -> str:
    return (
        f"{init} is on the Hub. Pin it with `python -m workers.fetch --id {init} --as-init --output-dir FOLDER`, "
        "and add --model FOLDER."
    )


def require_base(trained_on: Base, base: Base, adapter: str) -> None:
    """Refuse an adapter that was trained on another base. Before the fetch, only the names are compared."""
    for difference, remedy in _differences(trained_on, base):
        raise StageError(f"the adapter {adapter} was trained on {difference}. {remedy}.")


def require_base_of_a_branch(adapter: Path, base: Base) -> None:
    """Refuse another base for an adapter that descends from an init. By hand, that is an easy mistake."""
    if adapter.name != WEIGHTS_FOLDERS["adapter"] or not (adapter.parent / RECORD).is_file():
        return
    if (recorded := read_artifact(adapter.parent)).origins:
        require_base(recorded.base, base, str(adapter))


def _differences(theirs: Base, ours: Base) -> Iterator[tuple[str, str]]:
    if theirs.id == UNKNOWN:
        return
    is_folder = Path(ours.id).expanduser().is_dir() and not ours.miniature
    if theirs.miniature and not ours.miniature and not is_folder:
        yield f"a rehearsal's miniature, not the real {ours.id}", "Set budget=rehearsal, or name a real run's result"
    if ours.miniature and not theirs.miniature:
        yield f"the real {theirs.id}, not a miniature", "Try it with budget=smoke, or rehearse without the init"
    # A folder is known by its weights, wherever it lies now.
    if not (is_folder and theirs.fingerprint) and _place(theirs.id) != _place(ours.id):
        pinned = f" model.revision={theirs.revision}" if theirs.revision else ""
        yield f"{theirs.id}, not {ours.id}", f"Choose that model, as with model.id={theirs.id}{pinned}"
    if _is_commit(theirs.revision) and _is_commit(ours.revision) and theirs.revision != ours.revision:
        yield f"{theirs.id} at {theirs.revision}, not {ours.revision}", f"Set model.revision={theirs.revision}"
    if theirs.fingerprint and (now := ours.fingerprint or _fingerprint_of(ours)) and now != theirs.fingerprint:
        yield f"the weights that {theirs.id} had then, and {ours.id} has others", "Set model.id to a folder with them"


def _fingerprint_of(planned: Base) -> str | None:
    folder = Path(planned.id).expanduser()
    return None if planned.miniature or not (folder / "config.json").is_file() else weights.fingerprint(folder)


def _is_commit(revision: str | None) -> bool:
    return bool(re.fullmatch("[0-9a-f]{40}", revision or ""))


def _place(model_id: str) -> str:
    """The Hub ignores case, and a folder has many spellings."""
    folder = Path(model_id).expanduser()
    return str(folder.resolve()) if folder.is_dir() else model_id.lower()


def _trained_on(model: Artifact, stage: Path) -> Base:
    if model.base.id != UNKNOWN:
        return model.base
    config = model.adapter_config if model.weights and model.weights.kind == "adapter" else {}
    trial = stage / "trial.json"
    miniature = trial.is_file() and '"budget": "rehearsal"' in trial.read_text(encoding="utf-8")
    return Base(config.get("base_model_name_or_path") or UNKNOWN, config.get("revision"), miniature)


def _fingerprint(init: Init) -> str:
    return weights.fingerprint(init.full or find_base(init.stage or Path()).folder)


def _is_recorded(folder: Path) -> bool:
    return any((folder / name).is_file() for name in (RECORD, "trial.json"))


def _name(stage: Path) -> str:
    parts = stage.absolute().parts
    if parts[-5:-4] == ("sweeps",) and parts[-3] == "trials":
        return "/".join((parts[-4], *parts[-2:]))
    return "/".join(parts[-2:]) if parts[-1] == "best" else stage.resolve().name
