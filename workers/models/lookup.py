"""Finds the base model behind whatever a user calls a model."""

import json
from pathlib import Path

from workers.models import weights
from workers.models.artifact import UNKNOWN, Base, find_base, read_artifact
from workers.stage.errors import StageError
from workers.stage.files import result_if_any


def tokenizer_folder(model: str) -> Path:
    """`model` is a Hub id, a model's or an adapter's folder, a stage's folder or a sweep's `best/`.

    Of a model on the Hub, only the small files are downloaded.
    """
    folder = Path(model).expanduser()
    if not folder.is_dir():
        return _of_base(Base(model))
    if (folder / "config.json").is_file() or "source" in result_if_any(folder):
        return find_base(folder).folder
    if (folder / "model" / "config.json").is_file():
        return folder / "model"
    trained = read_artifact(folder)
    base = trained.base
    if base.id == UNKNOWN and trained.weights:
        config = trained.adapter_config
        base = Base(config.get("base_model_name_or_path") or UNKNOWN, config.get("revision"))
    if base.id == UNKNOWN:
        raise StageError(f"{folder} holds no model, and no adapter that names its base model.")
    # The root's own copy comes first: a rehearsal's miniature has the real model's id, and a folder may have changed.
    for root in folder.resolve().parents[:5]:
        for fetch in sorted(root.glob("stages/fetch-*/result.json"), key=lambda path: -path.stat().st_mtime):
            fetched = json.loads(fetch.read_bytes())
            same_kind = trained.base.id == UNKNOWN or (fetched.get("source") == "miniature") == base.miniature
            if same_kind and (fetched.get("model"), fetched.get("revision")) == (base.id, base.revision):
                return find_base(fetch.parent).folder
    return _of_base(base)


def _of_base(base: Base) -> Path:
    local = Path(base.id).expanduser()
    return find_base(local).folder if local.is_dir() else weights.download_small_files(base.id, base.revision)
