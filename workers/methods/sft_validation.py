"""Validation during SFT and DPO: the held-out loss, the best step by it, and stopping when it no longer falls."""

import math
import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from workers.models.artifact import kept_step_note
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.stage.errors import StageError
from workers.stage.files import JsonObject
from workers.training.best_step import BestStep
from workers.training.method import Metrics, State
from workers.training.plateau import Plateau
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.methods.epoch_settings import EpochSettings

_NOT_DUE: Metrics = {"val/loss": None, "time/eval": 0.0}


class Validator:
    def __init__(self, settings: "EpochSettings", policy: Policy, ranks: Ranks, samples: Sequence[Sample]) -> None:
        assert settings.validation.interval
        self._settings, self._policy, self._ranks, self._samples = settings, policy, ranks, samples
        self._interval = settings.validation.interval
        self._best, self._plateau = BestStep(policy, settings.keep), Plateau()
        self._done = self._total_steps = 0

    def go_on(self, done: int, total_steps: int) -> Metrics:
        self._done, self._total_steps = done, total_steps
        if self.is_due(done):
            return {}
        self._best.forget_closing()
        return _NOT_DUE

    def is_due(self, step: int) -> bool:
        return step % self._interval == 0 or step == self._total_steps

    def after_step(self, step: int) -> Metrics:
        self._done = step
        if not self.is_due(step):
            return _NOT_DUE
        started, loss = time.monotonic(), self._loss()
        if self._ranks.is_main:
            print(f"val at step {step}: loss {loss:.4f}", flush=True)
        scheduled = step % self._interval == 0
        self._best.observe(step, -loss, scheduled=scheduled)
        if scheduled:
            self._plateau = self._plateau.after(step, -loss, self._settings.plateau_min_delta)
        return {"val/loss": loss, "time/eval": time.monotonic() - started}

    def stop_reason(self) -> str | None:
        plateau = self._plateau
        if self._done == self._total_steps or not plateau.outlasts(self._settings.plateau_patience):
            return None
        return (
            f"LOSS PLATEAU: No improvement for {plateau.waited} validations. "
            f"Best validation loss {-(plateau.best or 0):.4f} at step {plateau.best_step}."
        )

    def state_dict(self) -> State:
        return self._best.state_dict() | {"plateau": asdict(self._plateau)}

    def load_state_dict(self, state: State) -> None:
        self._best.load_state_dict(state)
        self._plateau = Plateau(**state["plateau"])

    def finish(self) -> JsonObject:
        kept, score = self._best.keep_chosen_weights(self._done), self._best.score
        if reason := self.stop_reason():
            print(f"Stopped early. {reason}", flush=True)
        best = {"best_validation_loss": None if score is None else -score}
        note = kept_step_note(self._settings.stage, kept["kept_step"], self._done)
        said = {"highlights": [note]} if note else {}
        return {"stopped_early": reason is not None, "stop_reason": reason} | kept | best | said

    def _loss(self) -> float:
        """The mean over all tokens that carry loss."""
        own = logprobs_by_sample(self._policy, self._ranks.shard(self._samples))
        summed = sum(self._ranks.all_gather([-logprobs.sum().item() for logprobs in own]))
        if not math.isfinite(summed):
            raise StageError("non-finite loss on the validation rows. Lower the learning rate.")
        return summed / sum(len(sample.targets) for sample in self._samples)
