"""Runs an `Env` of the user's, so that its failures cost an episode and not the run."""

from collections.abc import Sequence
from dataclasses import replace

from workers.data.problem import Message, Problem
from workers.envs.checks import Check
from workers.envs.env import Env, Limit, Reward, Turn
from workers.envs.functions import as_reward
from workers.envs.threads import concurrently
from workers.envs.user_code import explain
from workers.stage.errors import StageError


class GuardedEnv(Env):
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

    def step(self, problem: Problem, conversation: list[Message]) -> list[Message] | Reward:
        return self.step_all([(problem, conversation)])[0]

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
