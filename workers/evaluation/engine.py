"""The one place where a stage that measures a model gets its policy and its sampler."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from workers.data.problem import read_split
from workers.envs.load import load_opening
from workers.evaluation.settings import GenerationSettings, ScoringSettings
from workers.models.policy import Policy, load_policy
from workers.sampling.choice import open_sampler
from workers.sampling.sampler import Request, Sampler
from workers.sampling.settings import Placement
from workers.sampling.transformers_sampler import TransformersSampler
from workers.stage.errors import StageError


def load_measured(settings: GenerationSettings, adapter: Path | None) -> Policy:
    policy = load_policy(settings)
    if adapter:
        policy.load_adapter(adapter, trainable=False)
    return policy


def open_policy(settings: GenerationSettings, adapter: Path | None) -> tuple[Policy, Sampler]:
    """For a stage that writes a few replies, which would not repay the start of an engine."""
    policy = load_measured(settings, adapter)
    return policy, TransformersSampler(policy, settings.sample_batch_size)


def placement_of(settings: ScoringSettings) -> Placement:
    return Placement(share=min(1.0, settings.gpus or 1.0))


@contextmanager
def chosen_sampler(settings: ScoringSettings, policy: Policy) -> Iterator[Callable[[], Sampler]]:
    """Gives the sampler that the settings ask for. It starts when it is first wanted, which may be never."""
    with ExitStack() as stack:
        opening = open_sampler(
            policy, settings, settings.output_dir, settings.sample_batch_size, placement=placement_of(settings)
        )
        yield functools.cache(lambda: stack.enter_context(opening))


def held_out_requests(settings: GenerationSettings, policy: Policy, count: int) -> dict[str, Request]:
    """By problem: the first openings of validation episodes that leave room for a reply."""
    requests: dict[str, Request] = {}
    opening = load_opening(settings.env)
    for problem in read_split(settings.corpus, "validation"):
        prompt = policy.renderer.prompt(opening(problem))
        if (room := policy.max_length - len(prompt)) > 0:
            requests[problem.id] = Request(prompt, min(settings.reply_tokens, room), seed=0)
        if len(requests) == min(count, settings.problem_cap or count):
            break
    if not requests:
        raise StageError(f"no validation prompt fits in {policy.max_length} tokens. Raise evaluate.max_length.")
    return requests
