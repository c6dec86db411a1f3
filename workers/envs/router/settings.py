"""The router's workers, its limits and the weights of its reward."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, NonNegativeInt, model_validator

from workers.envs.router.endpoints import Worker
from workers.stage.settings import Options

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
    """For each tag, without its @: model, provider, base_url, api_key_env, price_in and price_out."""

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
    """What each term of the shaped reward pays, and when."""

    correct: float = 7.0
    """If the final answer is right."""
    partial: float = 1.5
    """If the final answer is not right, but the task's reward for it is above 0."""
    wrong: float = -1.5
    """If the final answer is neither right nor partly right, or there is none."""
    plan_first: float = 0.5
    """If the first step is a plan."""
    verify_finish: float = 1.0
    """If the episode finishes with an answer that got a verdict."""
    no_verify: float = -0.5
    """If the episode finishes with an answer that got no verdict."""
    sig_correct: float = 0.5
    """If the final answer's last verdict was `correct`, or it has none and replaces a rejected answer."""
    sig_ignored: float = -1.0
    """If the final answer's last verdict was `incorrect`."""
    step_cost: float = -0.05
    """For each step."""
    max_step: float = -2.0
    """If a limit ended the episode."""
    repeat3: float = -0.3
    """For each step with the same action and worker as the two before it."""
    plan_late: float = -0.5
    """For each plan that is not the first step."""
    diversity: float = 1.5
    """If two or more workers replied."""
    cross_verify: float = 1.0
    """If a verdict came from another worker than the one that first gave the answer."""
    early_exit: float = 1.0
    """If the answer is right, in at most half of the steps allowed."""
    single_model: float = -1.5
    """If only one of several workers replied."""
    long_wrong: float = -1.0
    """If the answer is not right, after more than half of the steps allowed."""
    error_recover: float = 1.0
    """If the answer is right, after a failed call or after another answer was rejected."""
    intermediate_answer: float = 0.3
    """If some worker gave a right answer, used or not."""
    clear_verification: float = 0.2
    """If a verification gave a verdict."""
    stuck_same_worker: float = -0.3
    """For each call to the worker of the call before, if that one failed, had low confidence or was rejected."""
    low_confidence_switch: float = 0.4
    """If the call after an answer of low confidence went to another worker."""


class RouterSettings(Rules):
    rewards: Weights = Weights()
