"""The groups of settings within `rl`: its environments, evaluations, buffer and filters."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_serializer,
    model_validator,
)

from workers.envs.episode_settings import ENVIRONMENT
from workers.envs.registry import PLUGINS, without_addresses
from workers.envs.settings import EnvSettings
from workers.envs.verifiers.settings import VerifiersOptions, hide_services
from workers.stage.settings import InConfig, Options


def _fits_in_a_key(name: str) -> str:
    if name == "all" or not re.fullmatch(r"\w[\w.-]*", name):
        raise ValueError(f"{name!r} cannot name an environment. Use letters, digits, _ . and -, and not 'all'")
    return name


Name = Annotated[str, AfterValidator(_fits_in_a_key)]


class EnvironmentOptions(Options):
    split: str
    """Where its problems come from: a split of the corpus."""
    where: dict[str, Any] = Field(default_factory=dict)
    """Keep only the problems whose columns have these values."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The task's reward settings that it changes, such as reward_mode, or its tools or environment."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.has_own_problems and self.split != type(self).model_fields["split"].default:
            raise ValueError("a verifiers environment brings its own problems. Choose them in its args, not by split")
        return self

    @field_serializer("args", when_used="json")
    def _hide_addresses(self, args: dict[str, Any]) -> dict[str, Any]:
        outside = {"environment": hide_services(args["environment"])} if "environment" in args else {}
        return dict(without_addresses(args)) | outside

    @property
    def has_own_problems(self) -> bool:
        return isinstance(named := self.args.get("environment"), dict) and "verifiers" in named

    def scoring(self, task: EnvSettings) -> EnvSettings:
        changes, plugins = dict(self.args), {plugin.name for plugin in PLUGINS}
        if changes.get("environment"):
            kept = task.model_dump(include={"episodes"})
            changes.setdefault("reward", ENVIRONMENT)
        elif "reward" in changes:
            # The task's modes and check belong to the task's reward. What answers the policy goes with any reward.
            kept = task.model_dump(include={*plugins, "tools", "environment", "episodes"})
        else:
            kept = task.model_dump()
        if changes.get("tools"):
            kept = {name: value for name, value in kept.items() if name not in {*plugins, "environment"}}
        if task.has_sessions and not any((kept | changes).get(name) for name in ("tools", "environment")):
            kept.pop("episodes", None)
        if self.has_own_problems and isinstance(task.environment, VerifiersOptions):
            changes["environment"] = {"python": task.environment.python} | changes["environment"]
        for setting, field in (("reward_args", "args"), ("reward_concurrency", "concurrency")):
            if changes.get(setting) and isinstance(rubric := kept.get("reward"), dict) and len(rubric) == 1:
                [part] = rubric.values()  # By now the task's setting has moved into it.
                part[field] = changes.pop(setting)
        return EnvSettings.model_validate(kept | changes)


class TrainingEnvironment(EnvironmentOptions):
    split: str = "rl"
    weight: PositiveFloat = 1.0


class Sampling(Options):
    """What is unset is taken from the level above."""

    temperature: NonNegativeFloat | None = None
    """0 is greedy."""
    max_tokens: PositiveInt | None = None
    """The most tokens in one reply. Unset, rl.max_tokens."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Added to the model's."""

    def over(self, above: "Sampling") -> "Sampling":
        template = (above.chat_template_kwargs or {}) | (self.chat_template_kwargs or {})
        merged = above.model_dump() | self.model_dump(exclude_none=True)
        return Sampling.model_validate(merged | {"chat_template_kwargs": template or None})


class EvalEnvironment(EnvironmentOptions):
    """What is unset is taken from `rl.eval`."""

    split: str = "validation"
    interval: PositiveInt | None = None
    num_examples: PositiveInt | None = None
    rollouts_per_example: PositiveInt | None = None
    sampling: Sampling = Sampling()


_GREEDY = InConfig(Sampling(temperature=0.0))


class Evaluation(Options):
    environments: Annotated[dict[Name, EvalEnvironment], InConfig(None)] = Field(default_factory=dict)
    """For each name its split, where and args, and any setting of rl.eval but eval_base_model. Unset, none."""
    interval: PositiveInt = 50
    """Steps between evaluations. There is always one after the last step."""
    num_examples: PositiveInt = 64
    """The first so many problems are used, with the same draws each time."""
    rollouts_per_example: PositiveInt = 1
    """Episodes of each problem."""
    eval_base_model: bool = True
    """Also evaluate before the first update."""
    sampling: Annotated[Sampling, _GREEDY] = Sampling()


class Validation(Options):
    interval: PositiveInt | None = None
    """Steps between validations. Unset, there is no validation."""
    num_examples: PositiveInt = 64
    """The first so many problems are used, with the same draws each time."""
    rollouts_per_example: PositiveInt = 1
    """Episodes of each problem."""
    sampling: Annotated[Sampling, _GREEDY] = Sampling()


class Buffer(Options):
    easy_threshold: float | None = None
    """A problem whose every episode earns at least this is skipped for a while."""
    hard_threshold: float | None = None
    """A problem whose every episode earns at most this is skipped for a while."""
    skip_epochs: PositiveInt = 3
    """For how many passes over the problems such a problem is skipped."""

    @model_validator(mode="after")
    def _leaves_a_middle(self) -> Self:
        easy, hard = self.easy_threshold, self.hard_threshold
        if easy is not None and hard is not None and hard >= easy:
            raise ValueError(f"hard_threshold ({hard}) must be below easy_threshold ({easy})")
        return self


class Filters(Options):
    gibberish: Literal["watch", "drop"] = "watch"
    """Whether episodes with a rare, very unlikely token are only counted, or also left out of the loss."""
    repetition: Literal["watch", "drop"] = "watch"
    """Whether episodes that repeat themselves are only counted, or also left out of the loss."""
    repetition_tokens: PositiveInt | None = None
    """How long a run of near-certain tokens is repetition. Unset, 3/4 of max_tokens, and 128 at most."""
