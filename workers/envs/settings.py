"""How a task's replies are scored."""

import glob
from collections.abc import Collection
from typing import Any, Self

from pydantic import Field, ValidationError, ValidationInfo, field_validator, model_validator

from workers.envs import rewriting
from workers.envs.answers import Exact, JsonFields, Math, Numeric, ReasoningGym, Regex, Rule
from workers.envs.registry import PLUGINS, Plugin, PluginSettings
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
    """A built-in rule, `file.py:name` or `package.module:name`."""
    weight: float = 1.0
    args: dict[str, Any] = Field(default_factory=dict)
    optional: bool = False
    """None from this part means that it does not apply, and the other parts score the episode."""
    conversational: bool = False
    """Give a TRL-style function plain lists of messages."""

    @model_validator(mode="before")
    @classmethod
    def _text_names_the_rule(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _exists(self) -> Self:
        _check_scorer(self.use, self.args)
        return self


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
        args = info.data.get("reward_args", {})
        if isinstance(reward, str):
            _check_scorer(reward, args)
            return {reward.rpartition(":")[2]: {"use": reward, "args": args}}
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

    def weights(self) -> dict[str, float]:
        changed = self.reward_modes[self.reward_mode] if self.reward_mode else {}
        return {name: changed.get(name, part.weight) for name, part in (self.reward or {}).items()}


class EnvSettings(PluginSettings, RewardSettings):
    @property
    def plugin(self) -> Plugin | None:
        return next((kind(own) for kind in PLUGINS if (own := getattr(self, kind.name))), None)


def _check_scorer(use: str, args: dict[str, Any]) -> None:
    if ":" in use:
        check_reference(use)
    elif use.endswith(".py"):
        raise ValueError(f"name the function or class too: {use}:NAME")
    elif use not in RULES:
        raise ValueError(f"{_not_among('reward', use, RULES)} Your own is written my_rewards.py:score")
    else:
        try:
            RULES[use](**args)
        except ValidationError as error:
            fault, takes = error.errors()[0], ", ".join(RULES[use].model_fields) or "none"
            message = fault["msg"].removeprefix("Value error, ")
            raise ValueError(
                f"{use}'s argument {fault['loc'][0]}: {message}. Its args (task.reward_args): {takes}"
            ) from None


def _not_among(kind: str, name: str, known: Collection[str]) -> str:
    return f"there is no {kind} {name!r}" + (near_match(name, known) or f". Known: {', '.join(known) or 'none'}.")
