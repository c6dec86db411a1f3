"""Puts problems to a policy, a batch at a time: a rollout with no update."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workers.data.problem import Message, Problem
from workers.envs.env import Reward
from workers.envs.load import load_env
from workers.envs.plugin import Resources, ScriptedEnv
from workers.evaluation.engine import chosen_sampler, load_measured, placement_of
from workers.evaluation.journal import Journal, digest
from workers.evaluation.likelihood import demonstration_losses
from workers.evaluation.predictions import Row
from workers.evaluation.settings import ScoringSettings
from workers.evaluation.trivial import CannedSampler, ScriptedPolicy
from workers.sampling.choice import sampler_used
from workers.sampling.rollout import Episode, Limits, rollout
from workers.sampling.sampler import Sampler
from workers.stage.errors import StageError
from workers.stage.files import write_result

_EPISODES_BETWEEN_SAVES = 128
# A save waits for the longest reply, while a fast sampler's batch runs empty.
_FAST_EPISODES_BETWEEN_SAVES = 1024


@dataclass(frozen=True)
class Exam:
    problems: Sequence[Problem]
    samples: int = 1
    temperature: float = 0.0
    stand_in: CannedSampler | ScriptedPolicy | None = None
    """Replies in the model's place."""


class Examiner:
    def __init__(self, settings: ScoringSettings, adapter: Path | None, resources: Resources) -> None:
        self.env = load_env(settings.env, resources) if settings.env.reward else None
        self.policy = load_measured(settings, adapter)
        self._settings, self._resources = settings, resources
        self._recipe = settings.keyed_values() | self.policy.source.fields() | {"adapter": self.policy.artifact.digest}
        self._journal = Journal(settings.output_dir, self._recipe)
        if self._journal.rows:
            print(f"Resuming with {len(self._journal.rows)} problems done", flush=True)

    def give(self, exams: dict[Path, Exam]) -> dict[Path, list[Row]]:
        """The rows of each exam, in the order of its problems. An exam goes by the file that it is meant for."""
        with chosen_sampler(self._settings, self.policy) as sampler:
            return self._give(exams, sampler)

    def _give(self, exams: dict[Path, Exam], sampler: Callable[[], Sampler]) -> dict[Path, list[Row]]:
        total, done, rows = sum(len(exam.problems) for exam in exams.values()), 0, {}
        (self._settings.output_dir / "metrics.jsonl").unlink(missing_ok=True)
        self._resources.amend_metrics()
        for path, exam in exams.items():
            name = path.relative_to(self._settings.output_dir).as_posix()
            problems = {digest([name, vars(problem)]): problem for problem in exam.problems}
            # Prompts of like length need little padding.
            waiting = sorted(problems.keys() - self._journal.rows, key=lambda key: (_length(problems[key]), key))
            done += len(problems) - len(waiting)
            size = max(1, self._episodes_between_saves() // exam.samples)
            for start in range(0, len(waiting), size):
                keys = waiting[start : start + size]
                groups = self._measure([problems[key] for key in keys], exam, sampler)
                self._keep(dict(zip(keys, groups, strict=True)))
                done += len(keys)
                self._show_progress(done, total)
            rows[path] = [row for key in problems for row in self._journal.rows[key]]
        return rows

    def _episodes_between_saves(self) -> int:
        settings, policy = self._settings, self.policy
        fast = policy.device.type == "cuda" or sampler_used(settings, policy, placement_of(settings)) != "transformers"
        # Where episodes are paid for, a kill or the end of the budget wastes all that are in play.
        if fast and not self._resources.in_use:
            return max(_FAST_EPISODES_BETWEEN_SAVES, settings.sample_batch_size or 0)
        return settings.sample_batch_size or _EPISODES_BETWEEN_SAVES

    def forget(self) -> None:
        """The next attempt starts afresh."""
        self._journal.remove()

    def refuse_unscored(self, rows: Sequence[Row]) -> None:
        if not rows or any(row.get(field) is not None for row in rows for field in ("correct", "reward", "loss")):
            return
        self.forget()  # Or the next attempt would find these failures again, whatever was mended.
        if any(row["too_long"] for row in rows):
            advice = "They are too long: raise evaluate.max_length."
        else:
            advice = f"Mend the reward: {rows[0]['error']}" if self.env else "They have no replies: set task.reward."
        raise StageError(f"none of {len(rows)} held-out problems could be scored. {advice}")

    def finish(self, figures: dict[str, Any]) -> None:
        about = self.policy.source.fields() | {"device": self.policy.device.type}
        about["sampler"] = sampler_used(self._settings, self.policy, placement_of(self._settings)) if self.env else None
        write_result(self._settings.output_dir, about | figures | self._resources.result() | {"recipe": self._recipe})
        self._journal.remove()

    def _keep(self, groups: dict[str, list[Row]]) -> None:
        aborted = self._resources.aborted
        whole = {key: rows for key, rows in groups.items() if not any(aborted(row.get("error")) for row in rows)}
        self._journal.add(whole)
        if len(whole) < len(groups):
            raise StageError(self._resources.exhausted_message())

    def _measure(self, problems: list[Problem], exam: Exam, sampler: Callable[[], Sampler]) -> list[list[Row]]:
        if self.env is None:
            return [[row] for row in demonstration_losses(problems, self.policy)]
        if isinstance(exam.stand_in, ScriptedPolicy):
            assert isinstance(self.env, ScriptedEnv)
            scripts = [exam.stand_in.actions(f"{self._settings.seed}/{problem.id}") for problem in problems]
            played = self.env.play(problems, scripts)
            return [[_row(problem, *own)] for problem, own in zip(problems, played, strict=True)]
        groups = rollout(
            problems,
            self.env,
            exam.stand_in or sampler(),
            self.policy.renderer,
            Limits(self._settings.reply_tokens, self.policy.max_length),
            seeds=[f"{self._settings.seed}/{problem.id}" for problem in problems],
            group_size=exam.samples,
            temperature=exam.temperature,
        )
        return [[_prediction(episode) for episode in group] for group in groups]

    def _show_progress(self, done: int, total: int) -> None:
        print(f"{done}/{total} problems", flush=True)
        with (self._settings.output_dir / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": done, "total_steps": total} | self._resources.metrics()) + "\n")


@contextmanager
def examining(settings: ScoringSettings, adapter: Path | None) -> Iterator[Examiner]:
    with settings.open_resources(settings.output_dir) as resources:
        yield Examiner(settings, adapter, resources)


def _length(problem: Problem) -> int:
    return sum(len(str(message.get("content"))) for message in problem.messages)


def _prediction(episode: Episode) -> Row:
    row = _row(episode.problem, episode.conversation, episode.reward)
    return row | {
        "reply": row["reply"] if episode.replies else None,
        "stop_reason": episode.stop_reason,
        "truncated": episode.is_truncated,
        "too_long": episode.stop_reason == "max_length",
        "tokens": len(episode.sampled),
    }


def _row(problem: Problem, conversation: list[Message], reward: Reward) -> Row:
    """Of an episode that was played in words, where no limit on tokens applies."""
    last = next((message["content"] for message in reversed(conversation) if message["role"] == "assistant"), None)
    return {
        "id": problem.id,
        "reply": last if reward.answer is None else reward.answer,
        "answer": problem.answer,
        "correct": reward.correct,
        "reward": reward.value,
        "valid": reward.valid,
        "parts": reward.parts,
        "error": reward.error,
        "stop_reason": "stop",
        "truncated": False,
        "too_long": False,
        "tokens": 0,
        "conversation": conversation,
    }
