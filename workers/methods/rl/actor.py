"""Samples episodes with the newest weights that it was given: at once, or in a thread while the trainer works."""

import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from workers.chat.renderer import Renderer
from workers.data.problem import Problem
from workers.envs.env import Env
from workers.envs.registry import Resources
from workers.methods.rl.settings import RlSettings
from workers.models.policy import Policy
from workers.models.snapshots import TrainedWeights, snapshot
from workers.sampling.choice import SamplerChoice
from workers.sampling.episode import Episode, Limits
from workers.sampling.rollout import rollout
from workers.sampling.settings import Placement
from workers.sampling.transformers_sampler import pace_of
from workers.sampling.uncapped import Pace
from workers.training.ranks import Ranks

Groups = list[list[Episode]]


@dataclass(frozen=True)
class RolloutRequest:
    problems: Sequence[Problem]
    seeds: Sequence[str]
    env: Env
    renderer: Renderer
    limits: Limits
    group_size: int
    temperature: float
    distinct: bool = False
    epoch: int = 1
    """To which its use of resources is charged."""


class Actor:
    def __init__(self, settings: RlSettings, policy: Policy, ranks: Ranks, resources: Resources) -> None:
        self._settings, self._policy, self.resources = settings, policy, resources
        self._max_inflight = settings.max_inflight_rollouts and settings.max_inflight_rollouts // ranks.world_size
        placement = Placement(settings.engine_gpus(ranks.rank), policy.gpu_share)
        self.choice = SamplerChoice(policy, settings, placement)
        # Samplers, tokenizers and users' rewards all serve one caller at a time.
        self._lock = threading.Lock()
        self._waiting: queue.SimpleQueue[tuple[RolloutRequest, Future[Groups]] | None] = queue.SimpleQueue()
        # A daemon, so that a reward which hangs cannot keep a stopped stage alive.
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._stopped = False
        self.begun_in_budget = 0
        """How many submitted requests were begun before the resources ran out."""

    @contextmanager
    def running(self, version: int) -> Iterator[None]:
        """Opens the sampler with the policy's weights, which are those of `version`."""
        settings, self._loaded = self._settings, version
        self._newest: tuple[int, TrainedWeights] = version, {}
        runs_ahead = settings.max_async_level > 0
        opening = self.choice.open(settings.output_dir, settings.sample_batch_size, beside_training=runs_ahead)
        try:
            with opening as self._sampler:
                try:
                    yield
                finally:
                    self.stop()
        finally:
            if self._thread.is_alive():
                self._thread.join(10)  # Only now: closing the sampler is what ends a long generation.

    @property
    def pace(self) -> Pace | None:
        """None if the sampler keeps none, or works while the trainer does."""
        return None if self._settings.max_async_level else pace_of(self._sampler)

    def update_weights(self, version: int) -> None:
        """Offer the policy's weights. Episodes that are under way finish with those that they started with."""
        if version != self._newest[0]:
            self._newest = version, snapshot(self._policy) if self._sampler.has_own_weights else {}

    def generate(self, request: RolloutRequest) -> Groups:
        at_once = max(1, self._max_inflight // request.group_size if self._max_inflight else len(request.problems))
        groups: Groups = []
        for start in range(0, len(request.problems), at_once):
            with self._lock:
                groups += self._generate_part(request, slice(start, start + at_once))
        return groups

    def submit(self, request: RolloutRequest) -> Future[Groups]:
        """Generate it in the background, after all that was submitted before."""
        if self._thread.ident is None:
            self._thread.start()
        future: Future[Groups] = Future()
        self._waiting.put((request, future))
        return future

    def stop(self) -> None:
        self._stopped = True
        self._waiting.put(None)

    def _generate_part(self, request: RolloutRequest, part: slice) -> Groups:
        if self._stopped:
            raise CancelledError
        version, weights = self._newest
        if version != self._loaded and self._sampler.has_own_weights:
            self._sampler.load(weights)
            self._loaded = version
        self.resources.epoch = request.epoch
        groups = rollout(
            request.problems[part],
            request.env,
            self._sampler,
            request.renderer,
            request.limits,
            seeds=request.seeds[part],
            group_size=request.group_size,
            temperature=request.temperature,
            distinct=request.distinct,
        )
        for group in groups:
            for episode in group:
                episode.policy_version = version
        return groups

    def _serve(self) -> None:
        if self._policy.device.type == "cuda":
            torch.cuda.set_device(self._policy.device)  # Each thread has its own.
        for request, future in iter(self._waiting.get, None):
            try:
                self.begun_in_budget += not self.resources.exhausted()
                future.set_result(self.generate(request))
            except BaseException as error:  # The trainer raises it when it asks for these episodes.
                future.set_exception(error)
