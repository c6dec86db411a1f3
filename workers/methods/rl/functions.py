"""Finds the function that `rl.loss`, `rl.advantage` or `rl.filter` names, and fills its further parameters."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from workers.envs.user_code import check_reference, explain, load_reference
from workers.methods.rl import advantages, group_filters, losses
from workers.stage.errors import StageError, near_match

Kind = Literal["loss", "advantage", "filter"]
BUILT_IN: dict[Kind, list[Any]] = {
    "loss": [losses.dapo, losses.grpo, losses.dr_grpo, losses.gspo, losses.cispo],
    "advantage": [advantages.group_mean, advantages.leave_one_out],
    "filter": [group_filters.none, group_filters.rewards_differ, group_filters.not_all_right],
}
OFFERED: dict[Kind, tuple[str, ...]] = {
    "loss": ("clip_low", "clip_high", "max_tokens", "importance_cap", "kl_weight", "teacher_weight"),
    "advantage": ("scale_advantages", "max_tokens"),
    "filter": ("max_tokens",),
}
"""The settings that a function gets by having a parameter of their name."""


def check_name(kind: Kind, name: str) -> None:
    """Raises ValueError unless `name` is built in or a valid `file.py:name`. It runs none of the user's code."""
    known = [function.__name__ for function in BUILT_IN[kind]]
    if ":" in name:
        check_reference(name)
    elif name.endswith(".py"):
        raise ValueError(f"name the function too: {name}:NAME")
    elif name not in known:
        hint = near_match(name, known) or f". Known: {', '.join(known)}."
        raise ValueError(f"there is no {kind} {name!r}{hint} Your own is written my_algorithm.py:{kind}")


@dataclass(frozen=True)
class Function:
    kind: Kind
    name: str
    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    @classmethod
    def find(cls, kind: Kind, name: str, settings: Mapping[str, Any], args: Mapping[str, Any]) -> Self:
        """`args` are for the user's function. A built-in one has only the `settings` that are offered."""
        built_in = {function.__name__: function for function in BUILT_IN[kind]}
        function, args = (built_in[name], {}) if name in built_in else (load_reference(name), args)
        if isinstance(function, type) or not callable(function) or inspect.iscoroutinefunction(function):
            raise StageError(f"rl.{kind}={name} is not a plain function. See docs/reference/algorithms.md.")
        signature = inspect.signature(function)
        further = list(signature.parameters)[1:]
        arguments = {setting: settings[setting] for setting in OFFERED[kind] if setting in further} | dict(args)
        try:
            signature.bind_partial(None, **arguments)  # First, since a misspelt name also leaves one missing.
            signature.bind(None, **arguments)
        except TypeError as error:
            raise StageError(
                f"rl.{kind}={name} cannot be called: {error}. It gets the {'tokens' if kind == 'loss' else 'group'}, "
                f"and then by name rl.{kind}_args and any of {', '.join(OFFERED[kind])}. "
                f"Its further parameters are: {', '.join(further) or 'none'}."
            ) from None
        return cls(kind, name, function, arguments)

    @property
    def is_built_in(self) -> bool:
        return ":" not in self.name

    def __call__(self, given: object) -> Any:
        try:
            return self.function(given, **self.arguments)
        except Exception as error:
            # The learner answers a lack of memory with a smaller pass.
            if self.is_built_in or type(error).__name__ == "OutOfMemoryError":
                raise
            raise self.fault(f"raised {explain(error)}") from None

    def fault(self, what: str) -> StageError:
        return StageError(f"rl.{self.kind}={self.name} {what}")
