"""What saves memory on a CPU: weights that stay in bf16, and activations that are not kept."""

import json
import re
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from workers.models.cpu import bf16_storage, layers, matmul
from workers.models.cpu.matmul import on_x86
from workers.models.policy import load_policy
from workers.models.settings import ModelStageSettings
from workers.models.snapshots import snapshot
from workers.stage.errors import StageError

pytestmark = [
    pytest.mark.skipif(not on_x86(), reason="needs an x86 CPU"),
    pytest.mark.usefixtures("bf16_storage_at_any_size"),
]
TOKENS = torch.arange(100)[None]


def bare_policy(folder):
    return load_policy(ModelStageSettings(device="cpu", model=folder, corpus=folder, output_dir=folder))


def matrix_types(policy):
    return {weight.dtype for name, weight in policy.model.named_parameters() if weight.ndim > 1 and "lora" not in name}


def test_weights_saved_in_bf16_stay_so_and_a_new_adapter_is_not_rounded(make_policy, monkeypatch):
    policy = make_policy("bf16_qwen2")
    assert (matrix_types(policy), policy.dtype) == ({torch.bfloat16}, torch.float32)
    monkeypatch.setattr(bf16_storage, "is_worthwhile", lambda folder: False)
    upcast = make_policy("bf16_qwen2")
    assert matrix_types(upcast) == {torch.float32}
    torch.testing.assert_close(snapshot(policy), snapshot(upcast), atol=0, rtol=0)


@pytest.mark.parametrize(("short_by", "held_in"), [(0, torch.bfloat16), (1, torch.float32)], ids=str)
def test_weights_stay_in_bf16_only_if_that_saves_enough(miniature, monkeypatch, short_by, held_in):
    folder = miniature("bf16_qwen2")
    monkeypatch.setattr(bf16_storage, "_MIN_BYTES_SAVED", (folder / "model.safetensors").stat().st_size + short_by)
    assert_computes_as_in_fp32(folder, held_in)


def test_fp32_weights_are_not_rounded_because_their_config_says_bf16(miniature, tmp_path):
    folder = shutil.copytree(miniature("llama"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    assert matrix_types(bare_policy(folder)) == {torch.float32}


def assert_computes_as_in_fp32(folder, held_in):
    policy = bare_policy(folder)
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(TOKENS).logits
    torch.testing.assert_close(policy.model(TOKENS).logits, expected, atol=1e-4, rtol=0)
    assert matrix_types(policy) == {held_in}


def test_fp32_weights_are_not_rounded_because_another_file_is_in_bf16(miniature, tmp_path):
    folder = shutil.copytree(miniature("llama"), tmp_path / "model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    save_file({"weight": torch.ones(1, 64).bfloat16()}, folder / "value_head.safetensors")
    assert_computes_as_in_fp32(folder, torch.float32)


@pytest.mark.parametrize("held_in", [torch.bfloat16, torch.float32], ids=str)
def test_every_shard_counts_and_no_other_file_does(miniature, tmp_path, held_in):
    folder = shutil.copytree(miniature("bf16_qwen2"), tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    model = AutoModelForCausalLM.from_pretrained(miniature("bf16_qwen2"))
    last = model.model.layers[-1].mlp.down_proj.to(held_in)
    last.weight.data *= 1.1
    model.save_pretrained(folder, max_shard_size="50KB")
    (folder / "._model.safetensors").write_bytes(b"What macOS leaves beside a file that it copies.")
    assert_computes_as_in_fp32(folder, held_in)


def test_an_adapter_that_transformers_finds_beside_the_weights_is_not_rounded(miniature, tmp_path):
    folder = shutil.copytree(miniature("bf16_qwen2"), tmp_path / "model")
    config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder), config).bfloat16().save_pretrained(folder)
    assert_computes_as_in_fp32(folder, torch.float32)


@pytest.mark.parametrize("variant", ["bf16_qwen2", "dropout_gpt2"])
def test_weights_that_are_cut_short_are_named(miniature, tmp_path, variant):
    weights = shutil.copytree(miniature(variant), tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(StageError, match=f"the weights in {weights.parent} are damaged"):
        bare_policy(weights.parent)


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
        ({"target_modules": [], "target_parameters": ["mlp.down_proj.weight"]}, torch.float32),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_any_adapter_on_bf16_weights_computes_and_learns_as_peft_does_in_fp32(miniature, tmp_path, options, held_in):
    def base():
        return AutoModelForCausalLM.from_pretrained(miniature("bf16_qwen2"), dtype=torch.float32)

    made = get_peft_model(base(), LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | options))
    for parameter in made.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    made.save_pretrained(tmp_path, save_embedding_layers=False)
    policy = bare_policy(miniature("bf16_qwen2"))
    policy.load_adapter(tmp_path, trainable=True)
    models = policy.adapter, PeftModel.from_pretrained(base(), tmp_path, is_trainable=True)
    logits = [model(TOKENS).logits for model in models]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert matrix_types(policy) == {held_in}
    sum(each.square().mean() for each in logits).backward()
    gradients = [{name: weight.grad for name, weight in model.named_parameters()} for model in models]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("variant", ["qwen2", "bf16_qwen2"])
@pytest.mark.parametrize("rows", [1, 4, 100])
def test_no_product_falls_to_the_reference_kernel(make_policy, variant, rows, monkeypatch, capfd):
    """oneDNN takes it without a word, for operands with gaps in them."""
    monkeypatch.setattr(matmul, "USES_MKL", False)
    monkeypatch.setattr(matmul, "_UPCAST_CHUNK", 100)
    policy = make_policy(variant)
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        policy.model(TOKENS[:, :3].repeat(rows, 1), logits_to_keep=1).logits.sum().backward()
    kernels = set(re.findall(r",inner_product,(\w+)", capfd.readouterr().out))
    assert kernels
    assert "ref" not in kernels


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
    monkeypatch.setattr(layers, "recompute_mlp_gates", lambda model: None)
    saved = floats_kept_for_backward(make_policy()) - floats_kept_for_backward(policy)
    config = policy.model.config
    assert saved == TOKENS.numel() * config.num_hidden_layers * 2 * config.intermediate_size
