"""A split's preferences as tokens: the rows that DPO or KTO trains on, which nothing but the data decides."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from workers.chat.renderer import Renderer
from workers.data.preferences import Kind, first_of_each_kind, hold_a_preference, kind_of
from workers.data.problem import Problem, read_split
from workers.models.sample import Sample
from workers.stage.errors import StageError

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.methods.dpo.settings import PreferenceSettings

TRAINING_SPLIT = "rl"
"""The corpus's rows for the stage after SFT, whichever that is."""


@dataclass(frozen=True, kw_only=True)
class Judged(Sample):
    """A reply, or one turn of it where the chat template rewrites earlier turns."""

    good: bool
    reference: float = 0.0
    """The summed log-probability of its targets under the starting model."""


Row = list[Judged]
"""The samples of a pair, the chosen reply's first. For KTO, those of one reply."""


@dataclass(frozen=True)
class Rows:
    rows: list[Row]
    mismatched: list[Judged] = field(default_factory=list)
    """For KTO's estimate of the KL divergence: each row's prompt, with the reply of another."""
    too_long: int = 0
    unused: int = 0
    """Problems that hold nothing for this loss."""

    def samples(self) -> Iterator[list[Judged]]:
        """Row by row, all that the reference model must score."""
        for place, row in enumerate(self.rows):
            yield [*row, *self.mismatched[place : place + 1]]


def uncapped_factor(settings: "PreferenceSettings", *splits: str) -> float:
    """How many times as many rows these splits have without the budget's cap."""
    if not settings.problem_cap:
        return 1.0
    whole = [read_split(settings.corpus, split) for split in splits]
    return sum(map(len, whole)) / max(1, sum(len(first_of_each_kind(rows, settings.problem_cap)) for rows in whole))


def read_problems(settings: "PreferenceSettings") -> tuple[list[Problem], list[Problem]]:
    """For training and for validation. It refuses data that the loss cannot learn from."""
    training, validation = (
        first_of_each_kind(read_split(settings.corpus, split), settings.problem_cap)
        for split in (TRAINING_SPLIT, "validation")
    )
    if not hold_a_preference(training):
        raise StageError(
            "the training rows have no pair of a chosen and a rejected reply, nor both good and bad replies. "
            "docs/reference/preferences.md shows the files that hold them."
        )
    if settings.loss == "dpo" and "pair" not in map(kind_of, training):
        raise StageError("DPO needs pairs, and the training rows have only single labels. Set dpo.loss=kto.")
    return training, validation


def render(problems: Sequence[Problem], renderer: Renderer, loss: str, max_length: int) -> Rows:
    usable: set[Kind] = {"pair"} if loss == "dpo" else {"pair", "good", "bad"}
    rendered: list[Row] = []
    unused = 0
    for problem in problems:
        sides = _sides(problem, renderer, max_length) if kind_of(problem) in usable else []
        if not (sides and all(sides)):
            unused += 1
        else:
            rendered += [[*sides[0], *sides[1]]] if loss == "dpo" else sides
    rows = [row for row in rendered if all(len(sample.tokens) <= max_length for sample in row)]
    # Half the list away, since rows that share a prompt are neighbours.
    others = rows[len(rows) // 2 :] + rows[: len(rows) // 2]
    pairs = zip(rows, others, strict=True) if loss == "kto" else ()
    mismatched = [_mismatched(row[0], other[0], max_length) for row, other in pairs]
    return Rows(rows, mismatched, len(rendered) - len(rows), unused)


def require_rows(training: Rows, loss: str, max_length: int) -> None:
    if {sample.good for row in training.rows for sample in row} == {True, False}:
        return
    wanted = "no pair" if loss == "dpo" else "no good or no bad reply"
    if training.too_long:
        raise StageError(f"{wanted} is left: {training.too_long} are over {max_length} tokens. Raise dpo.max_length.")
    raise StageError(f"{wanted} is left: the others' replies are all marked as context, and carry no loss.")


def _sides(problem: Problem, renderer: Renderer, max_length: int) -> list[Row]:
    return [
        [Judged(**vars(s), good=good) for s in renderer.samples_of(replace(problem, demonstration=turns), max_length)]
        for turns, good in ((problem.demonstration, True), (problem.rejected, False))
        if turns
    ]


def _mismatched(asked: Judged, replied: Judged, max_length: int) -> Judged:
    """One row's prompt with another's reply. It is never trained on, so unlike a row it may be cut short."""
    prompt, start = asked.tokens[: asked.targets[0]], replied.targets[0]
    tokens = [*prompt, *replied.tokens[start:]][:max_length]
    targets = [moved for target in replied.targets if (moved := target - start + len(prompt)) < len(tokens)]
    return Judged(tokens, targets, [1.0] * len(targets), good=False)
