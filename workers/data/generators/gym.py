"""Generated, verifiable tasks from the optional `reasoning-gym` package."""

import importlib.util
import random
from collections.abc import Iterator
from typing import Any

from workers.data.formats import json_safe
from workers.data.generators import Role
from workers.data.problem import Problem
from workers.stage.errors import StageError, near_match


def require_library() -> None:
    if importlib.util.find_spec("reasoning_gym") is None:
        raise StageError("this task needs the extra reasoning-gym. Install it: pip install reasoning-gym")


def library() -> Any:
    require_library()
    import reasoning_gym

    return reasoning_gym


def generate(task: str, args: dict[str, Any], split: Role, rows: int, seed: int) -> Iterator[Problem]:
    gym = library()
    if task not in gym.factory.DATASETS:
        raise StageError(f"reasoning-gym has no task {task!r}{near_match(task, gym.factory.DATASETS, most=3)}")
    # Its item i is drawn from seed + i, so neighbouring seeds would give the splits the same items.
    start = random.Random(f"{split} {seed}").randrange(2**31)
    try:
        entries = gym.create_dataset(task, size=rows, seed=start, **args)
    except (TypeError, ValueError, AssertionError) as error:
        raise StageError(f"the args of the reasoning-gym task {task} are wrong: {error}") from None
    for entry in entries:
        answer = None if entry["answer"] is None else str(entry["answer"])
        yield Problem(
            id="",
            messages=[{"role": "user", "content": entry["question"]}],
            answer=answer,
            demonstration=[{"role": "assistant", "content": answer}] if answer else [],
            info={"reasoning_gym": task, "metadata": json_safe(entry["metadata"])},
        )
