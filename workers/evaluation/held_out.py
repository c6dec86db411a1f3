"""Evaluates one policy on every held-out split, and the naive baselines beside the base model."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from workers.chat.offering import runs_tools
from workers.chat.renderer import Renderer
from workers.data.preferences import first_of_each_kind
from workers.data.problem import Problem, read_split
from workers.envs.answers import demonstrated_answer
from workers.envs.env import Env, ScriptedEnv
from workers.envs.probe import reward_alerts
from workers.evaluation.evaluator import Baseline, Evaluation, Evaluator, open_evaluator
from workers.evaluation.formatting import metrics_line
from workers.evaluation.metrics import preference_metrics, sampled_metrics, split_metrics, truncation_note
from workers.evaluation.predictions import (
    KEY_PREFIXES,
    PREFERENCES,
    baseline_labels,
    predictions_path,
    read_predictions,
)
from workers.evaluation.preferences import length_note, with_accuracies
from workers.evaluation.settings import EvaluationSettings
from workers.models.artifact import Artifact
from workers.sampling.sampler import Completion, Request
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, result_if_any, write_jsonl


def evaluate_held_out(
    settings: EvaluationSettings, model: Artifact | None, *, is_baseline: bool = False, known: Sequence[str] = ()
) -> None:
    """With no trained `model`, evaluate the base model. `known` are alerts for the result."""
    whole = {name: read_split(settings.corpus, name) for name in _splits(settings.corpus)}
    splits = {name: problems[: settings.problem_cap] for name, problems in whole.items()}
    ranking = "validation" if splits["validation"] else "test"
    # The base model's evaluation is the first stage that has the reward, and needs no SFT.
    alerts = [*known, *(reward_alerts(settings.env, splits[ranking]) if model is None else ())]
    with open_evaluator(settings, model) as evaluator:
        baselines = {}
        if evaluator.env and is_baseline:
            baselines = _naive_baselines(read_split(settings.corpus, "rl"), evaluator.env, evaluator.policy.renderer)
        result = _evaluate(settings, evaluator, whole, baselines)
        if evaluator.env:
            # A plain reward may leave a problem out on purpose, or for every model alike.
            is_limited = not is_baseline and (settings.env.has_sessions or settings.env.judges)
            alerts += _unscored_alerts(settings, evaluator, ranking if is_limited else None)
        evaluator.finish(result | ({"alerts": alerts} if alerts else {}))


def _unscored_alerts(settings: EvaluationSettings, evaluator: Evaluator, ranking: str | None) -> Iterator[str]:
    """The policy can cause a timeout, an error or an unreadable verdict. The means then leave out its worst play."""
    for split in KEY_PREFIXES:
        rows = read_predictions(settings.output_dir, split)
        if not (errors := [row["error"] for row in rows if row["reward"] is None and not row["too_long"]]):
            continue
        words = f"{len(errors)} of {len(rows)} {split} episodes got no reward, and the means leave them out"
        if split == ranking and len(errors) > settings.max_unscored * len(rows):
            evaluator.cache.remove()  # Or the next attempt would find these failures again.
            raise StageError(
                f"{words}, so this model cannot be ranked. Mend the cause, or raise evaluate.max_unscored "
                f"({settings.max_unscored:g}). The first: {errors[0]}"
            )
        alert = f"{words}. The first: {errors[0]}"
        print(f"ALERT: {alert}", flush=True)
        yield alert


def _evaluate(
    settings: EvaluationSettings, evaluator: Evaluator, whole: dict[str, list[Problem]], baselines: dict[str, Baseline]
) -> JsonObject:
    folder, samples = settings.output_dir, settings.samples if evaluator.env else 0
    splits = {name: problems[: settings.problem_cap] for name, problems in whole.items()}
    evaluations = {
        predictions_path(folder, name): Evaluation(splits[name], uncapped=len(whole[name])) for name in whole
    }
    for split in KEY_PREFIXES:
        if samples:
            some = whole[split][: settings.sampled_problems]
            sampled = Evaluation(some[: settings.problem_cap], samples, settings.temperature, uncapped=len(some))
            evaluations[predictions_path(folder, split, "sampled")] = sampled
        for name, baseline in baselines.items():
            naive = Evaluation(splits[split], baseline=baseline, uncapped=len(whole[split]))
            evaluations[predictions_path(folder, split, name)] = naive
    for split in splits if settings.preferences else ():
        judged = first_of_each_kind(whole[split], settings.problem_cap)
        scoring = Evaluation(judged, scores_replies=True, uncapped=len(whole[split]))
        evaluations[predictions_path(folder, split, PREFERENCES)] = scoring
    rows = evaluator.evaluate(evaluations)
    rows |= {path: with_accuracies(rows[path]) for path, each in evaluations.items() if each.scores_replies}
    for path, own in rows.items():
        write_jsonl(path, own)

    result: JsonObject = {"k": samples, "splits": {}, **{name: {} for name in baselines}}
    for split in splits:
        greedy = rows[predictions_path(folder, split)]
        metrics = split_metrics(greedy) | {"note": truncation_note(greedy, settings.reply_tokens)}
        if settings.preferences:
            scored = rows[predictions_path(folder, split, PREFERENCES)]
            metrics |= preference_metrics(scored) | {"preference_note": length_note(scored)}
        if split not in KEY_PREFIXES:
            result["splits"][split] = metrics
        else:
            evaluator.require_scores(greedy)
            if any(runs_tools(row.get("conversation", [])) for row in greedy):
                result["tool_form"] = evaluator.policy.renderer.tool_form
            metrics |= sampled_metrics(rows.get(predictions_path(folder, split, "sampled"), []))
            result |= _prefixed(split, metrics)
            for name, label in baseline_labels(baselines).items():
                own_metrics = split_metrics(rows[predictions_path(folder, split, name)])
                result[name] |= _prefixed(split, own_metrics)
                print(f"{split}, {label}: {metrics_line(own_metrics)}")
        if greedy:
            print(f"{split}: {metrics_line(metrics)}", flush=True)
    return result


def _splits(corpus: Path) -> list[str]:
    stored = result_if_any(corpus).get("splits", {})
    return [*KEY_PREFIXES, *(name for name in stored if name not in ("sft", "rl", *KEY_PREFIXES))]


def _prefixed(split: str, metrics: JsonObject) -> JsonObject:
    return {KEY_PREFIXES[split] + name: value for name, value in metrics.items()}


class CannedSampler:
    """Gives one of its replies, each as likely as the next."""

    def __init__(self, replies: Sequence[str], renderer: Renderer) -> None:
        self._replies, self._renderer = replies, renderer

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        drawn = (self._renderer.reply_tokens(random.Random(request.seed).choice(self._replies)) for request in requests)
        return [Completion(tokens, [0.0] * len(tokens), "stop") for tokens in drawn]


def _naive_baselines(training: Sequence[Problem], env: Env, renderer: Renderer) -> dict[str, Baseline]:
    """Policies that never read the prompt. A model must beat them to have learned anything."""
    canned = _canned_replies(training)
    if isinstance(env, ScriptedEnv):
        return dict(env.baselines(canned))
    return {name: CannedSampler(replies, renderer) for name, replies in canned.items()}


def _canned_replies(training: Sequence[Problem]) -> dict[str, list[str]]:
    """The commonest training answer, and a random one. Each is worded as a demonstration, so its form is right."""
    counts: Counter[str] = Counter()
    replies: dict[str, str] = {}
    for problem in training:
        shown = _shown_answer(problem)
        if answer := problem.answer or shown:
            counts[answer] += 1
            replies.setdefault(answer, shown or answer)
    if not counts:
        return {}
    return {"majority": [replies[counts.most_common(1)[0][0]]], "random": list(replies.values())}


def _shown_answer(problem: Problem) -> str | None:
    if not runs_tools(problem.messages):
        return next((turn["content"] for turn in problem.demonstration if turn["role"] == "assistant"), None)
    shown: str = (demonstrated_answer(problem) or {}).get("content", "")
    return shown if (problem.answer or "") in shown else None  # An agent's log may end in a wrong answer.
