"""What can be known about the vLLM sampler without an engine: where it would run, and what it is handed."""

import importlib
import json
import os
import socket
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from workers import evaluate, rl
from workers.models.loading import choose_linear_attention_kernels
from workers.models.policy import load_policy
from workers.models.settings import ModelStageSettings
from workers.models.snapshots import snapshot
from workers.sampling import choice
from workers.sampling.agreement import check_agreement
from workers.sampling.sampled_model import SampledModel
from workers.sampling.settings import EngineSettings, Placement, sampler_name
from workers.sampling.transformers_sampler import ConcurrentSampler, TransformersSampler
from workers.sampling.vllm_engine import engine_arguments, engine_environment
from workers.sampling.vllm_sampler import VllmSampler
from workers.stage.errors import StageError
from workers.stage.files import read_result


@pytest.mark.parametrize(
    ("device", "installed", "expected"),
    [("cuda", True, "vllm"), ("cuda", False, "transformers"), ("cpu", True, "transformers")],
)
def test_auto_is_vllm_on_a_gpu_where_it_is_installed(monkeypatch, device, installed, expected):
    monkeypatch.setattr("workers.sampling.settings.has_vllm", lambda: installed)
    assert sampler_name(EngineSettings(), device) == expected
    assert sampler_name(EngineSettings(sampler="transformers"), device) == "transformers"
    assert sampler_name(EngineSettings(), device, model=SampledModel(weights_share=0.5)) == "transformers"


def test_an_engine_sees_its_own_gpus_and_nothing_of_torchrun():
    inherited = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "RANK": "1", "LOCAL_RANK": "1", "MASTER_PORT": "1", "HOME": "/h"}
    shared = engine_environment(inherited, torch.device("cuda", 1), Placement())
    assert (shared["CUDA_VISIBLE_DEVICES"], shared.keys() & inherited) == ("5", {"CUDA_VISIBLE_DEVICES", "HOME"})
    assert engine_environment(inherited, torch.device("cuda", 0), Placement((2, 3)))["CUDA_VISIBLE_DEVICES"] == "6,7"
    with pytest.raises(StageError, match="GPU 4"):
        engine_environment(inherited, torch.device("cuda", 0), Placement((3, 4)))


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_an_adapter_is_served_and_saved_under_the_names_of_the_checkpoint(make_policy, variant, tmp_path):
    policy = make_policy(variant)
    policy.save_adapter(tmp_path / "adapters/saved")
    VllmSampler(Mock(), policy, tmp_path / "served", "owner").load(snapshot(policy))
    checkpoint = load_file(policy.source.folder / "model.safetensors")
    modules = {f"base_model.model.{name.removesuffix('.weight')}" for name in checkpoint}
    saved, served = (load_file(path) for path in sorted(tmp_path.glob("*/*/adapter_model.safetensors")))
    assert {name.partition(".lora_")[0] for name in served} <= modules
    torch.testing.assert_close(saved, snapshot(policy) | served, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*unexpected adapter keys")
def test_a_multimodal_models_adapter_loads_under_the_saved_names_and_the_released_ones(make_policy, tmp_path):
    policy, tokens = make_policy("qwen3_5"), torch.arange(20)[None]
    base = policy.source.folder
    policy.save_adapter(tmp_path / "saved")
    policy.adapter.save_pretrained(tmp_path / "released")
    assert not any("language_model" in name for name in load_file(tmp_path / "released/adapter_model.safetensors"))
    for folder in (tmp_path / "saved", tmp_path / "released"):
        ours = load_policy(ModelStageSettings(device="cpu", model=base, corpus=folder, output_dir=folder))
        with warnings.catch_warnings(action="error"):
            ours.load_adapter(folder, trainable=False)
        as_on_the_card = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), folder)
        for model in (ours.model, as_on_the_card):
            assert torch.allclose(model(tokens).logits, policy.model(tokens).logits, atol=1e-4)


def test_missing_kernels_are_named_on_a_gpu_and_installed_ones_are_hidden_on_a_cpu(monkeypatch, tmp_path, capsys):
    config = SimpleNamespace(layer_types=["linear_attention"])
    with patch.dict(sys.modules, fla=None):
        choose_linear_attention_kernels(config, torch.device("cuda"))
        assert "[linear-attention]" in capsys.readouterr().out
        del sys.modules["fla"]
        (tmp_path / "fla.py").touch()
        monkeypatch.syspath_prepend(tmp_path)
        choose_linear_attention_kernels(config, torch.device("cuda"))
        assert not capsys.readouterr().out
        choose_linear_attention_kernels(config, torch.device("cpu"))
        with pytest.raises(ImportError):
            importlib.import_module("fla")


@pytest.fixture
def broken_vllm(monkeypatch, tmp_path):
    """The engine's process imports a vLLM that cannot start, and `auto` chooses as it does on a GPU."""
    (site := tmp_path / "site").mkdir()
    (site / "vllm.py").write_text("raise RuntimeError('no kernel image')")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", f"{site}{os.pathsep}{Path(choice.__file__).parents[2]}")
    monkeypatch.setattr(choice, "sampler_name", lambda given, _, *more: sampler_name(given, "cuda", *more))


def test_auto_goes_on_without_an_engine_that_fails_and_records_it(
    broken_vllm, miniature, echo_corpus, echo_sft, tmp_path, capsys
):
    common = {"model": miniature(), "corpus": echo_corpus, "adapter": echo_sft, "device": "cpu", "max_tokens": 2}
    common |= {"env": {"reward": "exact"}}
    rl.run(rl.Settings(**common, output_dir=tmp_path / "rl", max_steps=1, batch_size=2, rollouts_per_example=2))
    evaluate.run(evaluate.Settings(**common, output_dir=tmp_path / "evaluate", samples=0))
    said = capsys.readouterr().out
    assert said.count("going on without vLLM") == said.count("no kernel image") == 2
    run = json.loads((tmp_path / "rl/run.json").read_text())["run"]
    records = [run, read_result(tmp_path / "rl"), read_result(tmp_path / "evaluate")]
    assert [record["sampler"] for record in records] == ["transformers"] * 3
    with pytest.raises(StageError, match="no kernel image"):
        evaluate.run(evaluate.Settings(**common, output_dir=tmp_path / "asked", sampler="vllm"))


def test_auto_goes_on_without_an_engine_that_samples_another_model(broken_vllm, make_policy, monkeypatch, tmp_path):
    engine = Mock(sample=lambda prompts, _: [([1, 2], [-0.1, -0.1])] * len(prompts))
    monkeypatch.setattr(choice, "LocalEngine", lambda *_: engine)
    chosen = choice.SamplerChoice(make_policy(), EngineSettings())
    assert chosen.name == "vllm"
    with chosen.open(tmp_path, None) as sampler:
        engine.close.assert_called_once()
        assert isinstance(sampler, TransformersSampler)
    assert chosen.name == "transformers"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"problem_cap": 8, "step_cap": 2}, "transformers"),
        ({"problem_cap": 8}, "vllm"),
        ({"problem_cap": 8, "step_cap": 2, "sampler": "vllm"}, "vllm"),
    ],
)
def test_auto_starts_no_engine_for_a_few_replies(broken_vllm, given, expected):
    settings = rl.Settings(model="m", corpus="c", adapter="a", output_dir="o", env={"reward": "exact"}, **given)
    assert sampler_name(settings, "cuda") == expected


@pytest.mark.parametrize(
    ("variant", "dtype", "rows"), [("qwen2", "float16", 256), ("qwen2", "bfloat16", 256), ("qwen3_5", "bfloat16", 128)]
)
def test_an_engine_on_a_gpu_computes_in_the_policys_type(make_policy, monkeypatch, variant, dtype, rows):
    policy = replace(make_policy(variant), dtype=getattr(torch, dtype))
    monkeypatch.setattr(type(policy), "device", torch.device("cuda"))
    arguments = engine_arguments(policy, EngineSettings(), Placement(), None)
    assert (arguments["dtype"], arguments["max_num_seqs"]) == (dtype, rows)


def test_log_probabilities_that_leave_out_the_temperature_are_noticed(make_policy):
    class Raw(ConcurrentSampler):
        """As a server is by default. Greedy replies come with the model's own log-probabilities."""

        def sample(self, requests, temperature):
            return super().sample(requests, 0)

    policy = make_policy()
    assert check_agreement(ConcurrentSampler(policy), policy, "") < 1e-4
    with pytest.raises(StageError, match="leave out the temperature"):
        check_agreement(Raw(policy), policy, "")


def test_a_server_that_is_not_there_is_named(make_policy, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        settings = EngineSettings(vllm_url=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        chosen = choice.SamplerChoice(make_policy(), settings)
        with pytest.raises(StageError, match="vllm serve"), chosen.open(tmp_path, 1):
            pass
