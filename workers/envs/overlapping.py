"""Runs an `async` reward function whose calls may overlap."""

import ast
import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from workers.envs.env import Reward, Turn
from workers.envs.event_loop import event_loop
from workers.envs.user_code import explain, plain_definition, source_of
from workers.envs.user_rewards import FunctionScorer
from workers.stage.errors import StageError


class OverlappingScorer(FunctionScorer):
    """Each call has one reply, even of a function that takes a batch."""

    overlaps = True

    def __init__(
        self, name: str, function: Callable[..., Any], args: Mapping[str, Any], conversational: bool, concurrency: int
    ) -> None:
        if not any(map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__))):
            raise StageError(not_async(name))
        super().__init__(name, function, args, conversational)
        self._loop, self._slots = event_loop(), asyncio.Semaphore(concurrency)

    def __call__(self, turns: Sequence[Turn]) -> list[Reward]:
        bound = [self._arguments([turn]) for turn in turns]
        calls = [asyncio.run_coroutine_threadsafe(self._call(*arguments), self._loop) for arguments in bound]
        try:
            outcomes = [call.result() for call in calls]
        finally:
            for call in calls:
                call.cancel()
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return [outcome for outcome in outcomes if isinstance(outcome, Reward)]

    async def _call(self, positional: list[Any], named: dict[str, Any]) -> Reward | BaseException:
        async with self._slots:
            try:
                result = await self._function(*positional, **named)
            except Exception as error:
                return Reward(None, error=explain(error))
            except asyncio.CancelledError:
                return Reward(None, error="it was cancelled")
            except BaseException as error:  # Raised here, it would end the loop and leave every caller waiting.
                return error
        return self._rewards(result, 1)[0]


def check_can_overlap(use: str) -> None:
    """Raises ValueError for what is certainly no async function. It runs none of the user's code."""
    place, _, name = use.rpartition(":")
    if not place or isinstance(plain_definition(name, source_of(use)), ast.FunctionDef):
        raise ValueError(not_async(use))


def not_async(name: str) -> str:
    return f"concurrency overlaps the calls of an async function, and {name} is none. Write async def, or unset it"
