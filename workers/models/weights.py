"""Which files make up a model, and how they are got from the Hub or from a folder."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from workers.stage.errors import StageError

ALTERNATIVES = (
    "Point model.id at a local folder that holds the model, try the config on miniature models with "
    "budget=rehearsal, or start with +sweep=quickstart."
)
HUB_TIMEOUT_SECONDS = 10
HUB_ID = r"\w([\w.-]*\w)?(/\w([\w.-]*\w)?)?"

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "tokenizer.model",
    "spiece.model",
    "vocab.json",
    "merges.txt",
)
# In order of preference: a repository often holds the same weights in several formats.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_ADAPTER_CONFIG, _ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_SLICES, _SLICE_BYTES = 256, 4096


def needed_files(model_id: str, present: Collection[str], get: Callable[[str], Path]) -> list[str]:
    """The files that Transformers reads, out of those `present`. `get` gives the local path of one."""
    weights = next((name for name in _WEIGHTS if name in present), None)
    if "config.json" not in present or weights is None:
        lacking = "config.json" if weights else "weights (model.safetensors or pytorch_model.bin)"
        raise StageError(f"{model_id} is not a Transformers model: it has no {lacking}. {ALTERNATIVES}")
    small = [name for name in _SMALL_FILES if name in present]
    if not any(name.startswith(("tokenizer", "vocab", "spiece")) for name in small):
        raise StageError(f"{model_id} has no tokenizer files. Save the tokenizer beside the weights.")
    shards: set[str] = set()
    if weights.endswith(".json"):
        shards = set(json.loads(get(weights).read_text(encoding="utf-8"))["weight_map"].values())
    if absent := sorted(shards.difference(present)):
        raise StageError(f"{model_id} is incomplete: it has no {absent[0]}. {ALTERNATIVES}")
    return [*small, weights, *sorted(shards)]


def files_in(folder: Path, model_id: str) -> list[str]:
    return needed_files(model_id, [path.name for path in folder.iterdir() if path.is_file()], folder.joinpath)


def parameter_count(folder: Path, names: Collection[str]) -> int | None:
    """From the headers of safetensors files. None for weights in another format."""
    from safetensors import SafetensorError, safe_open

    count = 0
    for name in (name for name in names if name.endswith(".safetensors")):
        try:
            with safe_open(folder / name, "numpy") as file:
                count += sum(math.prod(file.get_slice(key).get_shape()) for key in file.keys())  # noqa: SIM118
        except SafetensorError:  # The stage that loads it says what is wrong.
            return None
    return count or None


def fingerprint(folder: Path) -> str:
    """Tells a model's weights from another's, by slices of them: reading all would take minutes."""
    digest = hashlib.sha256()
    for name in (name for name in files_in(folder, str(folder)) if name.endswith((".safetensors", ".bin"))):
        with (folder / name).open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for number in range(_SLICES):
                file.seek(size * number // _SLICES)
                digest.update(file.read(_SLICE_BYTES))
    return digest.hexdigest()[:16]


def copy_model(folder: Path, target: Path) -> list[str]:
    """Pin a local model as it is now."""
    names = files_in(folder, str(folder))
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir(parents=True)
    for name in names:
        link_or_copy(folder / name, target / name)
    return names


def link_or_copy(source: str | Path, target: str | Path) -> None:
    """Weights are hard links where they can be, and so take no space."""
    if Path(source).suffix in (".safetensors", ".bin"):
        with suppress(OSError):  # Another filesystem, or one without links.
            os.link(Path(source).resolve(), target)
            return
    shutil.copyfile(source, target)


def fetch_from_hub(model_id: str, revision: str | None) -> tuple[str, list[str]]:
    """Download the commit that a revision stands for now. Returns it, and the files that were needed."""
    from huggingface_hub import HfApi, try_to_load_from_cache

    try:
        info = HfApi().model_info(model_id, revision=revision, timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:  # The client's transport errors share no base class across its releases.
        config = try_to_load_from_cache(model_id, "config.json", revision=revision)
        if not isinstance(config, str):
            raise _cannot_download(model_id, error) from None
        snapshot = Path(config).parent
        print(f"The Hub did not answer ({type(error).__name__}): using the cached commit {snapshot.name}", flush=True)
        return snapshot.name, files_in(snapshot, f"The cached copy of {model_id}")
    present = [file.rfilename for file in info.siblings or []]
    names = needed_files(model_id, present, lambda name: download(model_id, str(info.sha), [name]) / name)
    # By revision and not by commit, so that the cache learns what a branch stands for, as an offline run must know.
    return _snapshot(model_id, revision, names).name, names


def fetch_adapter(model_id: str) -> Path | None:
    """The folder in the Hub cache of an adapter's newest commit, named after it. None if it is no adapter."""
    from huggingface_hub import HfApi, try_to_load_from_cache

    try:
        info = HfApi().model_info(model_id, timeout=HUB_TIMEOUT_SECONDS)
    except Exception as error:
        if isinstance(try_to_load_from_cache(model_id, "config.json"), str):
            return None
        if not isinstance(config := try_to_load_from_cache(model_id, _ADAPTER_CONFIG), str):
            raise StageError(
                f"the init {model_id} is no folder, and cannot be downloaded from the Hub: {type(error).__name__}. "
                "Check the path or the id, the network and, for a private model, HF_TOKEN."
            ) from None
        return Path(config).parent
    present = [file.rfilename for file in info.siblings or []]
    found = [name for name in _ADAPTER_WEIGHTS if name in present]
    return _snapshot(model_id, None, [_ADAPTER_CONFIG, found[0]]) if found and _ADAPTER_CONFIG in present else None


def download(model_id: str, commit: str, names: list[str]) -> Path:
    """The folder of a commit in the Hub cache. If the files are there already, the Hub is not asked."""
    from huggingface_hub import try_to_load_from_cache

    cached = [try_to_load_from_cache(model_id, name, revision=commit) for name in names]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    return _snapshot(model_id, commit, names)


def download_small_files(model_id: str, revision: str | None) -> Path:
    """The folder in the Hub cache with the config and the tokenizer. It has the weights only if they were there."""
    return _snapshot(model_id, revision, ["config.json"], optional=_SMALL_FILES)


def _snapshot(model_id: str, revision: str | None, names: list[str], optional: Collection[str] = ()) -> Path:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(model_id, revision=revision, allow_patterns=[*names, *optional]))
        for name in names:
            (folder / name).stat()  # Where the Hub stops answering, the library may return part of a snapshot.
    except Exception as error:
        raise _cannot_download(model_id, error) from None
    return folder


def _cannot_download(model_id: str, error: Exception) -> StageError:
    cause = " ".join(str(error).split())
    return StageError(
        f"cannot download the model {model_id}: {type(error).__name__}: {cause}\n"
        f"Check the id, the network and, for a gated or private model, HF_TOKEN. {ALTERNATIVES}"
    )
