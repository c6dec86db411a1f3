import math
import threading

import pytest

from workers.data.problem import Problem
from workers.envs.env import Env, Reward
from workers.envs.load import load_env
from workers.envs.rubric import by_reward
from workers.envs.settings import EnvSettings
from workers.envs.user_env import GuardedEnv
from workers.methods.grpo import clipped_policy_loss
from workers.methods.rl.environments import Environment, Mixture
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

PROBLEM = Problem("p", [{"role": "user", "content": "Go"}])


class Again(Env):
    def __init__(self, turns, value=1.0, max_turns=32):
        self.turns, self.value, self.max_turns = turns, value, max_turns

    def step(self, problem, conversation):
        if len(conversation) < 2 * self.turns:
            return [{"role": "user", "content": "Again"}]
        return Reward(self.value)


def play(policy, env, limits, temperature=1.0, group_size=4, **options):
    sampler, how = TransformersSampler(policy), {"group_size": group_size, "temperature": temperature, **options}
    return rollout([PROBLEM], env, sampler, policy.renderer, limits, seeds=["0"], **how)[0]


def test_the_sampled_ids_are_kept_across_turns_although_they_would_encode_differently(make_policy):
    policy = make_policy()
    tokenizer = policy.renderer.tokenizer
    episodes = play(policy, Again(turns=2), Limits(max_tokens=40, max_length=500), group_size=24)
    assert {episode.replies[0].stop_reason for episode in episodes} == {"stop", "length"}
    for episode in episodes:
        first, second = (reply.tokens for reply in episode.replies)
        ending = "<|im_end|>" if episode.replies[0].stop_reason == "length" else ""
        between = tokenizer.encode(ending + "\n<|im_start|>user\nAgain<|im_end|>\n<|im_start|>assistant\n")
        sample = episode.as_sample(1.0)
        assert sample.tokens == policy.renderer.prompt(PROBLEM.messages) + first + between + second
        assert [sample.tokens[at] for at in sample.targets] == first + second
    # Random bytes are not UTF-8, so the text of a reply does not give its tokens back.
    assert any(tokenizer.encode(tokenizer.decode(e.replies[0].tokens)) != e.replies[0].tokens for e in episodes)


def test_each_turn_has_its_reply_its_tokens_and_the_messages_around_it(make_policy):
    for episode in play(make_policy(), Again(turns=3), Limits(max_tokens=40, max_length=500), group_size=8):
        turns, again = episode.turns, [{"role": "user", "content": "Again"}]
        assert [(turn.tokens, turn.logprobs) for turn in turns] == [(r.tokens, r.logprobs) for r in episode.replies]
        assert [turn.feedback for turn in turns] == [again, again, []]
        assert [turn.is_truncated for turn in turns] == [reply.stop_reason == "length" for reply in episode.replies]
        assert turns[0].history == PROBLEM.messages
        assert [*turns[2].history, turns[2].reply] == episode.conversation
        assert turns[1].text == episode.conversation[3]["content"]


@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "dropout_gpt2"])
def test_the_first_importance_ratio_is_one_at_any_temperature(make_policy, variant):
    policy = make_policy(variant)
    samples = [episode.as_sample(1.0) for episode in play(policy, Again(2), Limits(6, 500), temperature=0.6)]
    figures = Learner(policy, Ranks()).backward(Term(samples, clipped_policy_loss, temperature=0.6))
    assert figures["loss"] == pytest.approx(-1, abs=1e-4)
    assert figures["logprob_mismatch"] < 1e-4


@pytest.mark.parametrize(
    ("limits", "reason", "correct"),
    [
        (Limits(2, 500), "max_turns", False),
        (Limits(2, 60), "max_length", False),
        (Limits(2, 5), "max_length", None),
    ],
)
def test_a_limit_ends_an_episode_with_its_reason_and_no_reward(make_policy, limits, reason, correct):
    for episode in play(make_policy(), Again(turns=99, max_turns=3), limits):
        assert (episode.stop_reason, episode.reward.value, episode.reward.correct) == (reason, None, correct)
        assert len(episode.replies) <= 3
        assert all(at < limits.max_length for at in episode.sampled)


@pytest.mark.parametrize(("max_length", "limit", "value"), [(500, "max_turns", -6), (60, "max_length", -4)])
def test_a_users_env_sets_its_turn_limit_and_scores_what_a_limit_ends(make_policy, tmp_path, max_length, limit, value):
    (tmp_path / "env.py").write_text(
        "from workers.envs.env import Env, Reward\n"
        "class Endless(Env):\n"
        "    max_turns = 3\n"
        "    def step(self, problem, conversation):\n"
        "        return [{'role': 'user', 'content': 'Again'}]\n"
        "    def cut_off(self, problem, conversation, limit):\n"
        "        return Reward(-(len(conversation) // 2), parts={limit: 1})\n"
    )
    own = load_env(EnvSettings(reward={"endless": {"use": f"{tmp_path}/env.py:Endless", "weight": 2}}))
    env = Mixture([Environment("own", own, [PROBLEM])])
    for episode in play(make_policy(), env, Limits(2, max_length)):
        assert episode.stop_reason == limit
        assert episode.reward == Reward(value, correct=False, valid=False, parts={limit: 1})


def test_the_steps_of_a_users_env_run_side_by_side(make_policy):
    class Meeting(Env):
        everyone = threading.Barrier(4, timeout=30)

        def step(self, problem, conversation):
            return Reward(self.everyone.wait())

    episodes = play(make_policy(), GuardedEnv(Meeting(), 1, by_reward), Limits(2, 500))
    assert {episode.reward.value for episode in episodes} == {0, 1, 2, 3}


def test_what_an_env_keeps_in_an_episodes_messages_is_that_episodes_own(make_policy):
    class Counting(Env):
        def start(self, problem):
            return [problem.messages[0] | {"seen": []}]

        def step(self, problem, conversation):
            conversation[0]["seen"].append(None)
            return Reward(len(conversation[0]["seen"]))

    assert [episode.reward.value for episode in play(make_policy(), Counting(), Limits(1, 500))] == [1] * 4


@pytest.mark.parametrize(("name", "works"), [("function", True), ("InTurn", True), ("SideBySide", False)])
def test_a_reward_may_set_signal_handlers_unless_it_is_an_env_in_threads(make_policy, tmp_path, name, works):
    (tmp_path / "timed.py").write_text(
        "import signal\n"
        "from workers.envs.env import Env\n"
        "def function(reply):\n"
        "    signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))\n"
        "    return 1\n"
        "class SideBySide(Env):\n"
        "    def step(self, problem, conversation):\n"
        "        return function('')\n"
        "class InTurn(SideBySide):\n"
        "    concurrency = 1\n"
    )
    env = Mixture([Environment("own", load_env(EnvSettings(reward=f"{tmp_path}/timed.py:{name}")), [PROBLEM])])
    for episode in play(make_policy(), env, Limits(1, 500)):
        assert episode.reward.value == 1 if works else "Set concurrency = 1 in SideBySide" in episode.reward.error


def test_distinct_episodes_are_drawn_again_and_keep_their_own_log_probabilities(make_policy):
    policy, how = make_policy(), {"temperature": 0.2, "group_size": 8}
    plain, parted = (play(policy, Again(2), Limits(1, 500), distinct=distinct, **how) for distinct in (False, True))
    assert len({e.replies[0].tokens[0] for e in plain}) < len({e.replies[0].tokens[0] for e in parted})
    figures = Learner(policy, Ranks()).backward(Term([e.as_sample(1.0) for e in parted], clipped_policy_loss, 0.2))
    assert figures["logprob_mismatch"] < 1e-3


def test_a_reward_that_is_not_a_number_is_no_reward(make_policy):
    (episode,) = play(make_policy(), Again(1, math.nan), Limits(2, 500), group_size=1)
    assert episode.reward == Reward(None, error="the reward was nan")


def test_rewards_are_handed_the_sampled_token_ids(make_policy, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def total(completions, completion_ids, **_):\n    return [float(sum(ids)) for ids in completion_ids]\n"
    )
    env = load_env(EnvSettings(reward=f"{tmp_path}/rewards.py:total"))
    episodes = play(make_policy(), env, Limits(8, 500))
    assert [e.conversation[-1]["token_ids"] for e in episodes] == [[e.tokens[at] for at in e.sampled] for e in episodes]
    assert [e.reward.value for e in episodes] == [sum(e.replies[0].tokens) for e in episodes]
