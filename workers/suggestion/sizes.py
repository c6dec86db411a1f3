"""Training settings that suit the size of the data, and what a CPU can train in about half an hour."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from workers.data.problem import Message
from workers.data.splitting import CARVED_SHARE
from workers.suggestion.task import MOST_ROWS, Kind, Task, reply_of

# No tokenizer is loaded. The first is usual for English, and the second leaves room for labels, code and numbers.
_BYTES_A_TOKEN, _FEWEST_BYTES_A_TOKEN = 4, 2
_TOKENS_AROUND_A_TURN = 5
_WANTED_STEPS, _MOST_EPOCHS, _MOST_EPOCHS_ON_FREE_TEXT = 300, 8, 3
_CPU_TOKENS, _CPU_HELD_OUT_TOKENS = 300_000, 20_000
_FEWEST_HELD_OUT, _MOST_HELD_OUT_ON_A_CPU, _MOST_HELD_OUT = 32, 500, 1000
_USUAL_LENGTH, _MOST_LENGTH = 2048, 32768


@dataclass(frozen=True)
class Sizes:
    training_rows: int
    sft_rows: int | None
    """None for all of them."""
    held_out_rows: int
    batch_size: int
    epochs: int
    learning_rates: list[float]
    """The likeliest first."""
    trials: int
    """How many of those are tried."""
    max_tokens: int
    max_length: int | None
    """None where the default holds nearly every row."""

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil((self.sft_rows or self.training_rows) / self.batch_size)


def sizes_for(task: Task, *, has_gpu: bool) -> Sizes:
    lengths = [_tokens([*problem.messages, *problem.demonstration]) for problem in task.problems]
    tokens = fmean(lengths)
    # A sampled token costs about as much as two trained ones.
    sampled = 2 * fmean(_tokens(problem.demonstration) for problem in task.problems) if task.reward else 0
    affordable = max(_FEWEST_HELD_OUT, round(_CPU_HELD_OUT_TOKENS / (tokens + sampled), -1))
    held_out = _MOST_HELD_OUT if has_gpu else min(_MOST_HELD_OUT_ON_A_CPU, int(affordable))
    carved = (2 - len(task.held_out)) * min(held_out, max(1, int(len(lengths) * CARVED_SHARE)))
    rows = max(1, len(lengths) - carved)

    # Pairs are trained twice more, by DPO and its reference.
    budget = math.inf if has_gpu else _CPU_TOKENS / (4 if task.kind is Kind.PREFERENCES else 1)
    is_cut = rows * tokens > budget or (len(lengths) == MOST_ROWS and not has_gpu)
    used = min(rows, max(1, int(budget / tokens))) if is_cut else rows
    batch_size = 16 if used >= 4000 else 8 if used >= 1000 else 4
    most_epochs = _MOST_EPOCHS if task.kind is Kind.LABELS else _MOST_EPOCHS_ON_FREE_TEXT
    epochs = max(1, int(min(most_epochs, math.ceil(_WANTED_STEPS * batch_size / used), budget / (used * tokens))))
    # LoRA on a 135M model wants a far higher rate than on one of billions.
    rates = [2e-4, 1e-4, 4e-4] if has_gpu else [1e-3, 3e-4] if task.kind is Kind.LABELS else [5e-4, 2e-4]
    trials = max(1, int(min(len(rates), budget / (used * tokens * epochs))))

    replies = [len(reply_of(problem).encode()) for problem in task.problems]
    longest_reply = max(replies) if task.kind is Kind.LABELS else _nearly_all(replies)  # Even a rare label must fit.
    max_tokens = 8 * math.ceil((longest_reply / _FEWEST_BYTES_A_TOKEN + 2) / 8)
    longest = 1.5 * _nearly_all(lengths) + (max_tokens if task.reward else 0)
    max_length = min(_MOST_LENGTH, 2 ** math.ceil(math.log2(longest))) if longest > _USUAL_LENGTH else None
    return Sizes(rows, used if is_cut else None, held_out, batch_size, epochs, rates, trials, max_tokens, max_length)


def _tokens(turns: list[Message]) -> float:
    return sum(len(turn["content"].encode()) / _BYTES_A_TOKEN + _TOKENS_AROUND_A_TURN for turn in turns)


def _nearly_all(values: Sequence[float]) -> float:
    """A few outliers do not set a limit."""
    return sorted(values)[int(0.99 * (len(values) - 1))]
