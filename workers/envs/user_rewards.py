"""Runs the user's reward functions, so that their failures cost an episode and not the run."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from workers.data.problem import Message
from workers.envs.binding import Binder, reply_fields, verl_fields
from workers.envs.env import Reward, Turn
from workers.envs.event_loop import run_here
from workers.envs.user_code import explain

BATCH_NAMES = {"completions", "prompts", "completion_ids", "solution_strs"}
# What TRL's trainer passes about itself. Parts are logged here anyway.
TRAINER_ARGUMENTS = {"trainer_state": None, "log_extra": lambda *_, **__: None, "log_metric": lambda *_, **__: None}


class FunctionScorer:
    """Calls a function with one reply at a time, or with a batch as TRL and verl do."""

    def __init__(self, name: str, function: Callable[..., Any], args: Mapping[str, Any], conversational: bool) -> None:
        self._function, self._conversational = function, conversational
        self._binder = binder = Binder(name, function, args)
        self._batched = bool(BATCH_NAMES.intersection(binder.names)) or (binder.takes_any and not binder.names)

    def __call__(self, turns: Sequence[Turn]) -> list[Reward]:
        if not self._batched and len(turns) > 1:
            return [self([turn])[0] for turn in turns]
        positional, named = self._arguments(turns)
        try:
            result = self._function(*positional, **named)
            if inspect.isawaitable(result):
                result = run_here(result)
        except Exception as error:
            # One reply that the function cannot handle must not cost the others their reward.
            return [self([turn])[0] for turn in turns] if len(turns) > 1 else [Reward(None, error=explain(error))]
        return self._rewards(result, len(turns))

    def _arguments(self, turns: Sequence[Turn]) -> tuple[list[Any], dict[str, Any]]:
        return self._binder.bind(self._batch(turns)) if self._batched else self._binder.bind_one(*turns[0])

    def _rewards(self, result: Any, count: int) -> list[Reward]:
        if not self._batched:
            return [as_reward(result)]
        try:
            results = list(result)
        except TypeError:
            return [Reward(None, error=f"returned {result!r}, not a list of rewards")] * count
        if len(results) != count:
            return [Reward(None, error=f"returned {len(results)} rewards for {count} completions")] * count
        return [as_reward(value) for value in results]

    def _batch(self, turns: Sequence[Turn]) -> dict[str, Any]:
        problems = [problem for problem, _ in turns]
        columns = dict.fromkeys(name for problem in problems for name in problem.info)
        shape = (lambda chat: [dict(turn) for turn in chat]) if self._conversational else TextOrChat.of
        own = [reply_fields(chat[-1]) for _, chat in turns]
        verl = [verl_fields(problem) | {"solution_str": chat[-1]["content"]} for problem, chat in turns]
        return {
            **{name: [fields[name] for fields in own] for name in own[0]},
            **{f"{name}s": [fields[name] for fields in verl] for name in verl[0]},
            "ground_truth": [fields["ground_truth"] for fields in verl],
            "answer": [problem.answer for problem in problems],
            **{name: [problem.info.get(name) for problem in problems] for name in columns},
            "prompts": [shape(problem.messages) for problem in problems],
            "completions": [shape(chat[len(problem.messages) :] or chat[-1:]) for problem, chat in turns],
            "completion_ids": [chat[-1].get("token_ids") for _, chat in turns],
            **TRAINER_ARGUMENTS,
        }


class TextOrChat(str):
    """TRL gives a function text or a list of messages, by the data set's layout, and a function expects one of them.

    This is the last message's text, which also answers to `[0]["content"]` and `[-1]["content"]`.
    """

    _chat: list[Message]

    @classmethod
    def of(cls, chat: list[Message]) -> Self:
        text = cls(chat[-1]["content"])
        text._chat = chat
        return text

    def __getitem__(self, index: Any) -> str:
        if not isinstance(index, int) or not -len(self._chat) <= index < len(self._chat):
            return super().__getitem__(index)
        character = _CharacterOrMessage(str(self)[index:][:1])
        character.message = self._chat[index]
        return character


class _CharacterOrMessage(str):
    message: Message

    def __getitem__(self, key: Any) -> Any:
        return self.message[key] if isinstance(key, str) else super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self.message.get(key, default)


def as_reward(result: Any) -> Reward:
    """Whatever the user's code returned, as a reward whose numbers are all finite."""
    if isinstance(result, Mapping):
        return _from_mapping(result)
    reward = result if isinstance(result, Reward) else Reward(result)
    if reward.value is None:
        return reward
    try:
        value, parts = _finite(reward.value), {name: _finite(part) for name, part in reward.parts.items()}
        diversity = None if reward.diversity is None else _finite(reward.diversity)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return Reward(None, error=f"returned {result!r:.80}, not a finite number")
    correct = None if reward.correct is None else bool(reward.correct)
    answer = None if reward.answer is None else str(reward.answer)
    return Reward(value, correct, bool(reward.valid), parts, answer=answer, diversity=diversity)


def _from_mapping(result: Mapping[Any, Any]) -> Reward:
    """As in verl: `score` is the reward, and the other numbers are logged."""
    if "score" not in result or isinstance(result["score"], Mapping):
        return Reward(None, error=f"returned a mapping with no number under 'score': {result!r:.80}")
    parts: dict[str, float] = {}
    for name, value in result.items():
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):
            parts |= {} if name == "score" else {str(name): _finite(value)}
    return as_reward(Reward(result["score"], parts=parts))


def _finite(value: Any) -> float:
    if isinstance(value, str) or not math.isfinite(value):
        raise ValueError(value)
    return float(value)
