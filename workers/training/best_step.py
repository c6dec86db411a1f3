"""The step that validation has scored highest, and its weights if they are to be kept."""

from typing import Literal, TypedDict

from workers.models.policy import Policy
from workers.models.snapshots import TrainedWeights, set_weights, snapshot
from workers.stage.files import JsonObject
from workers.training.launch import is_main_process
from workers.training.method import State


class _Scored(TypedDict):
    step: int
    score: float
    weights: TrainedWeights
    """Empty but on the main rank of a run with keep=best."""


class BestStep:
    def __init__(self, policy: Policy, keep: Literal["last", "best"]) -> None:
        self._policy, self._keeps_best = policy, keep == "best"
        self._scheduled: _Scored | None = None
        self._closing: _Scored | None = None
        """A last step that is better still, and was validated only for being last. A longer run never sees it."""

    @property
    def score(self) -> float | None:
        best = self._closing or self._scheduled
        return best["score"] if best else None

    def observe(self, step: int, score: float, *, scheduled: bool) -> None:
        """Note the score of the policy's present weights. Higher is better, and of equals the earliest stays."""
        if self._scheduled and score <= self._scheduled["score"]:
            return
        weights = snapshot(self._policy, keep=is_main_process()) if self._keeps_best else {}
        scored: _Scored = {"step": step, "score": score, "weights": {name: w.cpu() for name, w in weights.items()}}
        self._scheduled, self._closing = (scored, None) if scheduled else (self._scheduled, scored)

    def forget_closing(self) -> None:
        self._closing = None

    def keep_chosen_weights(self, last_step: int) -> JsonObject:
        """Give the policy the weights that `keep` asks for. Returns what the result says of the choice."""
        best, kept = self._closing or self._scheduled, last_step
        if best and self._keeps_best:
            set_weights(self._policy, best["weights"])
            print(f"Keeping the weights of step {(kept := best['step'])}, the best by validation", flush=True)
        elif self._keeps_best:
            print("No validation could be scored: keeping the weights of the last step", flush=True)
        return {"kept_step": kept, "best_step": best["step"] if best else None}

    def state_dict(self) -> State:
        return {"best": self._scheduled, "closing_best": self._closing}

    def load_state_dict(self, state: State) -> None:
        best = state["best"]
        if best and "reward" in best:  # As older checkpoints name it.
            best = {"step": best["step"], "score": best["reward"], "weights": best["weights"]}
        self._scheduled, self._closing = best, state.get("closing_best")
