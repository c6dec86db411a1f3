"""What saves memory on a CPU: weights that stay in bf16, and activations that are not kept."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from workers.models import narrow
from workers.models import policy as policy_module
from workers.models.linear import has_onednn
from workers.models.policy import load_policy
from workers.models.settings import ModelStageSettings
from workers.models.twin import snapshot

pytestmark = pytest.mark.skipif(not has_onednn(), reason="needs an x86 CPU")
TOKENS = torch.arange(100)[None]


def bare_policy(folder):
    return load_policy(ModelStageSettings(device="cpu", model=folder, corpus=folder, output_dir=folder))


def matrix_types(policy):
    return {weight.dtype for name, weight in policy.model.named_parameters() if weight.ndim > 1 and "lora" not in name}


def test_weights_saved_in_bf16_stay_so_and_a_new_adapter_is_not_rounded(make_policy, monkeypatch):
    policy = make_policy("bf16_qwen2")
    assert (matrix_types(policy), policy.dtype) == ({torch.bfloat16}, torch.float32)
    monkeypatch.setattr(narrow, "is_saved_in_bf16", lambda folder: False)
    wide = make_policy("bf16_qwen2")
    assert matrix_types(wide) == {torch.float32}
    torch.testing.assert_close(snapshot(policy), snapshot(wide), atol=0, rtol=0)


def test_fp32_weights_are_not_rounded_because_their_config_says_bf16(miniature, tmp_path):
    folder = shutil.copytree(miniature("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert matrix_types(bare_policy(folder)) == {torch.float32}


@pytest.mark.parametrize(
    ("options", "held_in"),
    [
        ({}, torch.bfloat16),
        ({"use_rslora": True, "init_lora_weights": "gaussian"}, torch.bfloat16),
        ({"use_dora": True}, torch.float32),
        ({"init_lora_weights": "olora"}, torch.float32),
        ({"bias": "all"}, torch.float32),
        ({"target_modules": ["embed_tokens", "lm_head"]}, torch.float32),
        ({"modules_to_save": ["lm_head", "input_layernorm"]}, torch.float32),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_any_adapter_on_bf16_weights_gives_the_logits_that_peft_does_in_fp32(miniature, tmp_path, options, held_in):
    def base():
        return AutoModelForCausalLM.from_pretrained(miniature("bf16_qwen2"), dtype=torch.float32)

    made = get_peft_model(base(), LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | options))
    for parameter in made.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    made.save_pretrained(tmp_path, save_embedding_layers=False)
    policy = bare_policy(miniature("bf16_qwen2"))
    policy.load_adapter(tmp_path, trainable=False)
    assert matrix_types(policy) == {held_in}
    expected = PeftModel.from_pretrained(base(), tmp_path)(TOKENS).logits
    torch.testing.assert_close(policy.model(TOKENS).logits, expected, atol=1e-4, rtol=0)


def floats_kept_for_backward(policy):
    kept = {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes() // 4
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = policy.model.model(TOKENS, use_cache=False)
    assert output.last_hidden_state.requires_grad
    return sum(kept.values())


def test_the_activated_gate_and_the_gated_product_are_not_kept(make_policy, monkeypatch):
    policy = make_policy()
    monkeypatch.setattr(policy_module, "keep_fewer_activations", lambda model: None)
    saved = floats_kept_for_backward(make_policy()) - floats_kept_for_backward(policy)
    config = policy.model.config
    assert saved == TOKENS.numel() * config.num_hidden_layers * 2 * config.intermediate_size
