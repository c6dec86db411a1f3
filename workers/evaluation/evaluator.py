"""Runs a policy on problems, a batch at a time: a rollout with no update, which resumes after a kill."""

import functools
import json
import math
import random
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from workers.data.problem import Problem
from workers.envs.env import Script, ScriptedEnv
from workers.envs.judge.settings import JUDGE
from workers.envs.load import load_env
from workers.evaluation.predictions import Prediction
from workers.evaluation.preferences import score_replies
from workers.evaluation.row_cache import RowCache, digest
from workers.evaluation.settings import GenerationSettings, ScoringSettings
from workers.evaluation.workload import Sampled, sampling_work, taught_lengths, timing
from workers.models.artifact import Artifact
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy, load_policy, load_trained
from workers.sampling.choice import SamplerChoice
from workers.sampling.episode import Episode, Limits
from workers.sampling.rollout import rollout
from workers.sampling.sampler import Sampler
from workers.sampling.settings import Placement
from workers.sampling.transformers_sampler import pace_of
from workers.sampling.uncapped import Pace
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, write_result
from workers.stage.work import report_work

# A save waits for the longest reply, while the sampler's batch runs empty. So cheaper episodes are saved more seldom.
_EPISODES_BETWEEN_SAVES, _FAST_EPISODES_BETWEEN_SAVES = 128, 1024
_REPLY_TOKENS_BETWEEN_SAVES = 4096

Baseline = Sampler | list[Script]
"""What replies in the model's place: a sampler, or scripts, of which each episode follows one at random."""


@dataclass(frozen=True)
class Evaluation:
    problems: Sequence[Problem]
    samples: int = 1
    temperature: float = 0.0
    baseline: Baseline | None = None
    scores_replies: bool = False
    """Whether the problems' own chosen and rejected replies are scored, and none is sampled."""
    uncapped: float | None = None
    """How many problems it would have without the budget's cap. Unset, as many."""


def load_evaluated(settings: GenerationSettings, model: Artifact | None) -> Policy:
    """The one place where an evaluation loads weights. With no trained `model`, it is the base model."""
    return load_trained(settings, model) if model else load_policy(settings)


class Evaluator:
    def __init__(self, settings: ScoringSettings, model: Artifact | None, stack: ExitStack) -> None:
        """`stack` closes what the evaluator opens: the environment's resources, and the sampler."""
        resources = stack.enter_context(settings.open_resources(settings.output_dir))
        self.env = load_env(settings.env, resources) if settings.env.reward else None
        self.policy = load_evaluated(settings, model)
        self._settings, self._resources, self._stack = settings, resources, stack
        self._choice = SamplerChoice(self.policy, settings, Placement(share=self.policy.gpu_share))
        self._recipe = settings.keyed_values() | self.policy.source.fields() | {"adapter": self.policy.artifact.digest}
        self.cache = RowCache[Prediction](settings.output_dir, self._recipe)
        self._model, self._taught = model, list[int]()
        self._played: list[Sampled] = []
        self._pace: Pace | None = None
        if self.cache.rows:
            print(f"Resuming with {len(self.cache.rows)} problems done", flush=True)

    def evaluate(self, evaluations: dict[Path, Evaluation]) -> dict[Path, list[Prediction]]:
        """The predictions of each, in the order of its problems. An evaluation's key is the file meant for them."""
        folder, cache = self._settings.output_dir, self.cache
        keyed = {
            path: {digest([path.relative_to(folder).as_posix(), each.as_row()]): each for each in evaluation.problems}
            for path, evaluation in evaluations.items()
        }
        total, done = sum(len(evaluation.problems) for evaluation in evaluations.values()), 0
        (folder / "metrics.jsonl").unlink(missing_ok=True)
        self._resources.amend_metrics()
        for paths in self._played_together(evaluations):
            evaluation = evaluations[paths[0]]
            problems = {key: problem for path in paths for key, problem in keyed[path].items()}
            # Prompts of like length need little padding.
            waiting = sorted(problems.keys() - cache.rows, key=lambda key: (_length(problems[key]), key))
            done += len(problems) - len(waiting)
            size = max(1, self._episodes_between_saves() // evaluation.samples)
            samples = bool(waiting and self.env and evaluation.baseline is None and not evaluation.scores_replies)
            if samples:  # An engine's start is no part of the time that grows with the problems.
                self._pace = pace_of(self._sampler)
                self._taught = taught_lengths(self._settings, self._model, [*problems.values()], self.policy.renderer)
            with timing(self._pace) as timed:
                for start in range(0, len(waiting), size):
                    keys = waiting[start : start + size]
                    groups = self._predict([problems[key] for key in keys], evaluation)
                    self._save(dict(zip(keys, groups, strict=True)))
                    done += len(keys)
                    self._show_progress(done, total)
            replies = [(row["tokens"], row["truncated"]) for key in waiting if samples for row in cache.rows[key]]
            uncapped = sum(evaluations[path].uncapped or len(keyed[path]) for path in paths)
            name = paths[0].relative_to(folder).as_posix()
            self._played.append(Sampled(name, timed, len(waiting), len(problems), uncapped, size, replies))
        return {path: [row for key in problems for row in cache.rows[key]] for path, problems in keyed.items()}

    def require_scores(self, rows: Sequence[Prediction]) -> None:
        """Fail if not one of the rows could be scored."""
        check, replied = self._settings.env.check, [row for row in rows if row.get("reward") is not None]
        if check and check.use == JUDGE and replied and all(row["correct"] is None for row in replied):
            self.cache.remove()
            raise StageError(
                f"task.check gave no verdict on any of {len(replied)} held-out replies. calls.jsonl says why."
            )
        # With a judge, trials may be ranked by the reward, so verdicts from the answers alone will not do.
        fields = ("reward",) if self._settings.env.judges else ("correct", "reward", "loss")
        if not rows or any(row.get(field) is not None for row in rows for field in fields):
            return
        self.cache.remove()  # Or the next attempt would find these failures again, whatever was mended.
        if any(row["too_long"] for row in rows):
            advice = "They are too long: raise evaluate.max_length."
        else:
            advice = f"Mend the reward: {rows[0]['error']}" if self.env else "They have no replies: set task.reward."
        raise StageError(f"none of {len(rows)} held-out problems could be scored. {advice}")

    def finish(self, metrics: JsonObject, *, shortened: bool = False) -> None:
        """Write the stage's result. `shortened`: the budget's cap leaves later stages less to work on."""
        about = self.policy.source.fields() | {"device": self.policy.device.type}
        about["sampler"] = self._choice.name if self.env else None
        write_result(self._settings.output_dir, about | metrics | self._resources.result() | {"recipe": self._recipe})
        if all(group.done or not group.total for group in self._played):  # Or only an earlier attempt knew the time.
            report_work(sampling_work(self._settings, self._played, self._pace, self._taught), shortened=shortened)
        self.cache.remove()

    @functools.cached_property
    def _sampler(self) -> Sampler:
        """It starts when it is first wanted, which may be never."""
        return self._stack.enter_context(self._choice.open(self._settings.output_dir, self._settings.sample_batch_size))

    def _played_together(self, evaluations: dict[Path, Evaluation]) -> list[list[Path]]:
        """Splits that are played alike share batches. Paid ones do not: a budget should finish one before the next."""
        alike: dict[object, list[Path]] = {}
        for path, each in evaluations.items():
            kind = path if self._resources.pays else (each.samples, each.temperature, id(each.baseline))
            alike.setdefault((kind, each.scores_replies), []).append(path)
        return list(alike.values())

    def _episodes_between_saves(self) -> int:
        settings = self._settings
        # Where episodes are paid for, a kill or the end of the budget wastes all that are in play.
        if self._resources.pays:
            return settings.sample_batch_size or _EPISODES_BETWEEN_SAVES
        if self.policy.device.type == "cuda" or self._choice.name != "transformers":
            return max(_FAST_EPISODES_BETWEEN_SAVES, settings.sample_batch_size or 0)
        short = min(_FAST_EPISODES_BETWEEN_SAVES, _REPLY_TOKENS_BETWEEN_SAVES // settings.reply_tokens)
        return settings.sample_batch_size or max(_EPISODES_BETWEEN_SAVES, short)

    def _predict(self, problems: list[Problem], evaluation: Evaluation) -> list[list[Prediction]]:
        if evaluation.scores_replies:
            return [[row] for row in score_replies(problems, self.policy)]
        if self.env is None:
            return [[row] for row in _demonstration_losses(problems, self.policy)]
        seeds = [f"{self._settings.seed}/{problem.id}" for problem in problems]
        if isinstance(evaluation.baseline, list):
            assert isinstance(self.env, ScriptedEnv)
            played = self.env.play(problems, [random.Random(seed).choice(evaluation.baseline) for seed in seeds])
            return [
                [_prediction(Episode(problem, conversation, tokens=[], rng=random.Random(), reward=reward))]
                for problem, (conversation, reward) in zip(problems, played, strict=True)
            ]
        groups = rollout(
            problems,
            self.env,
            evaluation.baseline or self._sampler,
            self.policy.renderer,
            Limits(self._settings.reply_tokens, self.policy.max_length),
            seeds=seeds,
            group_size=evaluation.samples,
            temperature=evaluation.temperature,
        )
        return [[_prediction(episode) for episode in group] for group in groups]

    def _save(self, groups: dict[str, list[Prediction]]) -> None:
        aborted = self._resources.aborted
        whole = {key: rows for key, rows in groups.items() if not any(aborted(row.get("error")) for row in rows)}
        self.cache.add(whole)
        if len(whole) < len(groups):
            raise StageError(self._resources.exhausted_message())

    def _show_progress(self, done: int, total: int) -> None:
        print(f"{done}/{total} problems", flush=True)
        with (self._settings.output_dir / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": done, "total_steps": total} | self._resources.metrics()) + "\n")


@contextmanager
def open_evaluator(settings: ScoringSettings, model: Artifact | None) -> Iterator[Evaluator]:
    with ExitStack() as stack:
        if settings.env.has_sessions and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, _unwind))
        yield Evaluator(settings, model, stack)


def _unwind(number: int, frame: object) -> None:
    """Python's default would end the process at once, and leave episodes open. A second signal must not either."""
    signal.signal(number, lambda *_: None)
    sys.exit(128 + number)


def _length(problem: Problem) -> int:
    return sum(len(str(message.get("content"))) for message in problem.messages)


def _prediction(episode: Episode) -> Prediction:
    reward, conversation = episode.reward, episode.conversation
    last = next((message["content"] for message in reversed(conversation) if message["role"] == "assistant"), None)
    has_replied = episode.replies or episode.stop_reason == "stop"  # A script's replies are text, and not sampled.
    return {
        "id": episode.problem.id,
        "reply": (last if reward.answer is None else reward.answer) if has_replied else None,
        "answer": episode.problem.answer,
        "correct": reward.correct,
        "reward": reward.value,
        "valid": reward.valid,
        "parts": reward.parts,
        "error": reward.error,
        "stop_reason": episode.stop_reason,
        "truncated": episode.is_truncated,
        "too_long": episode.stop_reason == "max_length",
        "tokens": len(episode.sampled),
        "conversation": conversation,
    }


def _demonstration_losses(problems: Sequence[Problem], policy: Policy) -> list[Prediction]:
    """For each problem, the mean loss over the tokens of its replies. None for one that is too long or has none."""
    rendered = [policy.renderer.samples_of(problem, policy.max_length) for problem in problems]
    too_long = [any(len(sample.tokens) > policy.max_length for sample in samples) for samples in rendered]
    kept = [[] if long else samples for samples, long in zip(rendered, too_long, strict=True)]
    scored = [sample for samples in kept for sample in samples]
    logprobs = logprobs_by_sample(policy, scored)
    summed = {id(sample): -own.sum().item() for sample, own in zip(scored, logprobs, strict=True)}
    if not all(map(math.isfinite, summed.values())):
        raise StageError("non-finite loss on held-out data. If the model was trained, lower the learning rate.")
    rows: list[Prediction] = []
    for problem, samples, long in zip(problems, kept, too_long, strict=True):
        tokens = sum(len(sample.targets) for sample in samples)
        loss = sum(summed[id(sample)] for sample in samples) / tokens if tokens else None
        rows.append({"id": problem.id, "loss": loss, "tokens": tokens, "too_long": long})
    return rows
