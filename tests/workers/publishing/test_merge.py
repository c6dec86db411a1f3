import json
import shutil

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from workers import merge
from workers.publishing import merging
from workers.stage.files import read_result

TOKENS = torch.arange(20)[None]


@pytest.fixture
def run(miniature, echo_corpus, tmp_path):
    def run_merge(**settings):
        defaults = {"model": miniature(), "corpus": echo_corpus, "output_dir": tmp_path, "threads": 1}
        merge.run(merge.Settings(**defaults | settings))
        return read_result(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path / "model")

    return run_merge


@pytest.fixture
def bf16_base(miniature, tmp_path, bf16_storage_at_any_size):
    folder = shutil.copytree(miniature(), tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(miniature(), dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def scaled(stage, factor, folder):
    shutil.copytree(stage / "adapter", folder)
    weights = load_file(stage / "adapter/adapter_model.safetensors")
    save_file({k: w * factor if "lora_B" in k else w for k, w in weights.items()}, folder / "adapter_model.safetensors")
    return folder


def adapter_logits(base, adapter):
    return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)(TOKENS).logits


@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "dropout_gpt2"])
def test_plain_transformers_loads_the_merged_model_with_its_template(run, make_policy, miniature, variant, tmp_path):
    make_policy(variant).save_adapter(tmp_path / "adapter")
    result, model = run(model=miniature(variant), adapter=tmp_path / "adapter")
    assert torch.allclose(model(TOKENS).logits, adapter_logits(miniature(variant), tmp_path / "adapter"), atol=1e-3)
    assert (result["update_lost"], result["top_token_agreement"], result["max_logit_gap"] < 1e-3) == (False, 1, True)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    assert "<|im_start|>user" in tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert tokenizer.eos_token_id in model.generation_config.eos_token_id


def test_a_tiny_update_that_bf16_erases_is_flagged_and_auto_avoids_it(run, bf16_base, echo_sft, tmp_path):
    large, model = run(model=bf16_base, adapter=echo_sft)
    assert (large["update_lost"], large["warnings"], model.dtype) == (False, [], torch.bfloat16)

    tiny = scaled(echo_sft, 1e-4, tmp_path / "tiny")
    erased, _ = run(model=bf16_base, adapter=tiny, dtype="bfloat16")
    assert (erased["update_lost"], erased["relative_gap"] > 0.8) == (True, True)
    assert "merge.dtype=float32" in erased["warnings"][0]

    kept, model = run(model=bf16_base, adapter=tiny)
    assert (kept["update_lost"], kept["relative_gap"] < 0.05, model.dtype) == (False, True, torch.float32)
    assert "Saved in float32" in kept["warnings"][0]


def test_a_tiny_rl_update_on_a_large_sft_one_is_flagged(run, bf16_base, echo_sft, tmp_path):
    nudged = scaled(echo_sft, 1.001, tmp_path / "rl")
    result, _ = run(model=bf16_base, adapter=nudged, earlier_adapter=echo_sft, dtype="bfloat16")
    assert result["relative_gap"] < 0.25 < result["rl_relative_gap"]
    assert result["update_lost"]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layer", ["lm_head", "embed_tokens"])
def test_an_adapter_on_tied_embeddings_reloads_with_the_same_logits(run, miniature, layer, tmp_path):
    config = LoraConfig(r=4, target_modules=[layer, "q_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(miniature()), config).save_pretrained(tmp_path / "adapter")
    _, model = run(adapter=tmp_path / "adapter")
    assert torch.allclose(model(TOKENS).logits, adapter_logits(miniature(), tmp_path / "adapter"), atol=1e-3)


def test_a_temperature_without_sampling_in_the_generation_config_is_kept(run, miniature, echo_sft, tmp_path):
    base = shutil.copytree(miniature(), tmp_path / "base")
    (base / "generation_config.json").write_text(json.dumps({"temperature": 0.9, "top_p": 0.6, "do_sample": False}))
    config = run(model=base, adapter=echo_sft)[1].generation_config
    assert (config.temperature, config.top_p, config.do_sample) == (0.9, 0.6, False)


def test_a_model_with_capped_attention_is_merged(run, make_policy, miniature, tmp_path):
    make_policy("capped_gemma2").save_adapter(tmp_path / "adapter")
    result, _ = run(model=miniature("capped_gemma2"), adapter=tmp_path / "adapter")
    assert result["max_logit_gap"] < 1e-3


@pytest.mark.parametrize(("variant", "dtype", "tied"), [("qwen2", "bfloat16", True), ("qwen3", "float32", False)])
def test_a_bf16_model_is_merged_in_parts_to_the_weights_of_a_whole_merge(
    run, make_policy, miniature, tmp_path, monkeypatch, variant, dtype, tied
):
    base = shutil.copytree(miniature(variant), tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16, tie_word_embeddings=tied).save_pretrained(base)
    make_policy(model=base).save_adapter(tmp_path / "adapter")
    monkeypatch.setattr(merging, "_SHARD_BYTES", 50_000)
    result, model = run(model=base, adapter=tmp_path / "adapter", dtype=dtype)
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    assert (model.dtype, result["update_lost"]) == (getattr(torch, dtype), False)
    wide = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    whole = PeftModel.from_pretrained(wide, tmp_path / "adapter").merge_and_unload().to(model.dtype)
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("loads", "wanted", "expected"),
    [([0] * 16, None, 8), ([0, 99, 0, 3], None, 3), ([99, 99], None, 1), ([0] * 4, 2, 2)],
)
def test_a_merge_borrows_idle_cores(monkeypatch, loads, wanted, expected):
    monkeypatch.setattr("psutil.cpu_percent", lambda *_, **__: loads)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(len(loads))))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(torch, "set_num_threads", (chosen := []).append)
    merging.use_threads(wanted)
    assert chosen == [expected]
