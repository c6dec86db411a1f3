"""The reference for the fast paths."""

import copy
import random

import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from workers.methods.sft import cross_entropy
from workers.models.sample import Sample
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks


def stock_copy(policy):
    """The policy's weights in fp32, in the layers and the attention that its libraries give it."""
    model = AutoModelForCausalLM.from_pretrained(policy.source.folder, dtype=torch.float32, attn_implementation="eager")
    model.to(policy.device)
    get_peft_model(model, copy.deepcopy(policy.adapter.peft_config["default"]))
    model.load_state_dict(policy.model.state_dict())
    return model.eval()


def branching_samples():
    """A shared system prefix, two prompts, and replies that agree in part, in whole, and not at all."""
    draw = random.Random(0)

    def words(count):
        return [draw.randrange(256) for _ in range(count)]

    system, samples = words(12), []
    for prompt in (system + words(5), system + words(9), words(7)):
        start = words(3)
        for reply in (start + words(4), start + words(1), start, start, words(6), words(1)):
            targets = [at for at in range(len(prompt), len(prompt + reply)) if at != len(prompt) + 1]
            samples.append(Sample(prompt + reply, targets, [draw.uniform(-1, 1) for _ in targets]))
    return samples


def naive(policy, samples, temperature=1.0):
    total, model = 0, stock_copy(policy)
    for sample in samples:
        scores = (
            model(input_ids=torch.tensor([sample.tokens], device=policy.device)).logits[0] / temperature
        ).log_softmax(-1)
        total -= sum(
            w * scores[at - 1, sample.tokens[at]] for at, w in zip(sample.targets, sample.weights, strict=True)
        )
    loss = total / sum(len(sample.targets) for sample in samples)
    return loss.item(), torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])


def assert_matches_naive(policy, samples, temperature=1.0):
    loss, gradients = naive(policy, samples, temperature)
    learner = Learner(policy, Ranks(), max_grad_norm=1e9)
    assert learner.backward(Term(samples, cross_entropy, temperature))["loss"] == pytest.approx(loss, abs=1e-5)
    assert max(gradient.abs().max() for gradient in gradients) > 1e-3
    for parameter, gradient in zip(learner.parameters.values(), gradients, strict=True):
        torch.testing.assert_close(parameter.grad, gradient, atol=1e-5, rtol=1e-3)


@torch.no_grad()
def naive_logprobs(model, prompt, reply, temperature):
    logits = model(input_ids=torch.tensor([prompt + reply], device=model.device)).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)
