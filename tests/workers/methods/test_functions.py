"""The functions of `rl.loss`, `rl.advantage` and `rl.filter`: worked by hand, as the user's, and when faulty."""

import math

import pytest
import torch

from tests.workers.methods.episodes import gradient, played, samples_in, write_guide
from tests.workers.simulated_gpu import simulated_gpu
from workers.envs.env import Reward
from workers.methods.grpo import Grpo
from workers.methods.rl import losses
from workers.methods.rl.credit import credit_of, passes
from workers.methods.rl.metrics import batch_metrics
from workers.methods.rl.policy_loss import PolicyLoss, Rescored
from workers.methods.rl.unused import unused_notes
from workers.models.devices import to_device
from workers.stage.errors import StageError
from workers.training.learner import Learner
from workers.training.loss import Targets
from workers.training.ranks import Ranks

BUILT_IN = ["dapo", "grpo", "dr_grpo", "gspo", "cispo"]
# An episode of one token with an advantage of 2, and one of two tokens with -1. Their ratios are 1.5, and 2 and 0.5.
SAMPLES = [Rescored([0, 1], [1], [2.0], [-1.0]), Rescored([0, 1, 2], [1, 2], [-1.0, -1.0], [-1.0, -1.0])]
LOGPROBS = [math.log(ratio) - 1 for ratio in (1.5, 2, 0.5)]


@pytest.fixture
def by_hand(rl_settings):
    """The loss of `SAMPLES`, and its gradient."""

    def compute(**changes):
        settings, logprobs = rl_settings(**changes), torch.tensor(LOGPROBS, requires_grad=True)
        term = PolicyLoss(settings.function("loss"), settings.importance_cap, records=True).term(SAMPLES, 1.0)
        loss = term.loss(Targets(SAMPLES, logprobs)).mean()
        return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()

    return compute


@pytest.fixture
def backward(make_policy, rl_settings):
    def compute(micro_batch_tokens=None, rewards=(1, 0, 0.3, 0, 2, 1, 0, 0.5), **changes):
        policy = make_policy(micro_batch_tokens=micro_batch_tokens)
        objective, learner = Grpo(rl_settings(**changes), policy, Ranks()), Learner(policy, Ranks(), max_grad_norm=1e9)
        graded, _ = objective.grade(played(policy, rewards, noise=0.5), 1.0)
        return learner.backward(objective.term(samples_in(graded), 1.0)), gradient(learner)

    return compute


@pytest.fixture
def group(make_policy):
    """Its episodes have 1, 2, 3 and 1 turns."""
    return played(make_policy())[0]


@pytest.mark.parametrize(
    ("changes", "value", "slopes"),
    [
        ({"loss": "dapo"}, (-2.4 + 2 + 0.8) / 3, [0, 2 / 3, 0]),
        ({"loss": "grpo"}, (-2.4 + 2.8 / 2) / 2, [0, 2 / 4, 0]),
        ({"loss": "dr_grpo", "max_tokens": 10}, (-2.4 + 2.8) / 20, [0, 2 / 20, 0]),
        ({"loss": "gspo"}, (-2.4 + 1) / 2, [0, 1 / 4, 1 / 4]),
        ({"loss": "cispo"}, (-2.4 * LOGPROBS[0] + 1.2 * LOGPROBS[1] + 0.5 * LOGPROBS[2]) / 3, [-0.8, 0.4, 0.5 / 3]),
        # The ratio is 1, and the weights are 1.5, 1.8 and 0.5.
        ({"importance_cap": 1.8}, (-3 + 1.8 + 0.5) / 3, [-1, 0.6, 0.5 / 3]),
        ({"loss": "gspo", "importance_cap": 1.8}, (-3 + 2.3 / 2) / 2, [-1.5, 1.8 / 4, 0.5 / 4]),
    ],
)
def test_a_built_in_loss_gives_the_example_worked_by_hand(by_hand, changes, value, slopes):
    assert by_hand(**changes) == (pytest.approx(value, abs=1e-6), pytest.approx(slopes, abs=1e-6))


@pytest.mark.parametrize("loss", BUILT_IN)
def test_a_built_in_loss_is_the_same_as_a_users_function(by_hand, loss):
    value, slopes = by_hand(loss=loss)
    assert by_hand(loss=f"{losses.__file__}:{loss}") == (pytest.approx(value), pytest.approx(slopes))


def test_a_scalar_is_averaged_over_episodes_and_a_vector_over_tokens(by_hand, own):
    assert by_hand(loss=own("lambda t: t.logprobs"))[1] == pytest.approx([1 / 3] * 3)
    assert by_hand(loss=own("lambda t: t.logprobs.mean()"))[1] == pytest.approx([1 / 2, 1 / 4, 1 / 4])
    masking = own("lambda t: t.logprobs if len(t.logprobs) > 1 else torch.zeros(1)")
    assert by_hand(loss=masking)[1] == pytest.approx([0, 1 / 3, 1 / 3])


def test_a_loss_gets_its_args_and_the_settings_that_it_names_and_may_take_a_term_over(by_hand, own):
    loss = own("lambda t, scale, clip_high, importance_cap: scale * clip_high * importance_cap * t.logprobs")
    assert by_hand(loss=loss, loss_args={"scale": 3}, clip_high=0.5, importance_cap=2)[1] == pytest.approx([1] * 3)


@pytest.mark.parametrize("loss", ["gspo", "lambda t: (t.logprobs - t.logprobs.mean()).square().sum()"])
def test_the_update_does_not_depend_on_the_micro_batches(backward, own, loss):
    (one, small), (many, large) = (backward(n, loss=loss if loss in BUILT_IN else own(loss)) for n in (1, 4096))
    assert one["loss"] == pytest.approx(many["loss"], rel=1e-4)
    assert (small - large).norm() < 1e-4 * large.norm()


def test_a_users_loss_is_run_at_zero_advantage_and_what_it_records_is_logged(backward, own):
    metrics, _ = backward(rewards=[1] * 8, loss=own("lambda t: t.record('size', t.advantages + 7) or -t.logprobs"))
    assert metrics["grad_norm"] > 0
    assert metrics["loss/size"] == 7


@pytest.mark.parametrize("loss", BUILT_IN)
def test_on_a_gpu_a_built_in_loss_reads_nothing_and_launches_no_more_for_more_episodes(rl_settings, loss):
    policy_loss, launched = PolicyLoss(rl_settings(loss=loss).function("loss"), 2.0, records=True), []
    for copies in (1, 20):
        with simulated_gpu() as gpu:
            logprobs = to_device(LOGPROBS * copies, torch.device("cuda"), torch.float32).requires_grad_()
            policy_loss.term(SAMPLES * copies, 1.0).loss(Targets(SAMPLES * copies, logprobs)).sum().backward()
            launched.append((gpu.operators.total(), gpu.reads))
    assert launched[0] == launched[1]
    assert launched[0][0] > launched[0][1] == 0


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lambda t: t.logprobs[None]", r"the shape \(1, 1\) for an episode of 1 tokens"),
        ("lambda t: t.logprobs.sum().item()", "Return a tensor"),
        ("lambda t: t.old_logprobs * t.advantages", "no gradient"),
        ("lambda t: t.logprobs.log()", "a value that is not finite"),
        ("lambda t: (t.logprobs - t.logprobs.detach()).sqrt()", "a gradient that is not finite"),
        ("lambda t: 1 / 0", r"raised ZeroDivisionError.*mine.py, line 3"),
        ("lambda t: t.reference_logprobs", "Set rl.kl_weight"),
        ("lambda t, beta: t.logprobs", "missing a required argument: 'beta'.*rl.loss_args"),
        ("3", "not a plain function"),
    ],
)
def test_a_faulty_loss_is_named(by_hand, own, source, message):
    with pytest.raises(StageError, match=rf"rl\.loss=.*mine\.py:f .*{message}"):
        by_hand(loss=own(source))


def test_an_argument_that_the_function_lacks_is_refused(rl_settings, own):
    with pytest.raises(StageError, match=r"unexpected keyword argument 'gama'.*parameters are: gamma"):
        rl_settings(advantage=own("lambda g, gamma: g.rewards"), advantage_args={"gama": 1}).function("advantage")


def test_leave_one_out_compares_with_the_other_scored_episodes(rl_settings, group):
    function = rl_settings(advantage="leave_one_out").function("advantage")
    for rewards, expected in (
        ([1, 0, None, 0.5], [0.75, -0.75, None, 0]),
        ([None, 3, None, None], [None, 0, None, None]),
    ):
        for episode, reward in zip(group.episodes, rewards, strict=True):
            episode.reward = Reward(reward)
        assert credit_of(function, group) == pytest.approx(expected)


def test_an_advantage_may_be_for_an_episode_a_turn_or_a_token(rl_settings, make_policy, own, group):
    advantage = own("lambda g: [numpy.float32(5), (1, -1), [2, torch.arange(4.0), 3], [0]]")
    objective = Grpo(rl_settings(advantage=advantage, reward_weight=2), make_policy(), Ranks())
    graded, _ = objective.grade([group], 1.0)
    expected = [[10] * 4, [2] * 4 + [-2] * 4, [4] * 4 + [0, 2, 4, 6] + [6] * 4, [0] * 4]
    assert [sample.weights for sample in samples_in(graded)] == expected
    assert batch_metrics({"train": graded})["filters/all/zero_advantage"] == 1 / 4


def test_the_guides_step_credit_gives_the_example_worked_by_hand(rl_settings, tmp_path, group):
    write_guide(tmp_path)
    for episode, solved in zip(group.episodes, (1, 1, 0, 0), strict=True):
        episode.reward = Reward(solved, parts={"solved": solved})
    credit = credit_of(rl_settings(advantage=f"{tmp_path}/my_advantage.py:step_credit").function("advantage"), group)
    # First turns gain 1, 0.5, 0 and 0, with a mean of 0.375. Second turns gain 1 and 0, and the third 0.
    assert [tokens[::4] for tokens in credit] == [[1.125], [0.625, 1.0], [-0.875, -1.0, -0.5], [-0.875]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("lambda g: 1.0", "1.0 for a group of 4 episodes"),
        ("lambda g: g.rewards[1:]", "3 values for a group of 4 episodes"),
        ("lambda g: [[1.0]] * 4", "1 values for an episode of 2 turns"),
        ("lambda g: [[[1.0]], 0, 0, 0]", "1 values for a turn of 4 tokens"),
        ("lambda g: [math.nan] * 4", "nan as an advantage"),
        ("lambda g: [None] * 4", "None as an advantage"),
    ],
)
def test_a_faulty_advantage_is_named(rl_settings, own, group, source, message):
    with pytest.raises(StageError, match=rf"rl\.advantage=.*mine\.py:f returned {message}"):
        credit_of(rl_settings(advantage=own(source)).function("advantage"), group)


@pytest.mark.parametrize(
    ("rewards", "differ", "some_wrong"),
    [([1, 0, 1, 1], True, True), ([1, None, 1, 1], False, False), ([0] * 4, False, True), ([None] * 4, False, False)],
)
def test_the_built_in_filters_judge_the_scored_episodes(rl_settings, group, rewards, differ, some_wrong):
    for episode, reward in zip(group.episodes, rewards, strict=True):
        episode.reward = Reward(reward)
    filters = [rl_settings(filter=name).function("filter") for name in ("rewards_differ", "not_all_right")]
    assert [passes(function, group) for function in filters] == [differ, some_wrong]


def test_a_filter_must_give_a_verdict(rl_settings, own, group):
    assert passes(rl_settings(filter=own("lambda g: numpy.std(g.rewards) > 0")).function("filter"), group) is True
    with pytest.raises(StageError, match=r"returned None\. Return True"):
        passes(rl_settings(filter=own("lambda g: None")).function("filter"), group)


@pytest.mark.parametrize(
    ("changes", "unused"),
    [
        ({"loss": "gspo", "clip_low": 0.1, "scale_advantages": False}, []),
        ({"loss": "cispo", "clip_low": 0.1, "clip_high": 3}, ["clip_low has no effect with rl.loss=cispo"]),
        ({"loss_args": {"beta": 1}}, ["loss_args has no effect with rl.loss=dapo"]),
        ({"method": "rft", "loss": "gspo"}, ["loss has no effect with rl.method=rft"]),
        ({"max_sampling_rounds": 2}, ["max_sampling_rounds has no effect without rl.filter"]),
        ({"self_teacher": "initial"}, ["self_teacher has no effect without rl.teacher_context"]),
    ],
)
def test_a_setting_that_the_choice_leaves_unused_is_noted(rl_settings, changes, unused):
    assert unused_notes(rl_settings(**changes)) == [f"rl.{note}" for note in unused]
