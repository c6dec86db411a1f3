"""Where a step's groups of episodes come from: drawing problems, sampling ahead, and choosing among the groups."""

import math
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from workers.methods.rl.actor import Actor, Groups, RolloutRequest
from workers.methods.rl.algorithm import Group
from workers.methods.rl.credit import passes
from workers.methods.rl.environments import Environment, Mixture
from workers.methods.rl.group_filters import rewards_differ
from workers.methods.rl.metrics import episode_counts, mean_reward
from workers.methods.rl.options import Buffer
from workers.methods.rl.settings import RlSettings
from workers.models.policy import Policy
from workers.sampling.episode import Limits
from workers.stage.errors import StageError
from workers.training.method import Metrics, State, batch_at
from workers.training.ranks import Ranks

Position = dict[str, tuple[int, int]]
"""For each environment, how many problems were drawn, and how many were passed, the skipped among them."""


@dataclass(frozen=True)
class Draw:
    environment: str
    index: int
    epoch: int


class ProblemStream:
    """Draws from the environments in proportion to their weights, less what the buffer skips."""

    def __init__(self, sizes: Mapping[str, int], weights: Mapping[str, float], buffer: Buffer, seed: int) -> None:
        self._sizes, self._buffer, self._seed = sizes, buffer, seed
        self._shares = {name: weights[name] / sum(weights.values()) for name in sorted(sizes)}
        self.position: Position = dict.fromkeys(sizes, (0, 0))
        self.skipped_until: dict[tuple[str, int], int] = {}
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
            if self.skipped_until.get((name, index), 0) > epoch:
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
            self.skipped_until[draw.environment, draw.index] = draw.epoch + 1 + self._buffer.skip_epochs

    def _furthest_behind(self) -> str:
        total = sum(drawn for drawn, _ in self.position.values()) + 1
        return max(self._shares, key=lambda name: self._shares[name] * total - self.position[name][0])


@dataclass(frozen=True)
class Selection:
    batch: list[Group]
    """It may hold spare groups of earlier steps too."""
    reward: float | None
    """The mean over all groups that were sampled for this step."""
    counts: dict[str, float]
    metrics: Metrics
    rejected: frozenset[int] = frozenset()
    """The places in `batch` of groups that the filter rejected. They fill it up, to be measured and not trained on."""
    cut_short: bool = False
    """Whether the resources ran out before the batch was full of groups that passed."""


@dataclass(frozen=True)
class _Round:
    """The sampling for one step, or more of it to replace what the filter rejected."""

    draws: list[Draw]
    skipped: int
    position: Position
    """Of the stream, after these draws."""
    wait: Callable[[], Groups]
    """Gives this rank's shard of the groups."""


class Rollouts:
    """Keeps the sampling ahead of training by as much as is allowed, and holds the groups that a step left over."""

    def __init__(self, settings: RlSettings, policy: Policy, ranks: Ranks, environments: Sequence[Environment]) -> None:
        self._settings, self._policy, self._ranks = settings, policy, ranks
        self._limits = Limits(settings.reply_tokens, policy.max_length)
        usable = [self._with_room(environment) for environment in environments]
        self._problems, self._env = {each.name: each.problems for each in usable}, Mixture(usable)
        sizes = {name: len(problems) for name, problems in self._problems.items()}
        weights = {name: options.weight for name, options in settings.environments.items()}
        self._stream = ProblemStream(sizes, weights, settings.buffer, settings.seed)
        self._position = dict(self._stream.position)
        self._rounds: dict[int, _Round] = {}
        self._spare: list[Group] = []
        self._filter = None if settings.filter == "none" else settings.function("filter")
        self.rows = sum(sizes.values())

    def epoch_at(self, step: int) -> int:
        """The epoch of the step's first problem."""
        return (step - 1) * self._settings.groups_in_a_round // self.rows + 1

    def select(self, actor: Actor, step: int, total_steps: int, distinct: bool) -> Selection:
        """A step's batch. Groups that pass the filter go first, or without one those whose rewards differ.

        It also starts the sampling for later steps.
        """
        settings, size, started = self._settings, self._settings.groups_in_a_batch, time.monotonic()
        for ahead in range(step, min(step + settings.max_async_level, total_steps) + 1):
            if ahead not in self._rounds:
                self._rounds[ahead] = self._begin_round(actor, ahead, total_steps, distinct)
        rounds = [self._rounds.pop(step)]
        judged = self._finish_round(rounds[0])
        while len(rounds) < settings.max_sampling_rounds and (count := self._replacements(judged)):
            if self._has_run_out(actor):
                break
            rounds.append(
                self._begin_round(actor, step, total_steps, distinct, range(len(judged), len(judged) + count))
            )
            judged += self._finish_round(rounds[-1])
        cut_short = self._replacements(judged) > 0 and self._has_run_out(actor)
        # Later steps' problems were drawn before any replacements, and a resumed run must not pass over them.
        self._position = rounds[0 if settings.max_async_level else -1].position
        waited = time.monotonic() - started
        if len(judged) > size:
            # Environments are drawn in a fixed order, so cutting the same end each time could starve one.
            random.Random(f"{settings.seed}/{step}").shuffle(judged)

        sampled = [group for group, _ in judged]
        groups, wanted = [*self._spare, *sampled], [True] * len(self._spare) + [verdict for _, verdict in judged]
        ranked = sorted(range(len(groups)), key=lambda at: not wanted[at])
        left, chosen = [groups[at] for at in ranked[size:] if wanted[at]], sorted(ranked[:size])
        # Step n trains version n - 1, so the next may use version n less the lag that is allowed.
        self._spare = [group for group in left if group.policy_version >= step - settings.max_async_level]
        batch, reward = [groups[at] for at in chosen], mean_reward([group.episodes for group in sampled])
        rejected = frozenset(place for place, at in enumerate(chosen) if self._filter and not wanted[at])
        counts = episode_counts([group.episodes for group in batch])
        counts["stale"] = (len(left) - len(self._spare)) * settings.rollouts_per_example
        counts["skipped_problems"] = sum(each.skipped for each in rounds)
        metrics = {
            "pre_filters/all/dropped_rate": (len(ranked[size:]) - len(left) + len(rejected)) / len(sampled),
            "pre_filters/all/reward": reward,
            "async_level": step - 1 - min(group.policy_version for group in batch),
            "time/wait_for_rollouts": waited,
        }
        if self._filter:
            metrics |= {"pre_filters/all/rounds": len(rounds), "pre_filters/all/filled": 1 - len(rejected) / size}
            counts["sampled_problems"] = len(sampled)
        return Selection(batch, reward, counts, metrics, rejected, cut_short)

    def state_dict(self) -> State:
        """Episodes that were sampled ahead are not in it. A resumed run samples their problems again."""
        return {"position": self._position, "resting": dict(self._stream.skipped_until)}

    def load_state_dict(self, state: State) -> None:
        self._position, self._stream.position = state["position"], dict(state["position"])
        self._stream.skipped_until = dict(state["resting"])

    def _replacements(self, judged: Sequence[tuple[Group, bool]]) -> int:
        """How many more groups should fill the batch, at the rate at which this step's have passed so far."""
        passed = sum(verdict for _, verdict in judged)
        missing = self._settings.groups_in_a_batch - len(self._spare) - passed
        if not self._filter or missing <= 0:
            return 0
        return min(self._settings.groups_in_a_round, math.ceil(missing * len(judged) / max(1, passed)))

    def _has_run_out(self, actor: Actor) -> bool:
        return any(self._ranks.all_gather([actor.resources.exhausted()]))

    def _finish_round(self, begun: _Round) -> list[tuple[Group, bool]]:
        """Its groups, each with whether it is wanted. The rank that sampled a group judges it, so that all agree."""
        own = zip(self._ranks.shard(begun.draws), begun.wait(), strict=True)
        groups = [Group(draw.environment, episodes) for draw, episodes in own]
        verdicts = [passes(self._filter, group) if self._filter else rewards_differ(group) for group in groups]
        judged = self._ranks.all_gather(list(zip(groups, verdicts, strict=True)))
        for draw, (group, _) in zip(begun.draws, judged, strict=True):
            self._stream.observe(draw, group.rewards)
        return judged

    def _begin_round(
        self, actor: Actor, step: int, total_steps: int, distinct: bool, replacing: range | None = None
    ) -> _Round:
        """`replacing` numbers the groups of a further round within their step. The trainer waits for those."""
        settings, shard = self._settings, self._ranks.shard
        places = replacing or range(settings.groups_in_a_round)
        draws, skipped = self._stream.draw(len(places))
        request = RolloutRequest(
            shard([self._problems[draw.environment][draw.index] for draw in draws]),
            shard([f"{settings.seed}/{step}/{place}" for place in places]),
            self._env,
            self._policy.renderer,
            self._limits,
            settings.rollouts_per_example,
            settings.temperature_at(step, total_steps),
            distinct=distinct,
            epoch=self.epoch_at(step),
        )
        if settings.max_async_level and not replacing:
            return _Round(draws, skipped, dict(self._stream.position), actor.submit(request).result)
        return _Round(draws, skipped, dict(self._stream.position), lambda: actor.generate(request))

    def _with_room(self, environment: Environment) -> Environment:
        limits, problems = self._limits, environment.problems
        room = limits.max_length - limits.max_tokens
        usable = [p for p in problems if len(self._policy.renderer.prompt(environment.env.start(p))) <= room]
        too_long = len(problems) - len(usable)
        why = f"no room for a reply of {limits.max_tokens} tokens within {limits.max_length}"
        if not usable:
            raise StageError(
                f"all {too_long} prompts of {environment.name} leave {why}. Raise rl.max_length or lower rl.max_tokens."
            )
        if too_long:
            print(f"Leaving out {too_long} of {len(problems)} prompts of {environment.name}: {why}", flush=True)
        return replace(environment, problems=usable)
