"""How a task's replies are scored."""

import glob
from collections.abc import Collection
from typing import Any, Self

from pydantic import (
    Field,
    PositiveInt,
    SerializationInfo,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from workers.envs import rewriting
from workers.envs.answers import Exact, JsonFields, Math, Numeric, ReasoningGym, Regex, Rule
from workers.envs.episode_settings import ENVIRONMENT, EnvironmentReward, EpisodeOptions
from workers.envs.judge.settings import JUDGE, JudgeSettings, without_addresses
from workers.envs.outside import OutsideEnvironment
from workers.envs.overlapping import check_can_overlap
from workers.envs.registry import PLUGINS, Plugin, PluginSettings
from workers.envs.tools.references import ToolReferences
from workers.envs.user_code import check_reference
from workers.stage.errors import near_match
from workers.stage.settings import Options

RULES: dict[str, type[Rule]] = {
    "exact": Exact,
    "numeric": Numeric,
    "math": Math,
    "regex": Regex,
    "json": JsonFields,
    "reasoning_gym": ReasoningGym,
    ENVIRONMENT: EnvironmentReward,
    "faithfulness": rewriting.as_rule(rewriting.faithfulness),
    "clarity": rewriting.as_rule(rewriting.clarity),
    "format": rewriting.as_rule(rewriting.form),
    "length": rewriting.as_rule(rewriting.length),
    "invented_detail": rewriting.as_rule(rewriting.invented_detail),
    "repetition": rewriting.as_rule(rewriting.repetition),
    "wrapper_phrase": rewriting.as_rule(rewriting.wrapper_phrase),
    "option_menu": rewriting.as_rule(rewriting.option_menu),
    "placeholder": rewriting.as_rule(rewriting.placeholder),
    "rewrite_check": rewriting.RewriteCheck,
}
"""The built-in parts of a reward, by name."""


class Part(Options):
    use: str
    """A built-in rule, `judge`, `file.py:name` or `package.module:name`."""
    weight: float = 1.0
    args: dict[str, Any] = Field(default_factory=dict)
    optional: bool = False
    """None from this part means that it does not apply, and the other parts score the episode."""
    conversational: bool = False
    """Give a TRL-style function plain lists of messages."""
    concurrency: PositiveInt | None = None
    """How many calls of an `async` function, or of a judge, may be under way at once."""

    @model_validator(mode="before")
    @classmethod
    def _text_names_the_rule(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _exists(self) -> Self:
        _check_scorer(self.use, self.args)
        return self

    @model_validator(mode="after")
    def _can_overlap(self) -> Self:
        _check_concurrency(self.use, self.concurrency)
        return self

    @model_serializer(mode="wrap")
    def _as_recorded(self, plain: Any, info: SerializationInfo) -> Any:
        """Settings are compared with those of stored results, which may be older than `concurrency`."""
        dumped = {name: value for name, value in plain(self).items() if value or name != "concurrency"}
        return without_addresses(dumped) if self.use == JUDGE and info.mode_is_json() else dumped


class CheckPart(Part):
    """May also be `reward`, which trusts the reward's own verdict."""

    @model_validator(mode="after")
    def _exists(self) -> Self:
        if self.use != "reward":
            _check_scorer(self.use, self.args)
        return self


class RewardSettings(Options):
    # Faults are found field by field, so that a message names the `task.` setting to change.
    reward_args: dict[str, Any] = Field(default_factory=dict, exclude=True)
    """The args of a reward that is one name. They move into its part."""
    reward_concurrency: PositiveInt | None = Field(default=None, exclude=True)
    """The concurrency of a reward that is one name. It moves into its part too."""
    reward: dict[str, Part] | None = None
    """A rubric of named parts, also written as one name or a list of names. None for data with no answers."""
    reward_modes: dict[str, dict[str, float]] = Field(default_factory=dict)
    """For each mode, the weights that it changes."""
    reward_mode: str | None = None
    reward_files: list[str] = Field(default_factory=list)
    """What the user's code imports or reads. Naming them here puts their content in the key."""
    check: CheckPart | None = None
    """What decides `Reward.correct`. By default the answers do, never a function of the user's."""

    @field_validator("reward", mode="before")
    @classmethod
    def _as_rubric(cls, reward: Any, info: ValidationInfo) -> Any:
        args, concurrency = info.data.get("reward_args", {}), info.data.get("reward_concurrency")
        if isinstance(reward, str):
            _check_scorer(reward, args)
            _check_concurrency(reward, concurrency)
            return {reward.rpartition(":")[2]: {"use": reward, "args": args, "concurrency": concurrency}}
        if args:
            raise ValueError("task.reward_args goes with a reward of one name. In a rubric, give each part its args")
        if reward in ([], {}):
            raise ValueError("a rubric needs at least one part")
        if isinstance(reward, list) and all(isinstance(use, str) for use in reward):
            rubric = {use.rpartition(":")[2]: use for use in reward}
            if len(rubric) < len(reward):
                raise ValueError("two parts have the same name. Name them: {one: a.py:f, two: b.py:f}")
            return rubric
        return reward

    @field_validator("reward_mode")
    @classmethod
    def _fits_the_rubric(cls, mode: str | None, info: ValidationInfo) -> str | None:
        if mode is None or not {"reward", "reward_modes"} <= info.data.keys():
            return mode
        modes, parts = info.data["reward_modes"], info.data["reward"] or {}
        if mode not in modes:
            raise ValueError(_not_among("reward mode", mode, modes))
        for name in modes[mode]:
            if name not in parts:
                raise ValueError(f"in {mode}, {_not_among('part', name, parts)} For no mode: task.reward_mode=null")
        return mode

    @field_validator("reward_files", mode="before")
    @classmethod
    def _exist(cls, given: Any) -> Any:
        patterns = given if isinstance(given, list) else [given]
        for pattern in patterns:
            if not glob.glob(str(pattern), recursive=True):  # noqa: PTH207
                raise ValueError(f"there is no file {pattern}")
        return patterns

    @model_validator(mode="after")
    def _concurrency_has_a_part(self) -> Self:
        if self.reward_concurrency and [p.concurrency for p in (self.reward or {}).values()] != [
            self.reward_concurrency
        ]:
            raise ValueError(
                "task.reward_concurrency goes with a reward of one name. In a rubric, give a part its concurrency"
            )
        return self

    @property
    def judges(self) -> list[tuple[str, JudgeSettings]]:
        """The judges in the reward and the check, each with the name of its part."""
        parts = [*(self.reward or {}).items(), *([("check", self.check)] if self.check else [])]
        return [(name, JudgeSettings(**part.args)) for name, part in parts if part.use == JUDGE]

    @property
    def unpriced_judges(self) -> list[str]:
        return [name for name, judge in self.judges if judge.price_in is None]

    def weights(self) -> dict[str, float]:
        changed = self.reward_modes[self.reward_mode] if self.reward_mode else {}
        return {name: changed.get(name, part.weight) for name, part in (self.reward or {}).items()}


class EnvSettings(PluginSettings, RewardSettings):
    tools: ToolReferences = None
    """The user's functions, or a class with an instance for each episode, each as `file.py:name`."""
    environment: OutsideEnvironment | None = None
    episodes: EpisodeOptions | None = None

    @model_validator(mode="after")
    def _is_played_one_way(self) -> Self:
        ways = [name for name in ("tools", "environment", *(kind.name for kind in PLUGINS)) if getattr(self, name)]
        if len(ways) > 1:
            raise ValueError(f"{' and '.join(ways)} would each answer the policy's replies. Set only one")
        uses = {name: part.use for name, part in (self.reward or {}).items()}
        if self.has_sessions:
            if not uses:
                raise ValueError(f"task.{ways[0]} needs a reward. Set task.reward={ENVIRONMENT}, or another")
            if any((name == ENVIRONMENT) != (use == ENVIRONMENT) for name, use in uses.items()):
                raise ValueError(f"the environment's own reward, and no other part, is named {ENVIRONMENT}")
        elif ENVIRONMENT in uses.values():
            raise ValueError(f"the reward {ENVIRONMENT} needs task.tools or task.environment")
        elif self.episodes and (extra := self.episodes.model_dump(exclude_defaults=True).keys() - {"lockstep"}):
            raise ValueError(f"task.episodes.{min(extra)} needs task.tools or task.environment")
        return self

    @model_serializer(mode="wrap")
    def _without_absent_fields(self, plain: Any) -> Any:
        """Settings are compared with those of stored results, which may be older than these fields."""
        newer = ("tools", "environment", "episodes", *(kind.name for kind in PLUGINS))
        return {name: value for name, value in plain(self).items() if value or name not in newer}

    @property
    def has_sessions(self) -> bool:
        return bool(self.tools or self.environment)

    @property
    def plugin(self) -> Plugin | None:
        return next((kind(own) for kind in PLUGINS if (own := getattr(self, kind.name))), None)


def _check_scorer(use: str, args: dict[str, Any]) -> None:
    if ":" in use:
        check_reference(use)
    elif use.endswith(".py"):
        raise ValueError(f"name the function or class too: {use}:NAME")
    elif use == JUDGE:
        _check_judge(args)
    elif use not in RULES:
        raise ValueError(f"{_not_among('reward', use, [*RULES, JUDGE])} Your own is written my_rewards.py:score")
    else:
        try:
            RULES[use](**args)
        except ValidationError as error:
            fault, takes = error.errors()[0], ", ".join(RULES[use].model_fields) or "none"
            message = fault["msg"].removeprefix("Value error, ")
            raise ValueError(
                f"{use}'s argument {fault['loc'][0]}: {message}. Its args (task.reward_args): {takes}"
            ) from None


def _check_judge(args: dict[str, Any]) -> None:
    try:
        JudgeSettings(**args)
    except ValidationError as error:
        # A misspelt name also makes the right one missing.
        fault = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
        name, message = "".join(map(str, fault["loc"][:1])), fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "extra_forbidden":
            message = _not_among("argument", name, JudgeSettings.model_fields)
        elif fault["type"] == "missing":
            message = (
                f"it needs a {name}. Give it as 'task.reward_args={{url: URL, rubric: TEXT}}', "
                "or in a rubric or task.check as {use: judge, args: {url: URL, rubric: TEXT}}"
            )
        elif name:
            message = f"{name}: {message}"
        raise ValueError(f"the judge's args: {message}") from None


def _check_concurrency(use: str, concurrency: int | None) -> None:
    if concurrency and use != JUDGE:
        check_can_overlap(use)


def _not_among(kind: str, name: str, known: Collection[str]) -> str:
    return f"there is no {kind} {name!r}" + (near_match(name, known) or f". Known: {', '.join(known) or 'none'}.")
