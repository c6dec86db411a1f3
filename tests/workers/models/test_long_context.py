import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks.long_context import TOLERANCE, step_peak
from workers.methods.sft import cross_entropy
from workers.models.miniature import build_miniature
from workers.models.policy import load_policy
from workers.models.sample import Sample
from workers.models.settings import ModelStageSettings
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

WINDOWS = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen2": {"use_sliding_window": True, "max_window_layers": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "tuning"), [("qwen3", "lora"), ("gemma3_text", "full")])
def test_a_step_takes_memory_in_proportion_to_its_length(architecture, tuning):
    assert step_peak(architecture, tuning, 16384) < 4 * TOLERANCE * step_peak(architecture, tuning, 4096)


@pytest.mark.parametrize("window", [5, 11, 64])
@pytest.mark.parametrize("architecture", WINDOWS)
def test_a_window_in_blocks_is_the_models_own(architecture, window, tmp_path, monkeypatch):
    monkeypatch.setattr("workers.models.attention._WINDOW_BLOCK", 8)
    build_miniature(architecture, tmp_path, initializer_range=0.15, sliding_window=window, **WINDOWS[architecture])
    policy = load_policy(ModelStageSettings(model=tmp_path, corpus=tmp_path, output_dir=tmp_path, device="cpu"), "full")
    stock, tokens = AutoModelForCausalLM.from_pretrained(tmp_path), torch.arange(30)[None]
    (loss := stock(tokens, labels=tokens).loss).backward()

    learner, sample = Learner(policy, Ranks(), max_grad_norm=1e9), Sample([*range(30)], [*range(1, 30)], [1.0] * 29)
    assert learner.backward(Term([sample], cross_entropy))["loss"] == pytest.approx(loss.item(), abs=1e-5)
    for name, weight in stock.named_parameters():
        torch.testing.assert_close(learner.parameters[name].grad, weight.grad, atol=1e-5, rtol=1e-4)

    [reply] = TransformersSampler(policy).sample([Request([*range(30)], 3, 0)], 1.0)
    logprobs = stock(torch.tensor([[*range(30), *reply.tokens]])).logits[0, 29:].log_softmax(-1)
    assert reply.logprobs == pytest.approx([logprobs[at, t].item() for at, t in enumerate(reply.tokens)], abs=1e-4)
