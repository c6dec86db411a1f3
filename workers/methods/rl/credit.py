"""Calls the functions of `rl.advantage` and `rl.filter` on a group, and checks what they return."""

import math
from typing import Any

from workers.methods.rl.algorithm import Episode, Group
from workers.methods.rl.functions import Function

Credit = float | list[float] | None
"""An episode's advantage: one for all its tokens, or one for each. None if it could not be scored."""


def passes(function: Function, group: Group) -> bool:
    if not (scored := _scored(group)).episodes:
        return False
    verdict = _plain(function(scored))
    if not isinstance(verdict, bool):
        raise function.fault(f"returned {verdict!r:.60}. Return True to train on the group, and False to replace it.")
    return verdict


def credit_of(function: Function, group: Group) -> list[Credit]:
    scored = _scored(group)
    given = _entries(function, function(scored), len(scored.episodes), "episodes", "a group") if scored.episodes else []
    found = iter(given)
    return [None if each.reward.value is None else _of_episode(function, next(found), each) for each in group.episodes]


def _scored(group: Group) -> Group:
    return Group(group.environment, [episode for episode in group.episodes if episode.reward.value is not None])


def _of_episode(function: Function, given: Any, episode: Episode) -> Credit:
    if not isinstance(given, list):
        return _number(function, given)
    turns, tokens = episode.turns, []
    for turn, own in zip(turns, _entries(function, given, len(turns), "turns", "an episode"), strict=True):
        if isinstance(own, list):
            tokens += [
                _number(function, each) for each in _entries(function, own, len(turn.tokens), "tokens", "a turn")
            ]
        else:
            tokens += [_number(function, own)] * len(turn.tokens)
    return tokens


def _entries(function: Function, given: Any, count: int, parts: str, whole: str) -> list[Any]:
    if not isinstance(given := _plain(given), list) or len(given) != count:
        found = f"{len(given)} values" if isinstance(given, list) else f"{given!r:.60}"
        raise function.fault(
            f"returned {found} for {whole} of {count} {parts}. Return a list with an entry for each episode: a number, "
            "or a list with an entry for each turn, which is a number or a list with one for each of its tokens."
        )
    return [_plain(entry) for entry in given]


def _number(function: Function, given: Any) -> float:
    if not isinstance(given, int | float) or not math.isfinite(given):
        raise function.fault(f"returned {given!r:.60} as an advantage, which is not a finite number.")
    return float(given)


def _plain(value: Any) -> Any:
    """Arrays, tensors and tuples as lists, and their scalars as Python's."""
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value
