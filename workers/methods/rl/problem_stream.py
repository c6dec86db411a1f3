"""Which problems come next: environments in proportion to their weights, less what the buffer skips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from workers.methods.rl.options import Buffer
from workers.training.order import batch_at

Position = dict[str, tuple[int, int]]
"""For each environment, how many problems were drawn, and how many were passed, the skipped among them."""


@dataclass(frozen=True)
class Draw:
    environment: str
    index: int
    epoch: int


class ProblemStream:
    def __init__(self, sizes: Mapping[str, int], weights: Mapping[str, float], buffer: Buffer, seed: int) -> None:
        self._sizes, self._buffer, self._seed = sizes, buffer, seed
        self._shares = {name: weights[name] / sum(weights.values()) for name in sorted(sizes)}
        self.position: Position = dict.fromkeys(sizes, (0, 0))
        self.resting: dict[tuple[str, int], int] = {}
        """For each skipped problem, the epoch in which it returns."""

    def draw(self, count: int) -> tuple[list[Draw], int]:
        """The next problems, and how many were skipped on the way."""
        draws: list[Draw] = []
        skipped = 0
        while len(draws) < count:
            name = self._furthest_behind()
            drawn, passed = self.position[name]
            (index,) = batch_at(range(self._sizes[name]), 1, self._seed, passed + 1)
            epoch = passed // self._sizes[name]
            if self.resting.get((name, index), 0) > epoch:
                skipped += 1
                self.position[name] = drawn, passed + 1
            else:
                draws.append(Draw(name, index, epoch))
                self.position[name] = drawn + 1, passed + 1
        return draws, skipped

    def observe(self, draw: Draw, rewards: Sequence[float]) -> None:
        """A skipped problem returns in the end: the policy may have become able to solve it, or have forgotten."""
        easy, hard = self._buffer.easy_threshold, self._buffer.hard_threshold
        if len(rewards) < 2:
            return
        if (easy is not None and min(rewards) >= easy) or (hard is not None and max(rewards) <= hard):
            self.resting[draw.environment, draw.index] = draw.epoch + 1 + self._buffer.skip_epochs

    def _furthest_behind(self) -> str:
        total = sum(drawn for drawn, _ in self.position.values()) + 1
        return max(self._shares, key=lambda name: self._shares[name] * total - self.position[name][0])
