"""Evaluates one policy on every held-out split, and writes the stage's files."""

from pathlib import Path

from workers.data.problem import Problem, read_split
from workers.evaluation.baselines import Baseline, naive_baselines
from workers.evaluation.evaluator import Evaluation, Evaluator, open_evaluator
from workers.evaluation.formatting import metrics_line
from workers.evaluation.metrics import sampled_metrics, split_metrics, truncation_note
from workers.evaluation.predictions import KEY_PREFIXES, baseline_labels, predictions_path
from workers.evaluation.settings import EvaluationSettings
from workers.models.artifact import Artifact
from workers.stage.files import JsonObject, result_if_any, write_jsonl


def evaluate_held_out(settings: EvaluationSettings, model: Artifact | None) -> None:
    """With no trained `model`, evaluate the base model and the naive baselines."""
    splits = {name: read_split(settings.corpus, name)[: settings.problem_cap] for name in _splits(settings.corpus)}
    with open_evaluator(settings, model) as evaluator:
        baselines = {}
        if evaluator.env and model is None:
            baselines = naive_baselines(read_split(settings.corpus, "rl"), evaluator.env, evaluator.policy.renderer)
        evaluator.finish(_evaluate(settings, evaluator, splits, baselines))


def _evaluate(
    settings: EvaluationSettings, evaluator: Evaluator, splits: dict[str, list[Problem]], baselines: dict[str, Baseline]
) -> JsonObject:
    folder, samples = settings.output_dir, settings.samples if evaluator.env else 0
    evaluations = {predictions_path(folder, split): Evaluation(problems) for split, problems in splits.items()}
    for split in KEY_PREFIXES:
        if samples:
            sampled = Evaluation(splits[split][: settings.sampled_problems], samples, settings.temperature)
            evaluations[predictions_path(folder, split, "sampled")] = sampled
        for name, baseline in baselines.items():
            evaluations[predictions_path(folder, split, name)] = Evaluation(splits[split], baseline=baseline)
    rows = evaluator.evaluate(evaluations)
    for path, own in rows.items():
        write_jsonl(path, own)

    result: JsonObject = {"k": samples, "splits": {}, **{name: {} for name in baselines}}
    for split in splits:
        greedy = rows[predictions_path(folder, split)]
        metrics = split_metrics(greedy) | {"note": truncation_note(greedy, settings.reply_tokens)}
        if split not in KEY_PREFIXES:
            result["splits"][split] = metrics
        else:
            evaluator.require_scores(greedy)
            metrics |= sampled_metrics(rows.get(predictions_path(folder, split, "sampled"), []))
            result |= _prefixed(split, metrics)
            for name, label in baseline_labels(baselines).items():
                own_metrics = split_metrics(rows[predictions_path(folder, split, name)])
                result[name] |= _prefixed(split, own_metrics)
                print(f"{split}, {label}: {metrics_line(own_metrics)}")
        print(f"{split}: {metrics_line(metrics)}", flush=True)
    return result


def _splits(corpus: Path) -> list[str]:
    stored = result_if_any(corpus).get("splits", {})
    return [*KEY_PREFIXES, *(name for name in stored if name not in ("sft", "rl", *KEY_PREFIXES))]


def _prefixed(split: str, metrics: JsonObject) -> JsonObject:
    return {KEY_PREFIXES[split] + name: value for name, value in metrics.items()}
