"""The model that one stage hands to the next: its base, the weights that training added, and its lineage."""

import functools
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypedDict

from workers.models.tuning import QUANTIZATION_FILE, Tuning
from workers.models.weights import download, fingerprint
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, result_if_any, write_json

METHODS = {"sft": "supervised fine-tuning", "dpo": "preference optimisation", "rl": "reinforcement learning"}
"""The training stages in the pipeline's order, each with the name that a model card gives it."""
UNKNOWN = "unknown"
"""In a lineage, whatever made weights that came from outside."""
RECORD, RECORD_VERSION = "artifact.json", 1

WeightsKind = Literal["adapter", "full"]
WEIGHTS_FOLDERS: dict[WeightsKind, str] = {"adapter": "adapter", "full": "model"}
"""Where in its folder a stage saves them."""


@dataclass(frozen=True)
class Base:
    """The pretrained model. Its id is only a name, which may be that of a folder that is gone."""

    id: str
    revision: str | None = None
    miniature: bool = False
    fingerprint: str | None = field(default=None, compare=False)
    """Of its weights, where no commit on the Hub stands for them."""

    def fields(self) -> dict[str, str | bool | None]:
        """How a result or a record names it."""
        return {"model": self.id, "revision": self.revision, "miniature": self.miniature}


@dataclass(frozen=True, kw_only=True)
class LocalBase(Base):
    folder: Path
    """Where Transformers loads it from on this machine."""


@dataclass(frozen=True)
class SavedWeights:
    kind: WeightsKind
    folder: Path


class Origin(TypedDict):
    """An init: a model that a training stage was told to start from."""

    name: str
    kind: WeightsKind
    methods: list[str]
    """Its own lineage."""
    optimizer: bool
    """Whether its optimizer state was taken too."""


@dataclass(frozen=True)
class Artifact:
    base: Base
    weights: SavedWeights | None = None
    """None for the base itself."""
    lineage: tuple[str, ...] = ()
    """The methods that led from the base to these weights, in order."""
    parent: str | None = None
    """The digest of the trained weights that the last method started from."""
    origins: tuple[Origin, ...] = ()
    """The inits on the way to these weights, oldest first."""

    @property
    def own_lineage(self) -> tuple[str, ...]:
        """The methods since the last init."""
        inherited = self.origins[-1]["methods"] if self.origins and self.origins[-1]["kind"] == "adapter" else ()
        return self.lineage[len(inherited) :]

    @property
    def folder(self) -> Path:
        """Of its own weights."""
        if self.weights is None:
            raise StageError(f"a trained model was expected, not the base model {self.base.id}.")
        return self.weights.folder

    @property
    def tuning(self) -> Tuning:
        """How its own weights were trained."""
        if self.weights and self.weights.kind == "full":
            return "full"
        return "qlora" if (self.folder / QUANTIZATION_FILE).is_file() else "lora"

    @functools.cached_property
    def digest(self) -> str | None:
        """Identifies its own weights by their content."""
        if self.weights is None:
            return None
        if self.weights.kind == "full":
            return fingerprint(self.folder)
        with max(self.folder.glob("adapter_model.*")).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]

    @property
    def adapter_config(self) -> JsonObject:
        path = self.folder / "adapter_config.json"
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise StageError(f"{path} is not a JSON object: {error}") from None

    def child(self, method: str, kind: WeightsKind, stage: Path) -> "Artifact":
        """What `method` makes of this model, with its weights in the folder `stage`."""
        weights = SavedWeights(kind, stage / WEIGHTS_FOLDERS[kind])
        return Artifact(self.base, weights, (*self.lineage, method), self.digest, self.origins)

    def write(self, stage: Path) -> None:
        """Call it after saving the weights and before writing the result, so that a finished stage has all three."""
        weights = self.weights and {"kind": self.weights.kind, "path": str(self.folder.relative_to(stage))}
        record = {"base": self.base.fields(), "weights": weights, "lineage": self.lineage, "parent": self.parent}
        added = {"base_fingerprint": self.base.fingerprint, "origins": self.origins}
        write_json(stage / RECORD, {"schema_version": RECORD_VERSION, **record} | {k: v for k, v in added.items() if v})


def read_artifact(folder: Path) -> Artifact:
    """The model in a stage's folder, or in that of a PEFT adapter."""
    path = folder / RECORD
    if not path.is_file():
        return _unrecorded(folder)
    try:
        record = json.loads(path.read_bytes())
        if record["schema_version"] > RECORD_VERSION:
            raise StageError(f"{path} was written by a newer release. Upgrade this one, or run that stage again.")
        base, saved = record["base"], record["weights"]
        weights = saved and SavedWeights(saved["kind"], folder / saved["path"])
        base = Base(base["model"], base["revision"], base["miniature"], record.get("base_fingerprint"))
        return Artifact(base, weights, (*record["lineage"],), record["parent"], (*record.get("origins", ()),))
    except (ValueError, KeyError, TypeError):
        raise StageError(f"{path} is damaged. Delete it: the weights beside it load without it.") from None


def _unrecorded(folder: Path) -> Artifact:
    """A folder of the first release, whose result tells which stage wrote it, or one of the user's own."""
    result = result_if_any(folder)
    miniature = result.get("miniature", result.get("source") == "miniature")
    base = Base(result.get("model", UNKNOWN), result.get("revision"), miniature)
    if adapter := next(filter(is_adapter, (folder / "adapter", folder)), None):
        if not isinstance(recipe := result.get("recipe"), dict):
            return Artifact(base, SavedWeights("adapter", adapter), (UNKNOWN,))
        parent = recipe.get("adapter")
        return Artifact(base, SavedWeights("adapter", adapter), ("sft", "rl") if parent else ("sft",), parent)
    if "source" in result or not (folder / "model").is_dir():
        return Artifact(base)
    full = SavedWeights("full", folder / "model")
    if "rl_relative_gap" not in result:
        return Artifact(base, full, (UNKNOWN,))
    # Such a merge names no parent, and shows RL only if RL changed the weights.
    return Artifact(base, full, ("sft", "merge") if result["rl_relative_gap"] is None else ("sft", "rl", "merge"))


def is_adapter(folder: Path) -> bool:
    return (folder / "adapter_config.json").is_file() and any(folder.glob("adapter_model.*"))


def find_base(folder: Path) -> LocalBase:
    """What `--model` names: the folder of `fetch`, or of a Transformers model."""
    if (folder / "config.json").is_file():
        return LocalBase(str(folder), fingerprint=_fingerprint_if_whole(folder), folder=folder)
    fetched = result_if_any(folder)
    if "source" not in fetched:
        raise StageError(
            f"{folder} holds no model. Get one with: python -m workers.fetch --id ID --output-dir {folder}"
        )
    base = read_artifact(folder).base
    # A node whose cache lacks the commit downloads it.
    files = download(base.id, str(base.revision), fetched["files"]) if fetched["source"] == "hub" else folder / "model"
    mark = None if base.revision else _fingerprint_if_whole(files)
    return LocalBase(base.id, base.revision, base.miniature, mark, folder=files)


def _fingerprint_if_whole(folder: Path) -> str | None:
    """Some commands need only the tokenizer, and the others say what is missing."""
    try:
        return fingerprint(folder)
    except (StageError, OSError, ValueError, KeyError):
        return None


def find_trained(folder: Path) -> Artifact:
    """What `--adapter` names: the folder of a training stage, or of a PEFT adapter."""
    if (folder / RECORD).is_file() and (model := read_artifact(folder)).weights:
        is_merge = model.lineage[-1:] == ("merge",)
        if model.weights.kind == "full" and not is_merge and (model.folder / "config.json").is_file():
            return model
    # By hand, a merge may have left its own record in the adapter's folder.
    for read in (read_artifact, _unrecorded):
        if (model := read(folder)).weights and is_adapter(model.folder):
            return model
    raise StageError(f"{folder} holds no adapter. Name the folder of a finished training stage, or of a PEFT adapter.")


def methods_behind(folder: Path | None, stage: str | None = None) -> list[str]:
    """The training methods that made a stage's model, each once. Where no record names them all, SFT came first.

    With no name given, the stage is the last method in its record, or else the pipeline's last.
    What made an init is left out.
    """
    model = read_artifact(folder) if folder else None
    if model and model.origins:
        return list(dict.fromkeys(model.own_lineage))
    lineage = model.lineage if model else ()
    stage = stage or [method for method in (*METHODS, *lineage) if method in METHODS][-1]
    recorded = lineage[-1:] == (stage,) and METHODS.keys() >= set(lineage)
    return list(dict.fromkeys(lineage if recorded else ("sft", stage)))


def method_label(method: str, result: JsonObject) -> str:
    """Its short name, given its stage's result. The stage dpo also trains by KTO."""
    return "KTO" if method == "dpo" and result.get("recipe", {}).get("loss") == "kto" else method.upper()


def kept_step_note(method: str, kept: int | None, steps: int | None) -> str | None:
    """None if the weights are those of the last step."""
    if kept is None or kept == steps:
        return None
    if kept == 0:
        return f"No validation in {method.upper()}'s {steps} steps beat its start, so it changed nothing"
    return f"{method.upper()} kept the weights of step {kept} of {steps}, the best by validation"
