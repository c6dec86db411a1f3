"""Several turns: guess a number from hints. The tasks never end, and all have one prompt."""

# mypy: disable-error-code="import-not-found, misc"

import itertools
import random
import re
from collections.abc import Iterator

import verifiers.v1 as vf

__all__ = ["GuessEnv", "GuessTaskset"]


class GuessData(vf.TaskData):
    seed: int
    number: int


class GuessTask(vf.Task[GuessData]):
    pass


class GuessTaskset(vf.Taskset[GuessTask]):
    INFINITE = True

    def load(self) -> Iterator[GuessTask]:
        for seed in itertools.count():
            data = GuessData(
                prompt="Guess my number, from 1 to 9.", seed=seed, number=random.Random(seed).randint(1, 9)
            )
            yield GuessTask(data, self.config.task)


class GuessConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()
    guesses: int = 4


class GuessEnv(vf.Env[GuessConfig]):
    async def run(self, task: GuessTask, agents: vf.Agents) -> None:
        hint, miss = None, 9
        async with agents.player.interaction(task) as game:
            for _ in range(self.config.guesses):
                if (segment := await game.turn(hint)).terminated:
                    break
                digit = re.search(r"[0-9]", segment.last_reply)
                guess = int(digit[0]) if digit else 0
                if not (miss := abs(guess - task.data.number)):
                    break
                hint = "Higher." if guess < task.data.number else "Lower."
        game.trace.record_reward("closeness", 1 - miss / 9)
