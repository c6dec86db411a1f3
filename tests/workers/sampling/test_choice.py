"""What can be known about the vLLM sampler without an engine: where it would run, and what it is handed."""

import socket

import pytest
import torch
from safetensors import safe_open

from workers.errors import StageError
from workers.models.twin import snapshot
from workers.sampling import choice
from workers.sampling.agreement import check_agreement
from workers.sampling.settings import EngineSettings
from workers.sampling.transformers_sampler import TwinSampler
from workers.sampling.vllm_engine import Placement, engine_environment
from workers.sampling.vllm_sampler import VllmSampler


@pytest.mark.parametrize(
    ("device", "installed", "expected"),
    [("cuda", True, "vllm"), ("cuda", False, "transformers"), ("cpu", True, "transformers")],
)
def test_auto_is_vllm_on_a_gpu_where_it_is_installed(monkeypatch, device, installed, expected):
    monkeypatch.setattr(choice, "has_vllm", lambda: installed)
    assert choice.sampler_name(EngineSettings(), device) == expected
    assert choice.sampler_name(EngineSettings(sampler="transformers"), device) == "transformers"
    assert choice.sampler_name(EngineSettings(), device, weights_share=0.5) == "transformers"


def test_an_engine_sees_its_own_gpus_and_nothing_of_torchrun():
    inherited = {"CUDA_VISIBLE_DEVICES": "4,5,6,7", "RANK": "1", "LOCAL_RANK": "1", "MASTER_PORT": "1", "HOME": "/h"}
    shared = engine_environment(inherited, torch.device("cuda", 1), Placement())
    assert (shared["CUDA_VISIBLE_DEVICES"], shared.keys() & inherited) == ("5", {"CUDA_VISIBLE_DEVICES", "HOME"})
    assert engine_environment(inherited, torch.device("cuda", 0), Placement((2, 3)))["CUDA_VISIBLE_DEVICES"] == "6,7"
    with pytest.raises(StageError, match="GPU 4"):
        engine_environment(inherited, torch.device("cuda", 0), Placement((3, 4)))


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
def test_an_adapter_is_served_under_the_names_of_the_checkpoint(make_policy, variant, tmp_path):
    policy = make_policy(variant)
    sampler = VllmSampler(None, policy, tmp_path, "owner")
    with safe_open(policy.source.folder / "model.safetensors", "pt") as file:
        modules = {f"base_model.model.{name.removesuffix('.weight')}" for name in list(file.keys())}
    assert {sampler._served_name(name).partition(".lora_")[0] for name in snapshot(policy)} <= modules


def test_log_probabilities_that_leave_out_the_temperature_are_noticed(make_policy):
    class Raw(TwinSampler):
        """As a server is by default. Greedy replies come with the model's own log-probabilities."""

        def sample(self, requests, temperature):
            return super().sample(requests, 0)

    policy = make_policy()
    assert check_agreement(TwinSampler(policy), policy, "") < 1e-4
    with pytest.raises(StageError, match="leave out the temperature"):
        check_agreement(Raw(policy), policy, "")


def test_a_server_that_is_not_there_is_named(make_policy, tmp_path):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        settings = EngineSettings(vllm_url=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        with pytest.raises(StageError, match="vllm serve"), choice.open_sampler(make_policy(), settings, tmp_path, 1):
            pass
