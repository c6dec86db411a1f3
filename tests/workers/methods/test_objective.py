"""Each loss against an example worked by hand, and the filters."""

import math
import random

import pytest
import torch

from tests.workers.methods.episodes import targets_of
from workers.data.problem import Problem
from workers.envs.env import Reward
from workers.methods.grpo import Grpo, clipped_policy_loss, with_kl_penalty
from workers.methods.rl.advantages import group_advantages
from workers.methods.rl.algorithm import Group
from workers.methods.rl.metrics import batch_metrics
from workers.methods.rl.objective import is_gibberish, is_repetition, repetition_run
from workers.models.logprobs import target_logprobs
from workers.models.snapshots import frozen_copy
from workers.sampling.episode import Episode
from workers.sampling.sampler import Completion
from workers.training.learner import Learner
from workers.training.ranks import Ranks


def episode(reward, tokens, logprobs, stop_reason="stop"):
    made = Episode(Problem("p", []), [], [1, 2, *tokens], random.Random(), list(range(2, 2 + len(tokens))), logprobs)
    made.replies, made.reward = [Completion(tokens, logprobs, stop_reason)], Reward(reward)
    return made


def drawn(policy, reward, tokens, stop_reason="stop", ratio=1.0):
    """An episode whose importance ratio under the policy is `ratio`."""
    with torch.no_grad():
        ((_, logprobs),) = target_logprobs(policy, [episode(0, tokens, []).as_sample(1)])
    return episode(reward, tokens, (logprobs - math.log(ratio)).tolist(), stop_reason)


def loss_of(objective, policy, episodes):
    (graded,), metrics = objective.grade([Group("train", episodes)], temperature=1.0)
    samples = [each.sample for each in graded if each.sample]
    return Learner(policy, Ranks()).backward(objective.term(samples, 1.0)) | metrics


def test_advantages_need_not_be_divided_by_the_deviation():
    assert group_advantages([1, 0, 0, 0, 0], scaled=False) == pytest.approx([0.8, -0.2, -0.2, -0.2, -0.2])
    assert group_advantages([0.1, 0.1, 0.1], scaled=False) == [0, 0, 0]


def test_the_two_sides_are_clipped_apart():
    ratios, advantages = torch.tensor([1.5, 1.25, 0.5, 0.85]), torch.tensor([2.0, 2.0, -2.0, -2.0])
    losses = clipped_policy_loss(targets_of(ratios.log(), advantages), low=0.1, high=0.3)
    assert losses.tolist() == pytest.approx([-2.6, -2.5, 1.8, 1.8])


def test_the_stage_uses_the_clipping_that_it_is_given(train, reward, monkeypatch):
    losses, backward = [], Learner.backward
    monkeypatch.setattr(Learner, "backward", lambda *args: losses.append(args[1].loss) or backward(*args))
    train(clip_low=0.1, clip_high=0.3, max_steps=1)
    ratios, advantages = torch.tensor([2.0, 0.5]), torch.tensor([1.0, -1.0])
    assert losses[0](targets_of(ratios.log(), advantages)).tolist() == pytest.approx([-1.3, 0.9])


@pytest.mark.parametrize(("scaled", "expected"), [(True, -0.6 / 4), (False, -0.3 / 4)])
def test_the_loss_weighs_old_episodes_by_their_importance_ratio(make_policy, rl_settings, scaled, expected):
    policy = make_policy()
    episodes = [drawn(policy, 1, [5, 6], ratio=1.15), drawn(policy, 0, [7, 8], ratio=0.85)]
    # Advantages of 1 and -1, or half that, on two tokens each: -(2 * 1.15 - 2 * 0.85) / 4.
    objective = Grpo(rl_settings(scale_advantages=scaled), policy, Ranks())
    assert loss_of(objective, policy, episodes)["loss"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("mask", "reasons", "expected"),
    [(False, ("stop", "length"), (3 - 1) / 4), (True, ("stop", "length"), -1), (True, ("length", "length"), 0)],
)
def test_masked_episodes_leave_the_loss_and_its_count_of_tokens(make_policy, rl_settings, mask, reasons, expected):
    policy = make_policy()
    episodes = [drawn(policy, 1, [5], reasons[0]), drawn(policy, 0, [6, 7, 8], reasons[1])]
    metrics = loss_of(Grpo(rl_settings(mask_truncated=mask), policy, Ranks()), policy, episodes)
    assert metrics["loss"] == pytest.approx(expected, abs=1e-5)
    assert (metrics["grad_norm"] > 0) == (expected != 0)


def test_the_gradient_of_the_kl_term_is_that_of_the_exact_divergence():
    assert with_kl_penalty([1.0, 1.0], [-1.0, -3.0], [-2.0, -1.0], 0.5) == [0.5, 2.0]
    logits, reference = torch.tensor([0.5, -1.0, 2.0], requires_grad=True), torch.tensor([0.2, 0.3, 0.5]).log()
    logprobs = logits.log_softmax(0)
    (exact,) = torch.autograd.grad((logprobs.exp() * (logprobs - reference)).sum(), logits, retain_graph=True)
    advantages = torch.tensor(with_kl_penalty([0.0] * 3, logprobs.tolist(), reference.tolist(), 1.0))
    expected_loss = (logprobs.detach().exp() * clipped_policy_loss(targets_of(logprobs, advantages, logprobs))).sum()
    assert torch.autograd.grad(expected_loss, logits)[0].tolist() == pytest.approx(exact.tolist(), abs=1e-6)


@pytest.mark.parametrize("term", ["kl", "teacher_kl"])
def test_with_equal_rewards_the_loss_is_the_weighted_divergence(make_policy, rl_settings, miniature, term):
    policy = make_policy()
    changes = {"kl_weight": 0.5} if term == "kl" else {"teacher": miniature("qwen2"), "teacher_weight": 0.5}
    objective = Grpo(rl_settings(**changes), policy, Ranks())
    reference = make_policy() if term == "kl" else make_policy("qwen2")
    for name, parameter in policy.model.named_parameters():
        if "lora_B" in name:
            parameter.data *= 3
    episodes = [drawn(policy, 1, [5, 6]), drawn(policy, 1, [7])]

    def total(model):
        logprobs = model(torch.tensor([[1, 2, 5]])).logits[0].log_softmax(-1)
        return (logprobs[1, 5] + logprobs[2, 6] + logprobs[1, 7]).item()

    if term == "teacher_kl":
        reference.adapter.disable_adapter_layers()
    divergence = (total(policy.model) - total(reference.model)) / 3
    metrics = loss_of(objective, policy, episodes)
    assert abs(divergence) > 0.01
    assert (metrics[term], metrics["loss"]) == pytest.approx((divergence, 0.5 * divergence), abs=1e-4)


def test_a_clone_copies_the_adapter_and_no_other_weight(make_policy):
    policy = make_policy()
    theirs = dict(frozen_copy(policy).model.named_parameters())
    for name, parameter in policy.model.named_parameters():
        assert torch.equal(theirs[name], parameter)
        assert (theirs[name].data_ptr() == parameter.data_ptr()) == ("lora_" not in name)
        assert parameter.requires_grad == ("lora_" in name)


@pytest.mark.parametrize("vocabulary", [259, 49_152, 248_077])
def test_gibberish_is_a_rare_token_drawn_against_the_odds(vocabulary):
    unlikely = -math.log(vocabulary) - 2.1
    assert is_gibberish(episode(0, [5, vocabulary - 9], [-1, unlikely]), vocabulary)
    assert not is_gibberish(episode(0, [5, vocabulary - 9], [unlikely, unlikely + 0.2]), vocabulary)


@pytest.mark.parametrize("max_tokens", [12, 512, 4096])
def test_repetition_can_fire_within_any_reply(max_tokens):
    run = repetition_run(max_tokens)
    assert is_repetition(episode(0, [5] * max_tokens, [-1.0] + [-0.001] * (max_tokens - 1)), run)
    assert not is_repetition(episode(0, [5] * (2 * run - 1), [-0.001] * (run - 1) + [-0.1] + [-0.001] * (run - 1)), run)


@pytest.mark.parametrize(("action", "filtered"), [("watch", 0), ("drop", 0.5)])
def test_the_filters_fire_at_the_defaults_and_drop_only_if_asked(make_policy, rl_settings, action, filtered):
    settings = rl_settings(max_tokens=512, filters={"gibberish": action, "repetition": action})
    episodes = [episode(0, [250], [-9.0]), episode(0, [5] * 200, [-1e-4] * 200), *[episode(1, [5], [-1.0])] * 2]
    graded, _ = Grpo(settings, make_policy(), Ranks()).grade([Group("train", episodes)], temperature=1.0)
    metrics = batch_metrics({"train": graded})
    assert [metrics[f"filters/train/{name}"] for name in ("gibberish", "repetition")] == [0.25, 0.25]
    assert metrics["filters/all/is_filtered"] == filtered
    assert metrics["entropy"] == pytest.approx((9 + 0.02 + 2) / 203)
