"""Starts a training stage from an earlier result or an outside model, in place of a new adapter on the base."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import model_validator

from workers.models.artifact import UNKNOWN, Artifact, Base, Origin, find_trained
from workers.models.curves import curves_behind, keep_curves
from workers.models.init import Init, find_init, how_to_fetch, is_hub_id, local_init
from workers.stage.errors import StageError
from workers.stage.files import result_if_any
from workers.stage.settings import ADDED, Options

if TYPE_CHECKING:
    from workers.models.policy import Policy
    from workers.training.learner import Learner


class BranchSettings(Options):
    init: Annotated[str | None, ADDED] = None
    """The model to start from: a Hub id, a model's or an adapter's folder, a stage's folder or a sweep's best/."""
    init_optimizer: Annotated[bool, ADDED] = False
    """Also start from the optimizer state in the last checkpoint of init, a training stage's folder."""

    @model_validator(mode="before")
    @classmethod
    def _model_follows_from_init(cls, given: Any) -> Any:
        """By hand, a model or a base that is on this machine need not be named again."""
        if not isinstance(given, dict) or not isinstance(init := given.get("init"), str) or "model" in given:
            return given
        with as_complaint("init"):
            if is_hub_id(init):
                raise StageError(how_to_fetch(init))
            found = local_init(init)
            base = found.model.base
            if found.adapter and (base.miniature or not Path(base.id).is_dir()):
                raise StageError(
                    f"it is an adapter for {base.id}. Add --model, with that model's or its fetch's folder."
                )
        return given | {"model": base.id if found.adapter else found.full or init}

    @model_validator(mode="after")
    def _init_can_be_used(self) -> Self:
        if self.init is None:
            if self.init_optimizer:
                raise ValueError("init_optimizer needs an init, whose optimizer state it is. Set one")
            return self
        with as_complaint("init"):
            found = None if is_hub_id(self.init) else local_init(self.init)
            if found and found.stage and found.stage.resolve() == Path(vars(self)["output_dir"]).resolve():
                raise StageError("it is the output folder too, so training would overwrite it. Give another.")
        if self.init_optimizer:
            with as_complaint("init_optimizer"):
                last_checkpoint(self.init)
        return self


@contextmanager
def as_complaint(setting: str) -> Iterator[None]:
    try:
        yield
    except (StageError, OSError, ValueError) as error:
        raise ValueError(f"{setting}: {error}") from None


def last_checkpoint(init: str) -> Path:
    """The checkpoint with the optimizer state that belongs to the init's saved weights."""
    result = {} if is_hub_id(init) else result_if_any(Path(init).expanduser())
    steps, remedy = result.get("steps"), "or start a new optimizer with init_optimizer=false."
    if not isinstance(steps, int) or not steps:
        raise StageError(
            f"{init} has no optimizer state. Name the folder of the built-in stage that trained it, "
            f"such as trials/ID/rl, {remedy}"
        )
    if (kept := result.get("kept_step", steps)) != steps:
        raise StageError(
            f"{init} kept the weights of step {kept}, but its optimizer state is of step {steps}. "
            f"Train it with keep=last, {remedy}"
        )
    if not (path := Path(init).expanduser() / f"checkpoints/step-{steps:08d}.pt").is_file():
        raise StageError(
            f"{init} has no optimizer state: the checkpoint of its last step was freed, or never kept. "
            f"Train it again, {remedy}"
        )
    return path


@dataclass(frozen=True)
class Branch:
    init: Init
    checkpoint: Path | None

    @classmethod
    def of(cls, init: str, model: Path, *, optimizer: bool = False) -> Self:
        return cls(find_init(init, model), last_checkpoint(init) if optimizer else None)

    @property
    def origin(self) -> Origin:
        return {
            "name": self.init.name,
            "kind": "adapter" if self.init.adapter else "full",
            "methods": list(self.init.model.lineage),
            "optimizer": self.checkpoint is not None,
        }

    def start(self, loaded: Artifact) -> Artifact:
        """`loaded`, with the init's past. A full model is a base, from which no method has led yet."""
        past = self.init.model
        return replace(loaded, lineage=past.lineage if self.init.adapter else (), origins=(*past.origins, self.origin))

    def first_weights(self, handed_on: Path | None) -> Path | None:
        """The folder of the weights to train on, or None for a new adapter. `handed_on` must hold the init itself."""
        init = self.init
        if handed_on is None:
            return init.adapter
        given = find_trained(handed_on)
        if given.digest == init.model.digest or (not init.adapter and given.origins and not given.own_lineage):
            return handed_on
        raise StageError(f"training cannot start from both the init {init.name} and {handed_on}. Leave one out.")

    def adopt(self, policy: "Policy") -> None:
        policy.artifact = self.start(policy.artifact)

    def keep_curves(self, stage: Path) -> None:
        keep_curves(curves_behind(self.init.stage, self.init.name) if self.init.stage else [], stage)

    def prepare(self, learner: "Learner") -> None:
        if self.checkpoint is None:
            return
        import torch

        from workers.training.checkpoints import read_checkpoint

        try:
            learner.load_optimizer(read_checkpoint(self.checkpoint)["learner"])
        except (RuntimeError, EOFError, OSError, KeyError, ValueError, pickle.UnpicklingError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise StageError(
                f"the optimizer state in {self.checkpoint} cannot be used: {' '.join(str(error).split())[:200]}. "
                "Start a new optimizer with init_optimizer=false."
            ) from None

    def notes(self, base: Base) -> Iterator[str]:
        if self.init.adapter and self.init.model.base.id == UNKNOWN:
            yield f"The adapter {self.init.name} names no base model, so it is taken to be for {base.id}"
        if not self.init.adapter and base.miniature and not self.init.model.base.miniature:
            yield f"A miniature stood in for the init {self.init.name}"
