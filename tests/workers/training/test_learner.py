import math

import pytest
import torch

from tests.workers.methods.episodes import targets_of
from workers.methods.grpo import clipped_policy_loss
from workers.methods.rl.advantages import group_advantages
from workers.methods.sft import cross_entropy
from workers.models.sample import Sample
from workers.stage.errors import StageError
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

UNEVEN = [Sample(list(range(n, 3 * n + 5)), list(range(3, 2 * n + 5)), [1.0] * (2 * n + 2)) for n in range(8)]


def weights_of(learner):
    return torch.cat([parameter.detach().flatten() for parameter in learner.parameters.values()])


def test_micro_batches_of_one_and_of_many_give_the_same_update(make_policy):
    moves = []
    for budget in (1, 4096):
        learner = Learner(make_policy(micro_batch_tokens=budget), Ranks())
        before = weights_of(learner)
        for _ in range(2):
            learner.backward(Term(UNEVEN, cross_entropy))
            learner.step(1e-3)
        moves.append(weights_of(learner) - before)
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[0].norm()


def test_samples_of_no_advantage_are_not_run_but_count_in_the_mean(make_policy):
    policy, tokens_run = make_policy(), []
    policy.model.model.embed_tokens.register_forward_pre_hook(lambda _, args: tokens_run.append(args[0].numel()))
    learner, useful = Learner(policy, Ranks()), Sample([1, 2, 3], [2], [1.0])
    alone = learner.backward(Term([useful], cross_entropy))["loss"]
    assert learner.backward(Term([useful, Sample([4, 5, 6], [2], [0.0])], cross_entropy))["loss"] == pytest.approx(
        alone / 2
    )
    assert tokens_run == [2, 2]


def test_a_step_with_nothing_to_learn_moves_no_weight(make_policy):
    learner = Learner(make_policy(), Ranks(), weight_decay=0.1)
    learner.backward(Term(UNEVEN, cross_entropy))
    learner.step(1e-2)
    before = weights_of(learner)
    assert learner.backward(Term([Sample([1, 2], [1], [0.0])], cross_entropy))["loss"] == 0
    learner.step(1e-2)
    assert torch.equal(weights_of(learner), before)


def test_a_non_finite_loss_stops_the_stage(make_policy):
    policy = make_policy()
    policy.model.model.norm.weight.fill_(math.inf)
    with pytest.raises(StageError, match="non-finite loss"):
        Learner(policy, Ranks()).backward(Term(UNEVEN, cross_entropy))


@pytest.mark.parametrize("rewards", [[0.1, 0.1, 0.1], [0.3, 0.1 + 0.2], [5.0], []])
def test_equal_rewards_have_advantages_of_exactly_zero(rewards):
    assert group_advantages(rewards) == [0.0] * len(rewards)


def test_advantages_are_in_standard_deviations():
    assert group_advantages([1, 0, 0, 0, 0]) == pytest.approx([2, -0.5, -0.5, -0.5, -0.5])


def test_the_policy_loss_clips_only_moves_that_would_gain():
    ratios, advantages = torch.tensor([1.5, 1.5, 0.5, 0.5]), torch.tensor([2.0, -2.0, 2.0, -2.0])
    assert clipped_policy_loss(targets_of(ratios.log(), advantages)).tolist() == pytest.approx([-2.4, 3, -1, 1.6])
