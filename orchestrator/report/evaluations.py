"""What evaluations found: scores with their intervals, and replies before and after training."""

import contextlib
import json
from collections.abc import Iterator
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from orchestrator.formatting import finite, number, text
from orchestrator.records import Json, StageRow
from orchestrator.report.blocks import Block, Cell, Fact, Note, Sample, Table
from orchestrator.report.transcripts import context_of, opening_of, steps_of
from orchestrator.store.metrics import value_at

# The first of these that any stage has is used. Only validation data may steer a choice, so it comes first.
_FILES = ("predictions/validation.jsonl", "predictions/test.jsonl", "samples.jsonl")
_LABELS = {
    "baselines": "base model",
    "evaluate_sft": "after SFT",
    "check_sft": "after SFT",
    "evaluate": "final model",
    "check_rl": "after RL",
    "check_dpo": "after DPO",
}
_TRIVIAL_POLICIES = ("majority", "random")
_MOST_BYTES = 8 << 20
_MOST_SAMPLES = 6


class Score(NamedTuple):
    value: float
    interval: tuple[float, float] | None = None
    trials: int = 0
    """How many it is the mean of. The interval is then one standard deviation to each side."""


def score_at(result: Any, key: str) -> Score | None:
    """The interval of the metric `KEY` is the pair under `KEY_interval`."""
    if (value := finite(value_at(result, key))) is None:
        return None
    ends = value_at(result, f"{key}_interval")
    if isinstance(ends, list) and len(ends) == 2 and None not in map(finite, ends) and ends[0] <= ends[1]:
        return Score(value, (ends[0], ends[1]))
    return Score(value)


def caveat_of(result: Json | None, key: str) -> str:
    """What an evaluation says must be read with its score."""
    name = "preference_note" if key.endswith("preference_accuracy") else "note"
    note = (result or {}).get("validation_" * key.startswith("validation_") + name)
    return text(note, 400) if isinstance(note, str) else ""


def score_cells(scores: list[Score | None]) -> list[Cell]:
    """One column, whose bars share a scale and whose numbers line up."""
    ends = [end for score in scores if score for end in (score.value, *(score.interval or ()))]
    low, high = min(ends, default=0), max(ends, default=0)

    values = {score.value for score in scores if score}
    decimals = 3 if len({round(value, 3) for value in values}) == len(values) else 4
    alike = 0.1 <= max(abs(low), abs(high)) < 10 and all(value == 0 or abs(value) >= 0.01 for value in values)

    def written(value: float) -> str:
        return f"{value:.{decimals}f}" if alike else number(value)

    def cell(score: Score) -> Cell:
        left, right = score.interval or (score.value, score.value)
        places = [round(100 * (x - low) / (high - low), 1) for x in (left, score.value, right) if low < high]
        bar = (places[0], places[1], places[2]) if places else None
        detail = f"[{written(left)}, {written(right)}]" if score.interval else ""
        if score.trials:
            detail = (f"± {written((right - left) / 2)}, " if score.interval else "") + f"n = {score.trials}"
        return Cell(written(score.value), score.value, "score", detail, bar)

    return [cell(score) if score else Cell("") for score in scores]


def before_and_after(stages: dict[str, StageRow], metric_key: str) -> list[Block]:
    """One trial's scores and replies, in the order of training. A user's stages keep their order in the manifest."""
    order = {"baselines": -2, "evaluate_sft": -1, "check_sft": -1}
    stages = dict(sorted(stages.items(), key=lambda pair: order.get(pair[0], 0)))
    if _is_copy(stages):
        del stages["evaluate"]
    return [*_policies(stages, metric_key), *_samples(stages)]


def _is_copy(stages: dict[str, StageRow]) -> bool:
    """Without RL or DPO, the final model is SFT's, and `evaluate` holds the same replies as `evaluate_sft`."""
    if stages.keys() & {"rl", "dpo"} or not stages.keys() >= {"evaluate", "evaluate_sft"}:
        return False
    final, earlier = (stages[name]["result"] or {} for name in ("evaluate", "evaluate_sft"))
    return bool(final.get("recipe", final) == earlier.get("recipe", earlier))


def _label(stage: str) -> str:
    return _LABELS.get(stage, stage)


def _policies(stages: dict[str, StageRow], metric_key: str) -> list[Block]:
    """Each stage that measured the ranking's metric, and the same metric on the test split."""
    baselines = (stages["baselines"]["result"] if "baselines" in stages else None) or {}
    results = {f"{name} answer": baselines.get(name) for name in _TRIVIAL_POLICIES}
    results |= {_label(name): stage["result"] for name, stage in stages.items()}
    measured = {name: result for name, result in results.items() if result and score_at(result, metric_key)}
    if len(measured) < 2:
        return []
    keys = {metric_key: metric_key}
    if (on_test := metric_key.removeprefix("validation_")) != metric_key:
        keys = {f"validation {on_test}": metric_key, f"test {on_test}": on_test}
    columns = [score_cells([score_at(result, key) for result in measured.values()]) for key in keys.values()]
    caveats = {name: caveat for name, result in measured.items() if (caveat := caveat_of(result, metric_key))}
    names = [Cell(name + "*" * (name in caveats), style="text") for name in measured]
    table = Table(["policy", *keys], [list(row) for row in zip(names, *columns, strict=True)])
    return [table, *(Note(f"* {name}: {caveat}") for name, caveat in caveats.items())]


def _samples(stages: dict[str, StageRow]) -> list[Block]:
    folders = {name: Path(stage["path"]) for name, stage in stages.items() if stage["state"] == "ok" and stage["path"]}
    for file in _FILES:
        replies = {name: rows for name, folder in folders.items() if (rows := dict(_replies(folder / file)))}
        first = next(iter(replies.values()), {})
        if problems := [problem for problem in first if all(problem in rows for rows in replies.values())]:
            with contextlib.suppress(RecursionError):
                return _compared(replies, problems, file)
    return []


def _compared(replies: dict[str, dict[str, Json]], problems: list[str], file: str) -> list[Block]:
    """The choice is by rule, and shows losses as readily as gains."""
    names = list(replies)
    kinds: dict[str, list[str]] = {"better": [], "worse": [], "the same": [], "not scored": []}
    for problem in problems:
        before, after = (_score(replies[name][problem]) for name in (names[-2:][0], names[-1]))
        if before is None or after is None:
            kinds["not scored"].append(problem)
        else:
            kinds["better" if after > before else "worse" if after < before else "the same"].append(problem)
    shown = list(islice(filter(None, chain.from_iterable(zip_longest(*kinds.values()))), _MOST_SAMPLES))
    words = f"The first {len(shown)} of {len(problems):,} prompts in {file}."
    if names[1:] and len(kinds["not scored"]) < len(problems):
        counts = ", ".join(f"{len(own):,} {kind}" for kind, own in kinds.items() if own)
        words = (
            f"From “{_label(names[-2])}” to “{_label(names[-1])}”, over {len(problems):,} prompts in {file}: "
            f"{counts}. These are the first of each kind."
        )
    return [Note(words), *(_sample({name: replies[name][problem] for name in names}) for problem in shown)]


def _replies(path: Path) -> Iterator[tuple[str, Json]]:
    lines = []
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                lines = file.read(_MOST_BYTES).splitlines()
    for line in lines:
        with contextlib.suppress(ValueError, RecursionError):
            row = json.loads(line)
            if isinstance(row, dict) and isinstance(row.get("reply"), str):
                yield json.dumps(row.get("id", row.get("prompt"))), row


def _score(row: Json) -> float | None:
    return row["correct"] if isinstance(row.get("correct"), bool) else finite(row.get("reward"))


def _sample(rows: dict[str, Json]) -> Sample:
    last = list(rows.values())[-1]
    messages = opening_of(last)
    prompt = messages[-1].get("content") if messages else last.get("prompt", last.get("id", ""))
    answer = "" if last.get("answer") is None else text(last["answer"], 300)
    replies = [(_reply(stage, row), steps_of(row)) for stage, row in rows.items()]
    return Sample(context_of(messages), text(prompt), answer, replies)


def _reply(stage: str, row: Json) -> Fact:
    verdict, tone = ("right", "good") if row.get("correct") is True else ("wrong", "bad")
    if not isinstance(row.get("correct"), bool):
        verdict = tone = ""
    reward = "" if finite(row.get("reward")) is None else f"{row['reward']:.3g}"
    facts = [verdict, reward and f"reward {reward}", "cut off" if row.get("truncated") is True else ""]
    return Fact(_label(stage), text(row["reply"].rstrip()), " · ".join(filter(None, facts)), tone)
