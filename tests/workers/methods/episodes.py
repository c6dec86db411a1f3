"""Episodes and micro-batches for the tests of RL, and what they read of a run."""

import random
import re

import torch
from safetensors.torch import load_file

from tests.orchestrator.harness import REPOSITORY
from workers.data.problem import Problem
from workers.envs.env import Env, Reward
from workers.methods.rl.algorithm import Group
from workers.models.sample import Sample
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.loss import Targets


class Retry(Env):
    """Episodes of one, two and three turns in turn, which get the rewards in order of their ending."""

    concurrency = 1

    def __init__(self, rewards):
        self.rewards, self.begun = iter(rewards), 0

    def step(self, problem, conversation):
        if len(conversation) == 2:
            conversation[0]["turns"], self.begun = 1 + self.begun % 3, self.begun + 1
        if len(conversation) < 2 * conversation[0]["turns"]:
            return [{"role": "user", "content": f"Wrong {len(conversation) // 2}"}]
        return Reward(next(self.rewards))


def played(policy, rewards=(1, 0, 0.3, 0, 2, 1, 0, 0.5), temperature=1.0, noise=0.0):
    """Two groups of four, whose sampler's log-probabilities are off by up to `noise`."""
    problems = [
        Problem(text, [{"role": "user", "content": text}], "42", info={"hint": "even"}) for text in ("Go", "Sum")
    ]
    how = {"seeds": ["0", "1"], "group_size": 4, "temperature": temperature}
    groups = rollout(problems, Retry(rewards), TransformersSampler(policy), policy.renderer, Limits(4, 500), **how)
    draw = random.Random(0)
    for episode in (episode for group in groups for episode in group):
        episode.logprobs = [logprob + draw.uniform(-noise, noise) for logprob in episode.logprobs]
    return [Group("train", episodes) for episodes in groups]


def targets_of(logprobs, advantages, sampled=None):
    """A micro-batch of one sample."""
    places = list(range(1, len(logprobs) + 1))
    sampled = [0.0] * len(places) if sampled is None else sampled.tolist()
    return Targets([Sample([0, *places], places, advantages.tolist(), sampled)], logprobs)


def samples_in(graded):
    return [each.sample for members in graded for each in members if each.sample]


def gradient(learner):
    return torch.cat([parameter.grad.flatten() for parameter in learner.parameters.values()])


def write_guide(folder):
    guide = (REPOSITORY / "docs/guides/own-algorithm.md").read_text()
    for name, text in re.findall(r"^`(\S+)`:\n\n```\w*\n(.*?)```", guide, re.MULTILINE | re.DOTALL):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def column(rows, key):
    return [row.get(key) for row in rows]


def weights(folder):
    [path] = folder.glob("*/*model.safetensors")
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())])


def repeatable(rows):
    varying = ("time", "timing/", "run_id", "peak_memory")
    return [{key: value for key, value in row.items() if not key.startswith(varying)} for row in rows]
