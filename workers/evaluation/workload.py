"""Times what an evaluation samples, and says what that would come to without the budget's caps."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from workers.chat.renderer import Renderer
from workers.data.problem import Problem
from workers.evaluation.settings import GenerationSettings
from workers.models.artifact import Artifact
from workers.sampling.uncapped import Pace, demonstrated_lengths, reply_growth
from workers.stage.errors import StageError
from workers.stage.files import result_if_any
from workers.stage.work import Guess, Work


@dataclass
class Timed:
    seconds: float = 0.0
    reply_seconds: float = 0.0
    """Without the prompts. All of them, with a sampler that does not tell the two apart."""
    passes: tuple[int, int] = (0, 0)


@contextmanager
def timing(pace: Pace | None) -> Iterator[Timed]:
    timed, started = Timed(), time.monotonic()
    seconds, passes = (pace.reply_seconds, pace.passes) if pace else (0, 0)
    yield timed
    timed.seconds = time.monotonic() - started
    timed.reply_seconds = pace.reply_seconds - seconds if pace else timed.seconds
    timed.passes = passes, pace.passes if pace else 0


@dataclass(frozen=True)
class Sampled:
    """Problems that were played alike."""

    name: str
    timed: Timed
    done: int
    """Fewer than `total` in an attempt that resumed."""
    total: int
    uncapped: float
    at_once: int
    """The problems of a full batch."""
    replies: Sequence[tuple[int, bool]] = ()
    """Each one's tokens, and whether it was cut off. Empty if the model made none."""


def taught_lengths(
    settings: GenerationSettings, model: Artifact | None, problems: Sequence[Problem], renderer: Renderer
) -> list[int]:
    """The lengths at which a model would reply whose training a cap has cut short."""
    if model is None or not settings.problem_cap or not (folder := getattr(settings, "adapter", None)):
        return []
    with suppress(StageError, ValueError, LookupError, TypeError):  # A user's stage has a result of its own kind.
        if result_if_any(folder)["recipe"]["step_cap"]:
            return demonstrated_lengths(problems, renderer)
    return []


def sampling_work(
    settings: GenerationSettings, groups: Sequence[Sampled], pace: Pace | None, taught: Sequence[int]
) -> Iterator[Work]:
    warm_up = pace.warm_up_seconds() if pace else 0.0
    for group in (group for group in groups if group.done):
        rest, seconds = group.timed.seconds, group.timed.reply_seconds
        if group.replies:
            rest, warm_up = max(0.0, rest - seconds - warm_up), 0.0
            growth = reply_growth(settings, group.replies, taught)
            units = Guess.of(lambda longer, wider: longer * wider, growth, _widened(group, pace))
            yield Work(f"{group.name} replies", seconds, group.done, units, group.total)
        yield Work(group.name, rest, group.done, Guess.exactly(group.uncapped), group.total)


def _widened(group: Sampled, pace: Pace | None) -> Guess:
    """More problems fill the batches first, which costs only a part of what more batches do."""
    batches = math.ceil(group.uncapped / group.at_once) / math.ceil(group.done / group.at_once)
    least, most = sorted([group.done * batches, group.uncapped])
    if (shared := pace.shared(group.timed.reply_seconds, *group.timed.passes) if pace else None) is None:
        return Guess(least, math.sqrt(least * most), most)
    return Guess.exactly(shared * least + (1 - shared) * most)
