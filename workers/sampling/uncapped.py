"""What sampling under a budget's caps says of sampling without them. It feeds `plan`'s estimate, and no result."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import StatisticsError, fmean, linear_regression
from typing import TYPE_CHECKING

from workers.chat.renderer import Renderer
from workers.data.problem import Problem
from workers.stage.work import SAME, Guess

if TYPE_CHECKING:  # The GPU check samples where pydantic is not installed.
    from workers.models.settings import SamplingSettings

_MOST_KEPT = 4096
_MOST_DEMONSTRATIONS = 64


@dataclass
class Pace:
    """A sampler's forward passes: over prompts, and those that give each row one more token."""

    reply_seconds: float = 0.0
    _prompts: list[tuple[int, float]] = field(default_factory=list)
    _replies: list[tuple[int, float]] = field(default_factory=list)

    def add(self, tokens: int, seconds: float, *, of_prompts: bool) -> None:
        self.reply_seconds += 0 if of_prompts else seconds
        if len(passes := self._prompts if of_prompts else self._replies) < _MOST_KEPT:
            passes.append((tokens, seconds))

    def warm_up_seconds(self) -> float:
        """What the first prompts took beyond the rate of later ones. A longer run pays that only once."""
        if len(self._prompts) < 2:
            return 0.0
        (tokens, seconds), *later = self._prompts
        return max(0.0, seconds - tokens * sum(each for _, each in later) / sum(each for each, _ in later))

    def shared(self, seconds: float, first: int = 0, last: int | None = None) -> float | None:
        """The part of some passes' `seconds` that a wider batch would share: reading weights and launching kernels."""
        try:
            each = linear_regression(*zip(*self._replies, strict=True)).intercept
        except (StatisticsError, TypeError):  # They all had one width, or there were none.
            return None
        return min(1.0, max(0.0, each) * len(self._replies[first:last]) / seconds) if seconds else None

    @property
    def passes(self) -> int:
        return len(self._replies)


def reply_growth(
    settings: "SamplingSettings", replies: Sequence[tuple[int, bool]], taught: Iterable[int] = ()
) -> Guess:
    """By what factor the tokens after a reply's first would change. A reply is its tokens and whether it was cut off.

    `taught` are the lengths of demonstrations, if the model has yet to learn to reply like them.
    """
    if not replies:
        return SAME
    seen = fmean(tokens for tokens, _ in replies)
    longest = seen + (settings.max_tokens - settings.reply_tokens) * fmean(is_cut for _, is_cut in replies)
    lengths = [min(tokens, settings.max_tokens) for tokens in taught]
    likely = fmean(lengths) if lengths else math.sqrt(seen * longest)
    ends = Guess(min(seen, likely), likely, max(longest, likely))
    return Guess.of(lambda tokens: max(1, tokens - 1) / max(1, seen - 1), ends)


def demonstrated_lengths(problems: Sequence[Problem], renderer: Renderer) -> list[int]:
    """In tokens. Tool calls are not in a turn's text, so a demonstration that has any is left out."""
    lengths = []
    for problem in problems[:_MOST_DEMONSTRATIONS]:
        turns = [turn for turn in problem.demonstration if turn["role"] == "assistant"]
        if turns and not any(turn.get("tool_calls") for turn in turns):
            texts = (str(turn.get("content") or "") for turn in turns)
            # Not through the template, which may refuse a text that no stage would have given it.
            lengths.append(sum(len(renderer.tokenizer.encode(text, add_special_tokens=False)) + 1 for text in texts))
    return lengths
