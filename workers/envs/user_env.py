"""Runs an `Env` of the user's, so that its failures cost an episode and not the run."""

import threading
from collections.abc import Sequence
from dataclasses import replace

from workers.data.problem import Message, Problem
from workers.envs.env import BatchEnv, Env, Limit, Reward, Turn, concurrently
from workers.envs.episode_settings import ENVIRONMENT
from workers.envs.rubric import Check, unless_aborted
from workers.envs.session import Ending, PacedEnv, Session
from workers.envs.user_code import explain
from workers.envs.user_rewards import as_reward
from workers.stage.errors import StageError


def guarded(env: Env, weight: float, check: Check, *, lockstep: bool = False) -> "GuardedEnv":
    """One that steps in bulk, or in a single thread, is promised whole turns in order."""
    is_threaded = type(env).step_all is Env.step_all and env.concurrency > 1
    return ThreadedEnv(env, weight, check) if is_threaded and not lockstep else GuardedEnv(env, weight, check)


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
            outcomes = self.attempt(turns)
        else:
            outcomes = concurrently(lambda turn: self.attempt([turn])[0], turns, self._env.concurrency)
        ended = {index: outcome for index, outcome in enumerate(outcomes) if isinstance(outcome, Reward)}
        checked = dict(zip(ended, self._checked([turns[at] for at in ended], list(ended.values())), strict=True))
        return [checked.get(at, outcome) for at, outcome in enumerate(outcomes)]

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

    def _checked(self, turns: Sequence[Turn], rewards: Sequence[Reward]) -> list[Reward]:
        verdicts = self._check([_as_answered(*pair) for pair in zip(turns, rewards, strict=True)], rewards)
        return [
            unless_aborted(replace(self._weighted(reward), correct=verdict.correct), verdict)
            for reward, verdict in zip(rewards, verdicts, strict=True)
        ]

    def _weighted(self, reward: Reward) -> Reward:
        if reward.value is None:
            return replace(reward, error=reward.error or "returned None")
        return replace(reward, value=self._weight * reward.value)

    def attempt(self, turns: Sequence[Turn]) -> list[list[Message] | Reward]:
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


class ThreadedEnv(GuardedEnv, PacedEnv):
    """Only `step` runs in the episodes' threads, and in no more of them at once than its `concurrency`."""

    def __init__(self, env: Env, weight: float, check: Check) -> None:
        super().__init__(env, weight, check)
        self.slots = threading.Semaphore(env.concurrency)

    def session(self, problem: Problem) -> Session:
        return _Steps(self, problem)

    def score_alone(self, problem: Problem, conversation: list[Message], own: Reward) -> dict[str, Reward]:
        return {ENVIRONMENT: own}

    def score_together(self, endings: Sequence[Ending]) -> list[Reward | None]:
        whole = [each for each in endings if not each.limit]
        turns = [(each.problem, each.conversation) for each in whole]
        checked = iter(self._checked(turns, [each.scores[ENVIRONMENT] for each in whole]))
        return [self.cut_off(e.problem, e.conversation, e.limit) if e.limit else next(checked) for e in endings]


class _Steps(Session):
    def __init__(self, env: ThreadedEnv, problem: Problem) -> None:
        self._env, self._problem = env, problem
        self._is_closed = False

    def step(self, conversation: list[Message]) -> list[Message] | Reward:
        with self._env.slots:
            # Once the stage has failed, what is still waiting never begins.
            return Reward(None) if self._is_closed else self._env.attempt([(self._problem, conversation)])[0]

    def close(self) -> None:
        self._is_closed = True


def _as_answered(turn: Turn, reward: Reward) -> Turn:
    problem, chat = turn
    return turn if reward.answer is None else (problem, [*chat[:-1], {"role": "assistant", "content": reward.answer}])
