"""Makes the batches of DPO and KTO. No reference model is in memory: its log-probabilities come with the rows."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from workers.chat.display import BRACKETS, bracketed, spans
from workers.data.problem import Problem
from workers.evaluation.row_cache import digest
from workers.methods.dpo.losses import dpo_terms, estimate_kl, kto_terms
from workers.methods.dpo.reference import StoredReference
from workers.methods.dpo.rows import TRAINING_SPLIT, Rows, render, require_rows, uncapped_factor
from workers.methods.dpo.validation import PreferenceValidator
from workers.methods.validated import ValidatedMethod
from workers.models.policy import Policy
from workers.stage.errors import StageError
from workers.stage.files import JsonObject
from workers.stage.work import Guess
from workers.training.loss import Term
from workers.training.method import Batch, Metrics, batch_at
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.methods.dpo.settings import DpoSettings

# Beyond this ratio of the two labels' total weights, the commoner one drowns the other.
_LOPSIDED = 2


class Preferences(ValidatedMethod):
    name = "dpo"
    result_metrics = ("loss", "rewards/accuracy", "rewards/margin")

    def __init__(
        self,
        settings: "DpoSettings",
        policy: Policy,
        ranks: Ranks,
        training: Sequence[Problem],
        held: Sequence[Problem],
    ) -> None:
        self._settings, self._policy, self._ranks = settings, policy, ranks
        reference = StoredReference(settings.reference, policy, settings.keyed_values())
        rendered = render(training, policy.renderer, settings.loss, policy.max_length)
        require_rows(rendered, settings.loss, policy.max_length)
        self._training = reference.added_to(rendered)
        count = len(rendered.rows)
        self._batch_size = min(settings.batch_size, count)
        self.steps = settings.max_steps or math.ceil(round(settings.epochs * count, 6) / self._batch_size)
        self.summary = {"rows": count, "rows_too_long": rendered.too_long, "rows_unused": rendered.unused}
        if notes := list(self._notes()):
            print(*notes, sep="\n", flush=True)
            self.summary["highlights"] = notes
        validation = self._validation_rows(reference, held) if settings.validation.interval else Rows([])
        if validation.rows:
            self._validator = PreferenceValidator(settings, policy, ranks, lambda r: self._terms(r)[0], validation)
        rows = (row for split in (self._training, validation) for row in split.rows)
        self.data_digest = digest([digest([(each.tokens, each.targets, each.good) for each in row]) for row in rows])

    def start(self, total_steps: int) -> None:
        print(f"A row as the model gets it. What is in {BRACKETS} is judged:", flush=True)
        for sample in self._training.rows[0]:
            shown = bracketed(spans(sample, self._policy.renderer.tokenizer))
            print(f"{'Chosen' if sample.good else 'Rejected'}:\n{shown}", flush=True)

    def batch(self, step: int, totals: Mapping[str, float]) -> Batch:
        chosen = _part(
            self._training, batch_at(range(len(self._training.rows)), self._batch_size, self._settings.seed, step)
        )
        terms, metrics = self._terms(chosen)
        samples = [sample for row in chosen.rows for sample in row]
        return Batch([terms], {"samples": len(samples), "tokens": sum(len(each.tokens) for each in samples)}, metrics)

    def uncapped_factors(self, step_seconds: float) -> tuple[Guess, Guess]:
        """The cap leaves fewer rows, and so fewer steps in an epoch. These factors make up for those too."""
        settings, count = self._settings, len(self._training.rows)
        rows = count * uncapped_factor(settings, TRAINING_SPLIT)
        batch = min(settings.batch_size, rows)
        longer = 1.0 if settings.max_steps else max(1, settings.epochs * rows / batch) / max(1, self.steps)
        most = max(1, longer) * uncapped_factor(settings, "validation")
        return Guess.exactly(longer * batch / self._batch_size if settings.problem_cap else 1), Guess(
            1, math.sqrt(most), most
        )

    def progress(self, row: JsonObject) -> str:
        return f"loss {row['loss']:.4f}  accuracy {row['rewards/accuracy']:.2f}  margin {row['rewards/margin']:+.3f}"

    def _terms(self, part: Rows) -> tuple[list[Term], Metrics]:
        settings = self._settings
        if settings.loss == "dpo":
            return dpo_terms(part.rows, settings.beta, settings.sft_weight), {}
        kl = estimate_kl(self._policy, self._ranks, part.mismatched)
        weights = settings.desirable_weight, settings.undesirable_weight
        return kto_terms(part.rows, settings.beta, kl, *weights, settings.sft_weight), {"kl": kl}

    def _validation_rows(self, reference: StoredReference, problems: Sequence[Problem]) -> Rows:
        settings, policy = self._settings, self._policy
        whole = render(problems, policy.renderer, settings.loss, policy.max_length)
        if whole.rows:
            return reference.added_to(_part(whole, range(len(whole.rows))[: settings.validation.num_examples]))
        if whole.too_long:
            raise StageError(f"every validation row is longer than {policy.max_length} tokens. Raise dpo.max_length.")
        raise StageError(
            f"the validation split has no {'pairs' if settings.loss == 'dpo' else 'replies'}, so there is no val/loss. "
            "Give it some with task.validation, or unset dpo.validation.interval."
        )

    def _notes(self) -> Iterator[str]:
        settings, training = self._settings, self._training
        yield from settings.unused_notes()
        for note, count in self._policy.renderer.notes.items():
            yield f"In {count:,} chosen or rejected replies, {note}"
        if training.too_long:
            yield f"Left out {training.too_long:,} rows that are longer than {self._policy.max_length} tokens"
        if training.unused and settings.loss == "dpo":
            yield f"Left out {training.unused:,} rows that are no pair of different replies. Labels need dpo.loss=kto"
        elif training.unused:
            yield f"Left out {training.unused:,} rows that have no judged reply, or the same as chosen and rejected"
        good = sum(row[0].good for row in training.rows)
        if bad := len(training.rows) - good:
            ratio = good * settings.desirable_weight / (bad * settings.undesirable_weight)
            if not 1 / _LOPSIDED <= ratio <= _LOPSIDED:
                even = f"dpo.undesirable_weight={good * settings.desirable_weight / bad:.2g}"
                yield f"There are {good:,} good replies and {bad:,} bad ones. For both to count equally, set {even}"


def _part(whole: Rows, places: Sequence[int]) -> Rows:
    return Rows([whole.rows[at] for at in places], [whole.mismatched[at] for at in places if whole.mismatched])
