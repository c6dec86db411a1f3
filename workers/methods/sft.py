"""Supervised fine-tuning: cross-entropy on demonstrations."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Self

import torch

from workers.chat.display import BRACKETS, bracketed, spans
from workers.data.problem import Problem, read_split
from workers.methods.sft_validation import Validator
from workers.methods.validated import ValidatedMethod
from workers.models.policy import Policy
from workers.models.sample import Sample
from workers.stage.errors import StageError
from workers.training.loss import Targets, Term
from workers.training.method import Batch, batch_at, data_digest
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.methods.sft_settings import SftSettings


def cross_entropy(targets: Targets) -> torch.Tensor:
    return -targets.weights * targets.logprobs


class Supervised(ValidatedMethod):
    name = "sft"

    def __init__(self, policy: Policy, problems: Sequence[Problem], epochs: float, batch_size: int, seed: int) -> None:
        rendered = list(_rows(policy, problems))
        self._rows = [samples for samples in rendered if _length(samples) <= policy.max_length]
        too_long = len(rendered) - len(self._rows)
        if epochs and not rendered:
            raise StageError("the corpus has no demonstrations to imitate. To go straight to RL, set sft.epochs=0.")
        if epochs and not self._rows:
            raise StageError(
                f"all {too_long} rows are longer than {policy.max_length} tokens; the shortest has "
                f"{min(map(_length, rendered))}. Raise sft.max_length."
            )
        if too_long:
            print(f"Leaving out {too_long} of {len(rendered)} rows: longer than {policy.max_length} tokens", flush=True)
        self._batch_size, self._seed = min(batch_size, len(self._rows)), seed
        self.steps = math.ceil(round(epochs * len(self._rows), 6) / self._batch_size) if epochs else 0
        self.data_digest = data_digest(problems)
        self.summary = {"rows": len(self._rows), "rows_too_long": too_long}
        notes = policy.renderer.counted_notes(len(problems))
        if bare := sum(not problem.demonstration for problem in problems):
            notes.append(f"Left out {bare} rows that have no demonstration. Lower corpus.sft_rows to give them to RL")
        if epochs and notes:
            print(*notes, sep="\n", flush=True)
            self.summary["highlights"] = notes
        self._tokenizer = policy.renderer.tokenizer

    @classmethod
    def of(cls, settings: "SftSettings", policy: Policy, ranks: Ranks, problems: Sequence[Problem]) -> Self:
        """With the stage's length in steps and its validation."""
        method = cls(policy, problems, settings.epochs, settings.batch_size, settings.seed)
        method.steps = settings.max_steps or method.steps
        if note := settings.tuning_note():
            print(note, flush=True)
            method.summary["highlights"] = [*method.summary.get("highlights", ()), note]
        if settings.lora_dropout and policy.adapter:
            policy.set_dropout(settings.lora_dropout)
        if settings.validation.interval:
            held_out = read_split(settings.held_out or settings.corpus, "validation")
            samples = _validation_samples(policy, held_out, settings.validation.num_examples)
            method._validator = Validator(settings, policy, ranks, samples)
            method.data_digest = data_digest([*problems, *held_out])
        return method

    def start(self, total_steps: int) -> None:
        if total_steps:
            shown = bracketed(spans(self._rows[0][-1], self._tokenizer))
            print(f"A row as the model gets it. What is in {BRACKETS} carries loss:\n{shown}", flush=True)

    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        samples = [sample for row in batch_at(self._rows, self._batch_size, self._seed, step) for sample in row]
        counts = {"samples": len(samples), "tokens": sum(len(sample.tokens) for sample in samples)}
        return Batch([[Term(samples, cross_entropy)]], dict(counts))


def _validation_samples(policy: Policy, problems: Sequence[Problem], most_rows: int) -> list[Sample]:
    fitting = (row for row in _rows(policy, problems) if _length(row) <= policy.max_length)
    if samples := [sample for row in itertools.islice(fitting, most_rows) for sample in row]:
        return samples
    if any(_rows(policy, problems)):
        raise StageError(f"every validation row is longer than {policy.max_length} tokens. Raise sft.max_length.")
    raise StageError(
        "the validation split has no demonstrations or answers, so there is no val/loss. "
        "Set task.demonstration or task.answer, or unset sft.validation.interval."
    )


def _rows(policy: Policy, problems: Sequence[Problem]) -> Iterator[list[Sample]]:
    """Each window of a plain text is a row of its own, so that a long text makes no large batch."""
    for problem in problems:
        if samples := policy.renderer.samples_of(problem, policy.max_length):
            yield from [samples] if problem.messages else ([sample] for sample in samples)


def _length(samples: list[Sample]) -> int:
    return max(len(sample.tokens) for sample in samples)
