"""What RL's steps under a budget's caps say of those of a full run.

The policy of a capped run has hardly been taught, so it replies at another length. Its rewards also seldom differ, and
a group whose rewards are equal is not trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from workers.methods.rl.objective import Graded
from workers.methods.rl.settings import RlSettings
from workers.sampling.uncapped import reply_growth
from workers.stage.work import SAME, Guess

# A backward pass takes one to two times as long as its forward pass.
_UPDATE_PASSES = 2.5
_USUAL_SHARE = 0.5


@dataclass(frozen=True)
class TimedBatch:
    seconds: float
    reply_seconds: float
    """Without the prompts. All of them, with a sampler that does not tell the two apart."""
    replies: list[tuple[int, bool]]
    trained_share: float
    """Of its groups."""

    @staticmethod
    def of(graded: Sequence[Sequence[Graded]], seconds: float, reply_seconds: float) -> "TimedBatch":
        replies = [(len(each.episode.sampled), each.episode.is_truncated) for group in graded for each in group]
        trained = sum(any(each.sample and any(each.sample.weights) for each in group) for group in graded)
        return TimedBatch(seconds, reply_seconds, replies, trained / max(1, len(graded)))


def uncapped_factors(
    settings: RlSettings, batches: Sequence[TimedBatch], step_seconds: float, taught: Sequence[int]
) -> tuple[Guess, Guess]:
    """By what a step's time would be multiplied, and a reply's."""
    growth = reply_growth(settings, [reply for batch in batches for reply in batch.replies], taught)
    steady = batches[1:] or batches
    if not steady or not (sampling := fmean(batch.seconds for batch in steady)):
        return SAME, growth
    replying, share = fmean(batch.reply_seconds for batch in steady), fmean(batch.trained_share for batch in steady)
    update = max(0.0, step_seconds - sampling)

    def work_of_update(longer: float) -> float:
        """On all groups. Replies are sampled in narrow passes, which cost about what training on them does."""
        return _UPDATE_PASSES * (sampling - replying) + replying * longer

    def factor(longer: float, trained: float) -> float:
        seconds = update * work_of_update(longer) / work_of_update(1)
        if share >= _USUAL_SHARE:
            seconds *= trained / share
        elif taught:  # So few groups are no measure of the rest, with which they would share a prefix.
            seconds = max(seconds, trained * work_of_update(longer))
        return (sampling + replying * (longer - 1) + seconds) / step_seconds

    shares = Guess(min(share, _USUAL_SHARE), max(share, _USUAL_SHARE), 1) if taught else Guess.exactly(share)
    return Guess.of(factor, growth, shares), growth
