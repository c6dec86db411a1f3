"""Runs the user's reward functions and environments, so that their failures cost an episode and not the run."""

import asyncio
import inspect
import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from workers.data.problem import Message, Problem
from workers.data.records import plain_name
from workers.envs.env import BatchEnv, Env, Limit, Reward, Turn, concurrently
from workers.envs.rubric import Check
from workers.envs.user_code import explain
from workers.stage.errors import StageError

REPLY_NAMES = ("reply", "completion", "response")
# What TRL's trainer passes about itself. Parts are logged here anyway.
TRAINER_ARGUMENTS = {"trainer_state": None, "log_extra": lambda *_, **__: None, "log_metric": lambda *_, **__: None}


class FunctionScorer:
    """Calls a function with one reply at a time, or with a batch as TRL does."""

    def __init__(self, name: str, function: Callable[..., Any], args: Mapping[str, Any], conversational: bool) -> None:
        self._name, self._function, self._args, self._conversational = name, function, args, conversational
        parameters = inspect.signature(function).parameters.values()
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        names = [p.name for p in self._named]
        self._batched = bool({"completions", "prompts", "completion_ids"} & {*names}) or (self._takes_any and not names)
        if not self._takes_any and (unknown := [arg for arg in args if arg not in names]):
            raise StageError(f"{name} has no parameter {unknown[0]!r}, which the reward's args give it")

    def __call__(self, turns: Sequence[Turn]) -> list[Reward]:
        if not self._batched and len(turns) > 1:
            return [self([turn])[0] for turn in turns]
        positional, named = self._bind(self._batch(turns) if self._batched else _single(*turns[0]))
        try:
            result = self._function(*positional, **named)
            if inspect.isawaitable(result):
                result = asyncio.run(_awaited(result))
        except Exception as error:
            # One reply that the function cannot handle must not cost the others their reward.
            return [self([turn])[0] for turn in turns] if len(turns) > 1 else [Reward(None, error=explain(error))]
        if not self._batched:
            return [as_reward(result)]
        try:
            results = list(result)
        except TypeError:
            return [Reward(None, error=f"returned {result!r}, not a list of rewards")] * len(turns)
        if len(results) != len(turns):
            return [Reward(None, error=f"returned {len(results)} rewards for {len(turns)} completions")] * len(turns)
        return [as_reward(value) for value in results]

    def _batch(self, turns: Sequence[Turn]) -> dict[str, Any]:
        problems = [problem for problem, _ in turns]
        columns = dict.fromkeys(name for problem in problems for name in problem.info)
        shape = (lambda chat: [dict(turn) for turn in chat]) if self._conversational else TextOrChat.of
        return {
            "answer": [problem.answer for problem in problems],
            **{name: [problem.info.get(name) for problem in problems] for name in columns},
            "prompts": [shape(problem.messages) for problem in problems],
            "completions": [shape(chat[len(problem.messages) :] or chat[-1:]) for problem, chat in turns],
            "completion_ids": [chat[-1].get("token_ids") for _, chat in turns],
            **TRAINER_ARGUMENTS,
        }

    def _bind(self, offered: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        offered |= self._args
        by_plain_name = {plain_name(name): value for name, value in offered.items()}
        positional, named = [], dict(offered) if self._takes_any else {}
        # In `score(text, expected)` the names mean nothing to us, and the order does.
        by_order = [] if self._batched else [offered["reply"], offered["answer"]]
        names_the_reply = any(p.name in REPLY_NAMES for p in self._named)
        # In `score(prompt, output)` that order starts after the prompt.
        names = [p.name for p in self._named]
        prompt_first = names[:1] in (["prompt"], ["problem"]) and not names_the_reply and "conversation" not in names
        for index, parameter in enumerate(self._named, -1 if prompt_first else 0):
            if index == 0 and by_order and not names_the_reply and parameter.name not in ("problem", "conversation"):
                value = by_order[0]
            elif parameter.name in offered or plain_name(parameter.name) in by_plain_name:
                value = offered.get(parameter.name, by_plain_name[plain_name(parameter.name)])
            elif parameter.default is not parameter.empty:
                continue
            elif index == 1 and by_order and by_order[1] is not None:
                value = by_order[1]
            else:
                raise StageError(
                    f"{self._name} asks for {parameter.name!r}, which is neither a column of the data nor in its args. "
                    f"It can have: {', '.join(offered)}. To rehearse on your own columns, set task.rehearsal=null."
                )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[parameter.name] = value
        return positional, named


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


def _finite(value: Any) -> float:
    if isinstance(value, str) or not math.isfinite(value):
        raise ValueError(value)
    return float(value)


def _single(problem: Problem, conversation: list[Message]) -> dict[str, Any]:
    return {
        **problem.info,
        **dict.fromkeys(REPLY_NAMES, conversation[-1]["content"]),
        "answer": problem.answer,
        "prompt": problem.messages[-1]["content"],
        "problem": problem,
        "conversation": conversation,
    }


async def _awaited(result: Awaitable[Any]) -> Any:
    return await result


class GuardedEnv(BatchEnv):
    """An `Env` of the user's, with the task's weight and check, whose exceptions become unscored episodes."""

    def __init__(self, env: Env, weight: float, check: Check) -> None:
        self._env, self._weight, self._check = env, weight, check
        self.max_turns = env.max_turns

    def start(self, problem: Problem) -> list[Message]:
        try:
            return self._env.start(problem)
        except Exception as error:
            raise StageError(
                f"{type(self._env).__name__} cannot start problem {problem.id}: {explain(error)}"
            ) from None

    def step_all(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        # An env may keep state, so no episode is stepped twice: a failure in bulk fails the whole batch.
        in_bulk = type(self._env).step_all is not Env.step_all
        if in_bulk:
            outcomes = self._attempt(turns)
        else:
            outcomes = concurrently(lambda turn: self._attempt([turn])[0], turns, self._env.concurrency)
        ended = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Reward)}
        verdicts = self._check([_as_answered(turns[at], ended[at]) for at in ended], list(ended.values()))
        for (index, reward), verdict in zip(ended.items(), verdicts, strict=True):
            if reward.value is None:
                outcomes[index] = replace(reward, correct=verdict.correct, error=reward.error or "returned None")
            else:
                outcomes[index] = replace(reward, correct=verdict.correct, value=self._weight * reward.value)
        return outcomes

    def cut_off(self, problem: Problem, conversation: list[Message], limit: Limit) -> Reward | None:
        try:
            given = self._env.cut_off(problem, conversation, limit)
        except StageError:
            raise
        except Exception as error:
            return Reward(None, correct=False, error=explain(error))
        if given is None:
            return None
        reward = replace(as_reward(given), correct=False)  # It gave no final answer to check.
        return reward if reward.value is None else replace(reward, value=self._weight * reward.value)

    def _attempt(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
        try:
            outcomes = list(self._env.step_all(turns))
            if len(outcomes) != len(turns):
                raise ValueError(f"step_all returned {len(outcomes)} outcomes for {len(turns)} episodes")
        except StageError:
            raise
        except Exception as error:
            in_a_thread = "signal only works in main thread" in str(error)
            advice = f". Set concurrency = 1 in {type(self._env).__name__}, and rl.max_async_level=0" * in_a_thread
            return [Reward(None, error=explain(error) + advice)] * len(turns)
        return [outcome if isinstance(outcome, list) else as_reward(outcome) for outcome in outcomes]


def _as_answered(turn: Turn, reward: Reward) -> Turn:
    problem, chat = turn
    return turn if reward.answer is None else (problem, [*chat[:-1], {"role": "assistant", "content": reward.answer}])
