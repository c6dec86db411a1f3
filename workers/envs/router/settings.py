"""The router's settings: its workers, how they are called, its limits and the weights of its reward."""

import re
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from workers.stage.settings import Options

TAG = r"[a-z0-9][a-z0-9_-]*"
STAND_IN = "stand-in"
"""The provider of every stand-in."""
_NO_URL = "is not a URL. Write it as https://HOST/v1"


# Neither message repeats the value, which may be a key that was put in the wrong place.
def plain_url(url: str) -> str:
    """It may have port 0, as a service's has while a sweep is planned."""
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise ValueError(_NO_URL)
    _ = parts.port  # It raises for one that is no number.
    if "@" in parts.netloc or parts.query:
        raise ValueError("is stored, so it may hold no password or query. Name a key's variable in api_key_env")
    return url


def _names_a_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", name):
        raise ValueError("must be the name of an environment variable, such as MY_API_KEY, and never the key")
    return name


def _leaves_ours_alone(request: dict[str, Any]) -> dict[str, Any]:
    if taken := sorted({"model", "messages", "stream", "max_tokens"}.intersection(request)):
        raise ValueError(f"the stage sets {taken[0]} itself. Leave it out")
    return request


KeyVariable = Annotated[str, AfterValidator(_names_a_variable)]
RequestFields = Annotated[dict[str, Any], AfterValidator(_leaves_ours_alone)]


class Worker(Options):
    model: str
    provider: str
    """A name, for reports."""
    base_url: Annotated[str, AfterValidator(plain_url)]
    api_key_env: KeyVariable | None = None
    """The name of the variable that holds its key. None for a server that wants no key."""
    price_in: NonNegativeFloat
    """Dollars for a million tokens."""
    price_out: NonNegativeFloat
    about: str | None = None
    """What the policy is told of it."""
    max_tokens: PositiveInt = 512
    request: RequestFields = Field(default_factory=dict)
    """Further fields of each request, such as temperature."""

    @field_validator("base_url")
    @classmethod
    def _has_a_port(cls, url: str) -> str:
        if urlsplit(url).port == 0:
            raise ValueError(_NO_URL)
        return url

    def cost_usd(self, in_tok: int, out_tok: int) -> float:
        return (in_tok * self.price_in + out_tok * self.price_out) / 1e6


class ApiOptions(Options):
    concurrency: PositiveInt = 8
    """The most calls to one worker or judge at once, in one process."""
    timeout: PositiveFloat = 60
    """Seconds that one try may take."""
    retries: NonNegativeInt = 3
    """Further tries after a 429, a 5xx, a timeout or a lost connection."""


def _can_be_a_tag(name: str) -> str:
    if not re.fullmatch(TAG, name):
        raise ValueError(f"{name!r} cannot be a tag. Use lower-case letters, digits, _ and -, and leave out the @")
    return name


class WorkerPool(Options):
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


class ProtocolSettings(WorkerPool):
    """All that decides what the policy sees."""

    max_steps_per_traj: Annotated[int, Field(ge=2)] = 8
    """The most actions in an episode, its `finish` among them."""
    reply_characters: NonNegativeInt = 300
    """How much of the end of a worker's reasoning the policy sees, beside its answer."""


class RewardWeights(Options):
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


class RouterSettings(ProtocolSettings):
    rewards: RewardWeights = RewardWeights()
