import itertools

import pytest

from workers.command import StageError
from workers.data.problem import read_split
from workers.envs.env import Env, Reward
from workers.sampling.rollout import Limits
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.grpo import Grpo
from workers.training.ranks import Ranks


class InTurn(Env):
    def __init__(self, values):
        self.values = itertools.cycle(values)

    def step(self, problem, conversation):
        value = next(self.values)
        return Reward(None, error="the judge is down") if value is None else Reward(value, parts={"half": value / 2})


@pytest.fixture
def grpo(make_policy, echo_corpus):
    def make(values, max_length=100):
        policy, problems = make_policy(), read_split(echo_corpus, "rl")
        pieces = (InTurn(values), TransformersSampler(policy), policy.renderer, Limits(2, max_length), Ranks())
        return Grpo(problems, *pieces, steps=10, problems_per_step=3, group_size=3, temperature=1.0, seed=0)

    return make


def test_unscored_episodes_are_counted_and_left_out(grpo):
    batch = grpo([1, None, 1, 1, 0, None, None, None, None]).batch(1, {})
    assert [sample.weights[0] for sample in batch.samples] == [0, 0, 1, -1]
    assert (batch.counts["samples"], batch.counts["unscored"]) == (9, 5)
    expected = {
        "reward/all/mean": 0.75,
        "reward/all/min": 0.5,
        "solve_all/all": 0.5,
        "solve_none/all": 0,
        "effective_batch_size/all": 0.5,
        "filters/all/zero_advantage": 0.5,
        "metrics/all/half": 0.375,
    }
    assert {name: batch.metrics[name] for name in expected} == expected


def test_a_reward_that_never_scores_fails_the_stage_but_a_lapse_does_not(grpo):
    method = grpo([None])
    assert method.batch(3, {"samples": 18, "unscored": 17}).metrics["reward/all/mean"] is None
    with pytest.raises(StageError, match="the judge is down"):
        method.batch(3, {"samples": 18, "unscored": 18})


def test_prompts_with_no_room_for_a_reply_are_counted(grpo):
    assert grpo([1], max_length=27).figures == {"rows": 8, "rows_too_long": 4}
    with pytest.raises(StageError, match=r"Raise rl\.max_length"):
        grpo([1], max_length=10)
