"""The policy as its own teacher, with a context that only the teacher reads."""

import pytest
import torch

from tests.workers.methods.episodes import column, played, samples_in
from workers.envs.env import Reward
from workers.methods.grpo import Grpo
from workers.methods.rl.teacher_context import opening_with_context
from workers.stage.errors import StageError
from workers.stage.files import read_result
from workers.training.ranks import Ranks


def naive(policy, episode, context):
    """The sampled tokens' log-probabilities after a prompt that is written out here."""
    text = f"<|im_start|>user\n{episode.problem.id}\n\n{context}<|im_end|>\n<|im_start|>assistant\n"
    tokens = policy.renderer.tokenizer.encode(text) + episode.tokens[episode.sampled[0] :]
    logprobs = policy.model(torch.tensor([tokens])).logits[0].log_softmax(-1)
    shift = len(tokens) - len(episode.tokens)
    return [logprobs[at + shift - 1, episode.tokens[at]].item() for at in episode.sampled]


@pytest.mark.parametrize("self_teacher", ["current", "initial"])
def test_the_same_tokens_of_every_turn_are_scored_after_the_teachers_prompt(make_policy, rl_settings, self_teacher):
    policy, initial = make_policy(), make_policy()
    settings = {"teacher_context": "It is {answer}, {hint}.", "teacher_weight": 0.5, "reward_weight": 0}
    objective = Grpo(rl_settings(self_teacher=self_teacher, **settings), policy, Ranks())
    for name, parameter in policy.model.named_parameters():
        parameter.data *= 3 if "lora_B" in name else 1
    [group, _] = played(policy)
    graded, metrics = objective.grade([group], 1.0)
    for episode, sample in zip(group.episodes, samples_in(graded), strict=True):
        theirs = naive(policy if self_teacher == "current" else initial, episode, "It is 42, even.")
        expected = [0.5 * (their - our) for their, our in zip(theirs, episode.logprobs, strict=True)]
        assert sample.weights == pytest.approx(expected, abs=1e-4)
        assert sample.tokens == episode.tokens
    assert metrics["teacher_coverage"] == 1
    assert abs(metrics["teacher_kl"]) > 0.01


def test_tokens_beyond_max_length_and_episodes_with_an_empty_field_get_no_term(make_policy, rl_settings):
    policy = make_policy()
    [group, _] = played(policy)
    # The second episode's first reply fits after its context, and its second does only in part.
    policy.max_length = group.episodes[1].sampled[6] + len("\n\nWrong 1")
    objective = Grpo(rl_settings(teacher_context="{env_feedback}", reward_weight=0), policy, Ranks())
    graded, metrics = objective.grade([group], 1.0)
    taught = [[weight != 0 for weight in sample.weights] for sample in samples_in(graded)]
    assert taught == [[False] * 4, [True] * 6 + [False] * 2, [True] * 4 + [False] * 8, [False] * 4]
    assert metrics["teacher_coverage"] == 10 / 28


def test_the_template_is_filled_from_the_episode_and_its_group(make_policy):
    [group, _] = played(make_policy())
    for episode, reward in zip(group.episodes, (1, 0, 0.5, 0), strict=True):
        episode.reward = Reward(reward)
    right, _, wrong, _ = group.episodes
    right.conversation[1]["content"] = "42"
    template = '{right_reply}; {env_feedback}; {reward}; {{hint}} {"a": 1}'
    [message] = opening_with_context(template, wrong, group)
    assert message["content"] == 'Go\n\n42; Wrong 1\nWrong 2; 0.5; {hint} {"a": 1}'
    assert wrong.conversation[0]["content"] == "Go"
    assert opening_with_context("{right_reply}", right, group) is None


def test_a_field_that_no_problem_has_is_refused_and_a_teacher_that_scored_nothing_is_reported(train, tmp_path):
    with pytest.raises(StageError, match=r"names \{anwser\}.*Did you mean answer"):
        train(teacher_context="It is {anwser}")
    train(teacher_context="{env_feedback}", max_steps=1)
    assert "The teacher scored 0.0% of the sampled tokens" in read_result(tmp_path / "rl")["highlights"][0]


def test_the_policy_moves_towards_itself_with_the_context(train, reward):
    settings = {"teacher_context": "Say {demonstration} and no more", "self_teacher": "initial", "reward_weight": 0}
    divergence = column(
        train(env=reward("Constant"), max_steps=16, batch_size=32, learning_rate=3e-3, **settings), "teacher_kl"
    )
    assert sum(divergence[-3:]) < 0.6 * sum(divergence[:3])
