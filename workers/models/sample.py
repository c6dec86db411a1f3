"""The one form in which any method hands work to the learner."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Sample:
    """A token sequence. The other lists have one entry for each token that carries loss."""

    tokens: list[int]
    targets: list[int]
    """The positions in `tokens` that carry loss. Never 0: nothing predicts the first token."""
    weights: list[float]
    """What each target's loss is multiplied by: 1 in a demonstration, the advantage in RL."""
    sampled_logprobs: list[float] = field(default_factory=list)
    """Each target's log-probability under the policy that sampled it. Empty for a demonstration."""

    @property
    def context(self) -> list[int]:
        """The tokens that a model must see. Nothing from the last target on helps to predict a target."""
        return self.tokens[: self.targets[-1]]
