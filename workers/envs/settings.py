"""How a task's replies are scored."""

import difflib
import glob
from collections.abc import Collection
from typing import Any, Self

from pydantic import Field, ValidationError, field_validator, model_validator

from workers.command import Options
from workers.envs.rules import RULES
from workers.envs.user_code import check_reference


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


class EnvSettings(Options):
    reward: dict[str, Part] | None = None
    """A rubric of named parts. One name stands for a rubric of one part. None for data with no answers."""
    reward_modes: dict[str, dict[str, float]] = Field(default_factory=dict)
    """For each mode, the weights that it changes."""
    reward_mode: str | None = None
    check: Part | None = None
    """What decides `Reward.correct`. By default the answers do, never a function of the user's."""
    reward_files: list[str] = Field(default_factory=list)
    """What the user's code imports or reads. Naming them here puts their content in the key."""
    trusts_reward: bool = False
    """Written `check: reward`: the reward's own verdict decides."""

    @model_validator(mode="before")
    @classmethod
    def _expand_short_forms(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        value = dict(value)
        if value.get("check") == "reward":
            value |= {"check": None, "trusts_reward": True}
        if isinstance(value.get("reward_files"), str):
            value["reward_files"] = [value["reward_files"]]
        reward, args = value.get("reward"), value.pop("reward_args", None)
        if args and not isinstance(reward, str):
            raise ValueError("task.reward_args goes with a reward of one name. In a rubric, give each part its args")
        if isinstance(reward, str):
            _check_scorer(reward, args or {})
            value["reward"] = {reward.rpartition(":")[2]: {"use": reward, "args": args or {}}}
        elif isinstance(reward, list) and all(isinstance(use, str) for use in reward):
            value["reward"] = {use.rpartition(":")[2]: use for use in reward}
            if len(value["reward"]) < len(reward):
                raise ValueError("two parts of the reward have the same name. Name them: {one: a.py:f, two: b.py:f}")
        return value

    @field_validator("reward")
    @classmethod
    def _has_parts(cls, reward: dict[str, Part] | None) -> dict[str, Part] | None:
        if reward == {}:
            raise ValueError("a rubric needs at least one part")
        return reward

    @field_validator("reward_files")
    @classmethod
    def _exist(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            if not glob.glob(pattern, recursive=True):  # noqa: PTH207
                raise ValueError(f"there is no file {pattern}")
        return patterns

    @model_validator(mode="after")
    def _mode_fits_the_rubric(self) -> Self:
        if self.reward_mode is None:
            return self
        if self.reward_mode not in self.reward_modes:
            raise ValueError(_not_among("reward mode", self.reward_mode, self.reward_modes))
        for name in self.reward_modes[self.reward_mode]:
            if name not in (self.reward or {}):
                problem = _not_among("part", name, self.reward or {})
                raise ValueError(f"in the reward mode {self.reward_mode}, {problem} For no mode: task.reward_mode=null")
        return self

    def weights(self) -> dict[str, float]:
        changed = self.reward_modes[self.reward_mode] if self.reward_mode else {}
        return {name: changed.get(name, part.weight) for name, part in (self.reward or {}).items()}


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
    near = difflib.get_close_matches(name, list(known), n=1)
    return f"there is no {kind} {name!r}. " + (
        f"Did you mean {near[0]}?" if near else f"Known: {', '.join(known) or 'none'}."
    )
