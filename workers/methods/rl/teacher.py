"""The teacher of on-policy distillation: another model, or the policy itself with a context of its own."""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch

from workers.methods.rl.algorithm import Episode, Group
from workers.methods.rl.teacher_context import opening_with_context
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy, load_policy
from workers.models.reference import Reference
from workers.models.sample import Sample
from workers.stage.errors import StageError

if TYPE_CHECKING:  # The benchmarks use this where pydantic is not installed.
    from workers.methods.rl.settings import RlSettings

Scoring = Callable[[Sequence[Sample], float], list[torch.Tensor]]
"""The log-probabilities of each sample's targets, at a temperature."""


class Teacher:
    def __init__(self, settings: "RlSettings", policy: Policy, reference: Reference | None) -> None:
        self.model = _load(settings, policy) if settings.teacher else None
        """None if it is the policy."""
        self.logprobs: Scoring = functools.partial(logprobs_by_sample, self.model or policy)
        if reference and not self.model and settings.self_teacher == "initial":
            self.logprobs = reference.logprobs
        self._template, self._max_length = settings.teacher_context, policy.max_length
        # A tokenizer serves one thread at a time.
        self._renderer = (
            copy.deepcopy(policy.renderer) if self._template and settings.max_async_level else policy.renderer
        )

    def view(self, episode: Episode, group: Group) -> Sample | None:
        """The sampled tokens after the teacher's prompt, as far as they fit. None if it can score none of them."""
        if not self._template:
            return episode.as_sample(1.0)
        if (opening := opening_with_context(self._template, episode, group)) is None:
            return None
        prompt, own = self._renderer.prompt(opening), episode.prompt_length
        moved = (at - own + len(prompt) for at in episode.sampled)
        targets = [at for at in moved if at < self._max_length]
        return Sample(prompt + episode.tokens[own:], targets, [1.0] * len(targets)) if targets else None


def _load(settings: "RlSettings", student: Policy) -> Policy:
    teacher = load_policy(settings.model_copy(update={"model": settings.teacher}))
    theirs = teacher.renderer.tokenizer.get_vocab()
    if any(theirs.get(token) != number for token, number in student.renderer.tokenizer.get_vocab().items()):
        raise StageError(
            f"the teacher {teacher.source.id} has another vocabulary than {student.source.id}, so it cannot score "
            "its tokens. Set rl.teacher to a model of the same family."
        )
    if teacher.max_length < student.max_length:
        raise StageError(f"the teacher {teacher.source.id} takes {teacher.max_length} tokens. Lower rl.max_length.")
    return teacher
