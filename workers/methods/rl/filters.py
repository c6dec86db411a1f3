"""Signs that a policy is falling apart, read off an episode's tokens and log-probabilities."""

import itertools
import math

from workers.sampling.rollout import Episode

_NEAR_CERTAIN = math.log(0.99)


def is_gibberish(episode: Episode, vocabulary: int) -> bool:
    """Whether it drew a rare token that the policy itself thought far less likely than chance."""
    # A tokenizer numbers its tokens from common to rare.
    rare, unlikely = min(100_000, vocabulary // 2), -math.log(vocabulary) - 2
    drawn = zip(episode.sampled, episode.logprobs, strict=True)
    return any(episode.tokens[at] > rare and logprob < unlikely for at, logprob in drawn)


def is_repetition(episode: Episode, run: int) -> bool:
    """Whether a reply has `run` near-certain tokens in a row."""
    return any(
        certain and len(list(tokens)) >= run
        for reply in episode.replies
        for certain, tokens in itertools.groupby(reply.logprobs, lambda logprob: logprob > _NEAR_CERTAIN)
    )


def repetition_run(max_tokens: int) -> int:
    """A run that fits in a reply, or the filter could never fire."""
    return min(128, math.ceil(0.75 * max_tokens))
