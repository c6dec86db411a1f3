"""Play random actions against the router's workers, as demonstrations from which SFT learns the actions' form."""

import functools
import math
import random
import time
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from pydantic import PositiveInt

from workers.data.problem import Message, Problem, read_split
from workers.envs.env import concurrently
from workers.envs.router.account import open_account
from workers.envs.router.actions import opening, random_actions
from workers.envs.router.env import Dispatcher
from workers.envs.router.settings import ApiOptions, ProtocolSettings
from workers.evaluation.row_cache import RowCache, digest
from workers.stage.command import main
from workers.stage.files import write_jsonl, write_result
from workers.stage.settings import UNKEYED, Options
from workers.stage.work import Guess, Work, report_work

_ROWS_BETWEEN_SAVES = 32


class Settings(Options):
    corpus: Path
    """The folder of the corpus stage."""
    router: ProtocolSettings
    """The workers and the limits, as JSON."""
    api: Annotated[ApiOptions | None, UNKEYED] = None
    """How workers are called, as JSON."""
    rows: PositiveInt = 256
    """How many problems get a demonstration."""
    problem_cap: PositiveInt | None = None
    """The budget's limit on rows."""
    seed: int = 0
    """Seeds the random actions."""
    output_dir: Path


def run(settings: Settings) -> None:
    # RL takes SFT's rows last, so these are the ones that it will see least of.
    problems = read_split(settings.corpus, "sft") or read_split(settings.corpus, "rl")[::-1]
    keyed = {digest(problem.as_row()): problem for problem in problems[: settings.rows][: settings.problem_cap]}
    cache = RowCache[Message](settings.output_dir, settings.model_dump(mode="json", include={"router", "seed"}))
    with open_account(settings.output_dir, settings.api) as account:
        show = functools.partial(_demonstration, Dispatcher(settings.router, account), settings.seed)
        waiting = [key for key in keyed if key not in cache.rows]
        started = time.monotonic()
        for start in range(0, len(waiting), _ROWS_BETWEEN_SAVES):
            keys = waiting[start : start + _ROWS_BETWEEN_SAVES]
            cache.add(dict(zip(keys, concurrently(show, [keyed[key] for key in keys], len(keys)), strict=True)))
            account.amend_metrics()
            print(f"{len(cache.rows)}/{len(keyed)} problems", flush=True)
        shown = [
            replace(problem, messages=opening(settings.router, problem), demonstration=cache.rows[key])
            for key, problem in keyed.items()
        ]
        write_jsonl(settings.output_dir / "sft.jsonl", map(Problem.as_row, shown))
        write_result(settings.output_dir, {"rows": len(shown)} | account.result())
    # The calls of one batch are made at once.
    wanted = len(problems[: settings.rows])
    batches, total, uncapped = (math.ceil(count / _ROWS_BETWEEN_SAVES) for count in (len(waiting), len(keyed), wanted))
    work = Work("batches", time.monotonic() - started, batches, Guess.exactly(uncapped), total)
    report_work([work], shortened=wanted > (settings.problem_cap or wanted))
    cache.remove()


def _demonstration(dispatcher: Dispatcher, seed: int, problem: Problem) -> list[Message]:
    draw, turns = random.Random(f"{seed}/{problem.id}"), []
    for action in random_actions(list(dispatcher.clients), dispatcher.protocol.max_steps_per_traj, draw):
        turns.append({"role": "assistant", "content": action})
        if isinstance(message := dispatcher.answer(problem, turns), dict):
            turns.append(message)
    return turns


if __name__ == "__main__":
    main(Settings, run, __doc__)
