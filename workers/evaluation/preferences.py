"""Held-out preference accuracy: how often a model finds the preferred reply the likelier one, for a token.

It needs no reference model, so the base model, SFT and DPO are measured alike.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from workers.data.preferences import kind_of
from workers.data.problem import Problem
from workers.evaluation.predictions import Prediction, Scored
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.stage.errors import StageError

# So that a handful of comparisons cannot decide the score.
_MOST_WEIGHT = 5
_Values = NDArray[np.float64]


def score_replies(problems: Sequence[Problem], policy: Policy) -> list[Prediction]:
    """For each problem, the mean log-probability for a token of its chosen reply and of its rejected one."""
    rows: list[Prediction] = []
    replies = []
    for problem in problems:
        sides = {"chosen": problem.demonstration, "rejected": problem.rejected}
        rendered = {
            side: policy.renderer.samples_of(replace(problem, demonstration=turns), policy.max_length)
            for side, turns in sides.items()
            if turns and kind_of(problem)
        }
        too_long = any(len(sample.tokens) > policy.max_length for own in rendered.values() for sample in own)
        rows.append({"id": problem.id, "tokens": 0, "too_long": too_long, "replies": {}})
        if not too_long and all(rendered.values()):
            replies += [(rows[-1], side, samples) for side, samples in rendered.items()]
    found = iter(logprobs_by_sample(policy, [sample for _, _, samples in replies for sample in samples]))
    for row, side, samples in replies:
        tokens, summed = sum(len(each.targets) for each in samples), sum(next(found).sum().item() for _ in samples)
        if not math.isfinite(summed):
            raise StageError("non-finite loss on held-out data. If the model was trained, lower the learning rate.")
        row["replies"][side] = {"logprob": summed / tokens, "tokens": tokens}
        row["tokens"] += tokens
    return rows


def with_accuracies(rows: Sequence[Prediction]) -> list[Prediction]:
    """Gives each row its part in the split's accuracy: the values' mean is that, and their spread gives its error.

    A pair is one comparison. Single labels have no partner, so every good reply is compared with every bad one.
    """
    pairs = [row for row in rows if len(row["replies"]) == 2]
    good, bad = ([row for row in rows if list(row["replies"]) == [side]] for side in ("chosen", "rejected"))
    values: dict[str, float] = {}
    if pairs:
        chosen, rejected = (_columns([row["replies"][side] for row in pairs]) for side in ("chosen", "rejected"))
        values |= zip((row["id"] for row in pairs), _pseudo_values(_tally(chosen, rejected)), strict=True)
    if good and bad:
        chosen, rejected = (
            _columns([row["replies"]["chosen"] for row in good]),
            _columns([row["replies"]["rejected"] for row in bad]),
        )
        tallies = [_tally(one[None], rejected).sum(0) for one in chosen] + [
            _tally(chosen, one[None]).sum(0) for one in rejected
        ]
        values |= zip((row["id"] for row in (*good, *bad)), _pseudo_values(np.array(tallies), 2), strict=True)
    return [{**row, "preference_accuracy": values.get(row["id"])} for row in rows]


def length_note(rows: Sequence[Prediction]) -> str | None:
    """Where the weights cannot even out length, since the chosen reply is nearly always the longer or the shorter."""
    by_length = with_accuracies([{**row, "replies": _scored_by_length(row["replies"])} for row in rows])
    values = [value for row in by_length if (value := row["preference_accuracy"]) is not None]
    if not values or abs((longer := fmean(values)) - 0.5) < 0.005:
        return None
    return (
        f"the preferred reply is nearly always the {'longer' if longer > 0.5 else 'shorter'} one, so length alone "
        f"has a preference accuracy of {max(longer, 1 - longer):.2f}"
    )


def _scored_by_length(replies: dict[str, Scored]) -> dict[str, Scored]:
    return {side: {"logprob": own["tokens"], "tokens": own["tokens"]} for side, own in replies.items()}


def _columns(replies: Sequence[Scored]) -> _Values:
    return np.array([(reply["logprob"], reply["tokens"]) for reply in replies], dtype=np.float64)


def _tally(chosen_n2: _Values, rejected_n2: _Values) -> _Values:
    """For each comparison, and for a chosen reply that is shorter, as long and longer: its count and its win."""
    wins_n, longer_n = np.sign(chosen_n2 - rejected_n2).T
    counts_n3 = (longer_n[:, None] == np.array([-1, 0, 1])).astype(np.float64)
    return np.stack([counts_n3, counts_n3 * (wins_n[:, None] + 1) / 2], axis=1)


def _pseudo_values(tallies_n23: _Values, rows_in_a_comparison: int = 1) -> list[float]:
    """The weighted share of wins, linearised in the rows. For single labels, that is DeLong's method for an AUC."""
    shorter, _, longer = tallies_n23[:, 0].sum(0)
    weights = np.ones(3)
    if shorter and longer:
        weights[[0, 2]] = np.minimum(max(shorter, longer) / np.array([shorter, longer]), _MOST_WEIGHT)
        weights[[0, 2]] *= (shorter + longer) / (weights[0] * shorter + weights[2] * longer)
    counts_n, wins_n = (tallies_n23 @ weights).T
    accuracy = wins_n.sum() / counts_n.sum()
    return list(map(float, accuracy + rows_in_a_comparison * (wins_n - accuracy * counts_n) / counts_n.mean()))
