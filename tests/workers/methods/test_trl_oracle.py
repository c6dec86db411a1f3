"""RL's losses and advantages beside TRL's own trainers, on the same weights and episodes."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.workers.methods.episodes import played, samples_in, write_guide
from workers.envs.env import Reward
from workers.methods.grpo import Grpo
from workers.methods.rl.credit import credit_of
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import load_policy
from workers.training.learner import Learner
from workers.training.ranks import Ranks

pytestmark = pytest.mark.slow

TEMPERATURE, MAX_TOKENS, CAP = 0.8, 4, 1.3
CLIPS, EPSILONS = {"clip_low": 0.1, "clip_high": 0.15}, {"epsilon": 0.1, "epsilon_high": 0.15}
K3 = """lambda t, clip_low, clip_high, kl_weight: (
    -torch.minimum((r := (t.logprobs - t.old_logprobs).exp()) * t.advantages, r.clamp(1 - clip_low, 1 + clip_high) * t.advantages)
    + kl_weight * ((gap := t.reference_logprobs - t.logprobs).exp() - gap - 1)
)"""  # noqa: E501


@pytest.fixture
def trainer_of(miniature, tmp_path, monkeypatch):
    # The Hub's client read its variables when it was imported.
    for name in ("HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"):
        monkeypatch.setenv(name, "1")
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", True)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    import trl
    from datasets import Dataset

    def make(kind, groups, config, **more):
        rewards = [episode.reward.value for group in groups for episode in group.episodes]
        usual = {"per_device_train_batch_size": len(rewards), "num_generations": 4, "max_completion_length": MAX_TOKENS}
        usual |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "beta": 0.0}
        trainer = getattr(trl, f"{kind}Trainer")(
            AutoModelForCausalLM.from_pretrained(miniature(), dtype=torch.float32),
            reward_funcs=lambda **_: rewards,
            args=getattr(trl, f"{kind}Config")(str(tmp_path / "trl"), temperature=TEMPERATURE, **usual | config),
            train_dataset=Dataset.from_list([{"prompt": "Go"}] * len(rewards)),
            processing_class=AutoTokenizer.from_pretrained(miniature()),
            **more,
        )
        trainer.model.train()
        trainer.current_gradient_accumulation_steps = 1
        return trainer, trainer._generate_and_score_completions([{"prompt": "Go"}] * len(rewards))

    return make


@pytest.fixture
def grpo_trainer_of(trainer_of):
    def make(groups, **config):
        episodes = [episode for group in groups for episode in group.episodes]
        rolled_out = {
            "prompt_ids": [e.tokens[: e.prompt_length] for e in episodes],
            "completion_ids": [e.tokens[e.prompt_length :] for e in episodes],
            "logprobs": [after_prompt(e, e.logprobs) for e in episodes],
            "env_mask": [after_prompt(e, [1] * len(e.sampled)) for e in episodes],
        }
        return trainer_of("GRPO", groups, {"scale_rewards": "none"} | config, rollout_func=lambda *_: dict(rolled_out))

    return make


@pytest.fixture
def policy(rl_settings):
    return load_policy(rl_settings(micro_batch_tokens=150), "full")


def after_prompt(episode, values):
    """With 0 for the environment's tokens."""
    at_place = dict(zip(episode.sampled, values, strict=True))
    return [at_place.get(place, 0) for place in range(episode.prompt_length, len(episode.tokens))]


def padded(groups, values):
    episodes = [episode for group in groups for episode in group.episodes]
    rows = [torch.tensor(after_prompt(*pair), dtype=torch.float32) for pair in zip(episodes, values, strict=True)]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)


def move(policy):
    """As an update would, so that the log-probabilities of before are old."""
    generator = torch.Generator().manual_seed(0)
    for weight in policy.model.parameters():
        weight.data += 0.01 * torch.randn(weight.shape, generator=generator)


def compare(policy, term, trainer, inputs, *, values=True):
    learner = Learner(policy, Ranks(), max_grad_norm=1e9)
    metrics = learner.backward(term)
    trainer.model.load_state_dict(policy.model.state_dict())
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    theirs = torch.cat([trainer.model.get_parameter(name).grad.flatten() for name in learner.parameters])
    ours = torch.cat([weight.grad.flatten() for weight in learner.parameters.values()])
    assert theirs.norm() > 0.01
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()
    if values:
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
        assert abs(metrics["loss"]) > 1e-3
    return metrics


LOSSES = {
    "dapo": EPSILONS | {"loss_type": "dapo"},
    "grpo": EPSILONS | {"loss_type": "grpo"},
    "dr_grpo": EPSILONS | {"loss_type": "dr_grpo"},
    "gspo": EPSILONS | {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.15},
    "my_loss.py:sapo": {"loss_type": "sapo"},
}


@pytest.fixture
def settings(rl_settings, tmp_path, monkeypatch):
    write_guide(tmp_path)
    monkeypatch.chdir(tmp_path)
    return lambda **changes: rl_settings(scale_advantages=False, max_tokens=MAX_TOKENS, **CLIPS | changes)


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_has_trls_value_and_gradient_where_clipping_bites(policy, settings, grpo_trainer_of, loss):
    groups = played(policy, temperature=TEMPERATURE, noise=0.6)
    objective = Grpo(settings(loss=loss, batch_passes=2), policy, Ranks())
    term = objective.term(samples_in(objective.grade(groups, TEMPERATURE)[0]), TEMPERATURE)
    trainer, inputs = grpo_trainer_of(groups, **LOSSES[loss])
    inputs["old_per_token_logps"] = inputs["sampling_per_token_logps"]
    metrics = compare(policy, term, trainer, inputs)
    assert ":" in loss or 0.05 < metrics["loss/clipped"] < 0.8


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("loss", [loss for loss in LOSSES if loss != "gspo"])
def test_the_capped_importance_weight_is_trls(policy, settings, grpo_trainer_of, loss, passes):
    groups = played(policy, temperature=TEMPERATURE, noise=0.6)
    objective = Grpo(settings(loss=loss, importance_cap=CAP, batch_passes=passes), policy, Ranks())
    term = objective.term(samples_in(objective.grade(groups, TEMPERATURE)[0]), TEMPERATURE)
    correction = {"vllm_importance_sampling_mode": "token_truncate", "vllm_importance_sampling_clip_max": CAP}
    trainer, inputs = grpo_trainer_of(groups, num_iterations=passes, **LOSSES[loss] | correction)
    assert ("old_per_token_logps" in inputs) == (passes == 2)
    trainer.use_vllm = True  # Its loss then corrects for the log-probabilities that the episodes came with.
    if passes == 2:
        move(policy)
    # The guide's loss is a scalar, whose value can only take the episode's mean weight.
    metrics = compare(policy, term, trainer, inputs, values=":" not in loss)
    assert 0.05 < metrics["importance_capped"] < 0.8
    assert passes == 1 or ":" in loss or metrics["loss/clipped"] > 0.05


@pytest.mark.parametrize("takes_over", [False, True])
def test_the_kl_penalty_has_trls_gradient_and_a_users_loss_can_have_its_value(
    policy, settings, grpo_trainer_of, own, takes_over
):
    objective = Grpo(settings(kl_weight=0.5, loss=own(K3) if takes_over else "dapo"), policy, Ranks())
    start = load_policy(settings())
    move(policy)
    groups = played(policy, temperature=TEMPERATURE)
    samples = samples_in(objective.grade(groups, TEMPERATURE)[0])
    trainer, inputs = grpo_trainer_of(groups, **LOSSES["dapo"], use_bias_correction_kl=not takes_over)
    reference = [logprobs.tolist() for logprobs in logprobs_by_sample(start, samples, TEMPERATURE)]
    trainer.beta, inputs["ref_per_token_logps"] = 0.5, padded(groups, reference)
    compare(policy, objective.term(samples, TEMPERATURE), trainer, inputs, values=takes_over)


def test_leave_one_out_gives_the_advantages_of_trls_rloo(policy, settings, trainer_of):
    groups = played(policy)
    groups[1].episodes[2].reward = Reward(None)
    ours = [
        each for group in groups for each in credit_of(settings(advantage="leave_one_out").function("advantage"), group)
    ]
    _, inputs = trainer_of("RLOO", groups, {})
    assert [each or 0 for each in ours] == pytest.approx(inputs["advantages"].tolist(), abs=1e-5)


def test_scaled_advantages_differ_from_trls_by_bessels_correction(policy, rl_settings, grpo_trainer_of):
    groups = played(policy)
    ours = [each for group in groups for each in credit_of(rl_settings().function("advantage"), group)]
    _, inputs = grpo_trainer_of(groups, scale_rewards="group")
    assert [each * math.sqrt(3 / 4) for each in ours] == pytest.approx(inputs["advantages"].tolist(), rel=1e-3)
