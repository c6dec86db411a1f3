"""Measures one policy on every held-out split, and writes the stage's files."""

from pathlib import Path
from typing import Any

from workers.data.problem import Problem, read_split
from workers.evaluation.examiner import Exam, Examiner, examining
from workers.evaluation.figures import sampled_figures, split_figures, truncation_note
from workers.evaluation.predictions import KEY_PREFIXES, predictions_path, trivial_labels
from workers.evaluation.settings import EvaluationSettings
from workers.evaluation.trivial import trivial_policies
from workers.evaluation.wording import in_a_line
from workers.stage.files import result_if_any, write_jsonl


def measure_held_out(settings: EvaluationSettings, adapter: Path | None) -> None:
    """With no adapter, the trivial policies are measured too."""
    splits = {name: read_split(settings.corpus, name)[: settings.problem_cap] for name in _splits(settings.corpus)}
    with examining(settings, adapter) as examiner:
        _measure(settings, examiner, splits, with_trivial=adapter is None)


def _measure(
    settings: EvaluationSettings, examiner: Examiner, splits: dict[str, list[Problem]], *, with_trivial: bool
) -> None:
    folder, trivial = settings.output_dir, {}
    if examiner.env and with_trivial:
        trivial = trivial_policies(read_split(settings.corpus, "rl"), examiner.env, examiner.policy.renderer)

    exams = {predictions_path(folder, split): Exam(problems) for split, problems in splits.items()}
    for split in KEY_PREFIXES:
        if examiner.env and settings.samples:
            sampled = Exam(splits[split][: settings.sampled_problems], settings.samples, settings.temperature)
            exams[predictions_path(folder, split, "sampled")] = sampled
        exams |= {predictions_path(folder, split, name): Exam(splits[split], stand_in=s) for name, s in trivial.items()}
    rows = examiner.give(exams)
    for path, own in rows.items():
        write_jsonl(path, own)

    result: dict[str, Any] = {"k": settings.samples if examiner.env else 0, "splits": {}}
    result |= {name: {} for name in trivial}
    for split in splits:
        greedy = rows[predictions_path(folder, split)]
        figures = split_figures(greedy) | {"note": truncation_note(greedy, settings.reply_tokens)}
        if split not in KEY_PREFIXES:
            result["splits"][split] = figures
        else:
            examiner.refuse_unscored(greedy)
            figures |= sampled_figures(rows.get(predictions_path(folder, split, "sampled"), []))
            result |= _prefixed(split, figures)
            for name, label in trivial_labels(trivial).items():
                own_figures = split_figures(rows[predictions_path(folder, split, name)])
                result[name] |= _prefixed(split, own_figures)
                print(f"{split}, {label}: {in_a_line(own_figures)}")
        print(f"{split}: {in_a_line(figures)}", flush=True)
    examiner.finish(result)


def _splits(corpus: Path) -> list[str]:
    stored = result_if_any(corpus).get("splits", {})
    return [*KEY_PREFIXES, *(name for name in stored if name not in ("sft", "rl", *KEY_PREFIXES))]


def _prefixed(split: str, figures: dict[str, Any]) -> dict[str, Any]:
    return {KEY_PREFIXES[split] + name: value for name, value in figures.items()}
