"""Rows and a loss on them. A row's weights are those at which plain cross-entropy has that loss's gradient."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from workers.methods.dpo.losses import dpo_terms
from workers.methods.dpo.rows import Judged
from workers.methods.grpo import clipped_policy_loss
from workers.methods.rl.losses import gspo
from workers.methods.rl.policy_loss import MicroBatchTokens
from workers.methods.sft import cross_entropy
from workers.models.sample import Sample
from workers.training.loss import Term


@dataclass(frozen=True)
class Work:
    """Cross-entropy."""

    temperature: float
    prompts: tuple[int, ...]
    """The length of each."""
    replies: int
    """To each prompt."""
    reply_tokens: tuple[int, int]

    def samples(self) -> list[Sample]:
        draw, samples = random.Random(0), []
        for length in self.prompts:
            prompt = draw.choices(range(1024), k=length)
            for number in range(self.replies):
                tokens = prompt + draw.choices(range(1024), k=draw.randint(*self.reply_tokens))
                targets = list(range(length, len(tokens)))
                samples.append(Sample(tokens, targets, [self._weight(number, draw)] * len(targets)))
        return samples

    def term(self, samples: Sequence[Sample]) -> Term:
        """Here and in `value`, the samples' `sampled_logprobs` are the exact ones."""
        return Term(samples, cross_entropy, self.temperature)

    def value(self, samples: Sequence[Sample]) -> float:
        return -fmean(w * logprob for s in samples for w, logprob in zip(s.weights, s.sampled_logprobs, strict=True))

    def _weight(self, number: int, draw: random.Random) -> float:
        return 1.0


class Grpo(Work):
    """At a ratio of 1."""

    def term(self, samples: Sequence[Sample]) -> Term:
        return Term(samples, clipped_policy_loss, self.temperature)

    def value(self, samples: Sequence[Sample]) -> float:
        return -fmean(weight for sample in samples for weight in sample.weights)

    def _weight(self, number: int, draw: random.Random) -> float:
        return (1 if number % 2 == 0 else -1) * draw.uniform(0.5, 1.5)


class Gspo(Grpo):
    """Every reply counts the same, so a longer one needs a larger advantage to give its tokens the same weights."""

    def term(self, samples: Sequence[Sample]) -> Term:
        mean = fmean(len(sample.targets) for sample in samples)
        scaled = [replace(each, weights=[w * len(each.targets) / mean for w in each.weights]) for each in samples]
        return Term(scaled, lambda targets: gspo(MicroBatchTokens(targets, mean), 0.2, 0.2), self.temperature)


class Dpo(Work):
    """A prompt's first reply is chosen over its second, and the reference gives every pair the same margin."""

    BETA, MARGIN = 0.1, 0.4

    def samples(self) -> list[Sample]:
        samples = super().samples()
        size = self.BETA / (1 + math.exp(self.MARGIN)) * sum(len(each.targets) for each in samples) / len(self.prompts)
        return [replace(each, weights=[size * (-1) ** at] * len(each.targets)) for at, each in enumerate(samples)]

    def term(self, samples: Sequence[Sample]) -> Term:
        rise = self.MARGIN / self.BETA / 2
        judged = [
            Judged(**vars(each), good=at % 2 == 0, reference=sum(each.sampled_logprobs) - rise * (-1) ** at)
            for at, each in enumerate(samples)
        ]
        (term,) = dpo_terms([judged[at : at + 2] for at in range(0, len(judged), 2)], self.BETA)
        return term

    def value(self, samples: Sequence[Sample]) -> float:
        return math.log1p(math.exp(-self.MARGIN))


ROWS = Work(1.0, prompts=tuple(range(8, 104, 8)), replies=1, reply_tokens=(60, 140))
# So much is shared that any device takes these as trees.
TREES = Grpo(0.8, prompts=(150, 190), replies=6, reply_tokens=(8, 32))
SEQUENCES = Gspo(0.8, prompts=(150, 190), replies=6, reply_tokens=(8, 32))
PAIRS = Dpo(1.0, prompts=(150, 190, 230), replies=2, reply_tokens=(8, 32))
# Long enough to go without an attention mask.
LONG = Work(1.0, prompts=(2000,), replies=1, reply_tokens=(560, 560))
