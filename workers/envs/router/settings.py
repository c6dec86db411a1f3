"""The router's workers, its limits and the weights of its reward."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from workers.envs.router.endpoints import Worker
from workers.stage.command import Options

TAG = r"[a-z0-9][a-z0-9_-]*"


def _can_be_a_tag(name: str) -> str:
    if not re.fullmatch(TAG, name):
        raise ValueError(f"{name!r} cannot be a tag. Use lower-case letters, digits, _ and -, and leave out the @")
    return name


class Team(Options):
    """Who can be called."""

    stand_ins: bool = False
    """Each stage serves three stand-ins, and calls them in place of the workers."""
    workers: dict[Annotated[str, AfterValidator(_can_be_a_tag)], Worker] | None = None
    """By tag, without its @."""

    @model_validator(mode="after")
    def _has_workers(self) -> Self:
        if not self.stand_ins and not self.workers:
            raise ValueError("the router has no workers. Set router.workers, or router.stand_ins=true")
        return self

    @property
    def endpoints(self) -> dict[str, Worker] | None:
        """None for the stand-ins, which have no address until a stage serves them."""
        return None if self.stand_ins else self.workers


class Rules(Team):
    """All that decides what the policy sees."""

    max_steps_per_traj: Annotated[int, Field(ge=2)] = 8
    """The most actions in an episode, its `finish` among them."""
    reply_characters: NonNegativeInt = 300
    """How much of the end of a worker's reasoning the policy sees, beside its answer."""


class Weights(Options):
    """workers/envs/router/terms.py says when each is earned."""

    correct: float = 7.0
    partial: float = 1.5
    wrong: float = -1.5
    plan_first: float = 0.5
    verify_finish: float = 1.0
    no_verify: float = -0.5
    sig_correct: float = 0.5
    sig_ignored: float = -1.0
    step_cost: float = -0.05
    max_step: float = -2.0
    repeat3: float = -0.3
    plan_late: float = -0.5
    diversity: float = 1.5
    cross_verify: float = 1.0
    early_exit: float = 1.0
    single_model: float = -1.5
    long_wrong: float = -1.0
    error_recover: float = 1.0
    intermediate_answer: float = 0.3
    clear_verification: float = 0.2
    stuck_same_worker: float = -0.3
    low_confidence_switch: float = 0.4


class RouterSettings(Rules):
    rewards: Weights = Weights()
