"""Runs a job with the stages' own sampler and learner: `python -m benchmarks.our_loop JOB STEPS`.

Unlike the stages, it needs nothing installed but torch, transformers and peft.
"""

import random
import sys
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from benchmarks.peers.job import DPO_BETA, GROUP_SIZE, Job, Step, random_reward, write_steps
from workers.data.problem import Problem
from workers.methods.dpo.losses import dpo_terms
from workers.methods.dpo.rows import Row, render
from workers.methods.grpo import clipped_policy_loss
from workers.methods.rl.advantages import group_advantages
from workers.methods.sft import cross_entropy
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy, load_policy
from workers.models.sample import Sample
from workers.models.tuning import Tuning
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks


def default_policy(model: Path, device: str, tuning: Tuning = "lora", **changes: Any) -> Policy:
    unset = dict.fromkeys(("micro_batch_tokens", "chat_template_kwargs", "gpu_dtype"))
    settings: Any = SimpleNamespace(model=model, device=device, max_length=2048, gpus=1, **unset | changes)
    return load_policy(settings, tuning)


class OurLoop:
    def __init__(self, job: Job) -> None:
        self._job, rows = job, job.rows()
        self._policy = policy = default_policy(Path(job.model), job.device, "full" if job.full_weights else "lora")
        if not job.full_weights:
            policy.load_adapter(Path(job.adapter), trainable=True)
        started = time.perf_counter()
        self._pairs = _scored_pairs(policy, [Problem(**row) for row in rows]) if job.pairs else []
        self._reference_seconds = time.perf_counter() - started if job.pairs else 0.0
        self._learner, self._sampler = Learner(policy, Ranks()), TransformersSampler(policy)
        self._prompts = [policy.renderer.prompt(row["messages"]) for row in rows for _ in range(GROUP_SIZE)]
        self._shown = [
            s for row in rows for s in policy.renderer.supervised_samples(row["messages"], row["demonstration"])
        ]

    def step(self) -> Step:
        job, started = self._job, time.perf_counter()
        samples = self._play(job.new_tokens) if job.new_tokens else self._shown
        terms = [Term(samples, clipped_policy_loss if job.new_tokens else cross_entropy)]
        if job.pairs:
            samples, terms = [sample for pair in self._pairs for sample in pair], dpo_terms(self._pairs, DPO_BETA)
        figures = self._learner.backward(*terms)
        self._learner.step(job.learning_rate)
        next(iter(self._learner.parameters.values())).sum().item()  # It waits for the GPU.
        seconds, tokens = time.perf_counter() - started, sum(len(sample.tokens) for sample in samples)
        idle = sum(not any(sample.weights) for sample in samples) / len(samples)
        gpu_bytes = self._policy.peak_memory_bytes() if job.device == "cuda" else 0
        return Step(seconds, figures["loss"], tokens, idle, gpu_bytes, self._reference_seconds)

    def _play(self, new_tokens: int) -> list[Sample]:
        replies = self._sampler.sample([Request(p, new_tokens, random.getrandbits(63)) for p in self._prompts], 1.0)
        rewards = random_reward(replies)
        groups = (rewards[at : at + GROUP_SIZE] for at in range(0, len(rewards), GROUP_SIZE))
        advantages = [advantage for group in groups for advantage in group_advantages(group)]
        samples = []
        for prompt, reply, advantage in zip(self._prompts, replies, advantages, strict=True):
            targets = list(range(len(prompt), len(prompt) + len(reply.tokens)))
            samples.append(Sample(prompt + reply.tokens, targets, [advantage] * len(targets), reply.logprobs))
        return samples


def _scored_pairs(policy: Policy, problems: list[Problem]) -> list[Row]:
    pairs = render(problems, policy.renderer, "dpo", policy.max_length).rows
    found = iter(logprobs_by_sample(policy, [sample for pair in pairs for sample in pair]))
    return [[replace(sample, reference=next(found).sum().item()) for sample in pair] for pair in pairs]


def main(job_file: Path, steps_file: Path) -> None:
    random.seed(0)
    job = Job.load(job_file)
    loop = OurLoop(job)
    write_steps(steps_file, [loop.step() for _ in range(job.steps)])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
