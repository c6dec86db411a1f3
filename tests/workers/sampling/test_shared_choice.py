"""When a stage samples from the sweep's shared engine, and what it does when it cannot."""

import math
import socket
from unittest.mock import Mock

import pytest

from workers import rl
from workers.models.snapshots import snapshot
from workers.sampling.choice import SamplerChoice
from workers.sampling.settings import EngineSettings, why_not_shared
from workers.sampling.transformers_sampler import TransformersSampler
from workers.sampling.vllm_sampler import VllmSampler
from workers.sampling.vllm_server import NoAnswerError, SharedServer
from workers.stage.errors import StageError

PLANNED = "http://127.0.0.1:0"


@pytest.fixture(autouse=True)
def vllm_is_installed(monkeypatch):
    monkeypatch.setattr("workers.sampling.settings.has_vllm", lambda: True)


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({}, None),
        ({"sampler": "transformers"}, "transformers"),
        ({"vllm_url": "http://127.0.0.1:1"}, "vllm_url"),
        ({"vllm_args": {"seed": 1}}, "vllm_args"),
        ({"vllm_memory": 0.5}, "vllm_memory"),
        ({"gpus": 2, "vllm_gpus": 1}, "vllm_gpus"),
        ({"gpus": 2}, "several GPUs"),
        ({"problem_cap": 8, "step_cap": 2}, "budget"),
        ({"problem_cap": 8, "step_cap": 2, "sampler": "vllm"}, None),
    ],
)
def test_the_address_conflicts_with_no_setting_and_gives_way_to_some(given, reason):
    common = {"model": "m", "corpus": "c", "adapter": "a", "output_dir": "o", "env": {"reward": "exact"}} | given
    settings = rl.Settings(**common, vllm_service=PLANNED)
    assert reason in why_not_shared(settings) if reason else why_not_shared(settings) is None
    assert settings.keyed_values() == rl.Settings(**common).keyed_values()


def test_a_stage_run_after_its_sweep_samples_as_it_would_alone(make_policy, tmp_path, capsys):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        settings = EngineSettings(vllm_service=f"http://127.0.0.1:{unheard.getsockname()[1]}")
        choice = SamplerChoice(make_policy(), settings)
        with choice.open(tmp_path, None) as sampler:
            assert isinstance(sampler, TransformersSampler)
    assert choice.name == "transformers"
    assert "nothing listens" in capsys.readouterr().out


def test_only_auto_goes_on_without_a_service_that_does_not_suit(address, make_policy, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(SharedServer, "start", Mock(side_effect=StageError("takes 8 tokens")))
    choice = SamplerChoice(make_policy(), EngineSettings(vllm_service=address))
    with choice.open(tmp_path, None):
        assert choice.name == "transformers"
    assert "Warning: going on without vLLM, because sampler is auto. takes 8 tokens" in capsys.readouterr().out
    choice = SamplerChoice(make_policy(), EngineSettings(vllm_service=address, sampler="vllm"))
    with pytest.raises(StageError, match="takes 8 tokens"), choice.open(tmp_path, None):
        pass


def test_a_service_that_dies_fails_the_stage_even_under_auto(address, make_policy, monkeypatch, tmp_path):
    monkeypatch.setattr(SharedServer, "start", Mock(side_effect=NoAnswerError("reset")))
    choice = SamplerChoice(make_policy(), EngineSettings(vllm_service=address))
    with pytest.raises(StageError, match="reset"), choice.open(tmp_path, None):
        pass


def test_non_finite_weights_are_never_sent(make_policy, tmp_path):
    policy, engine = make_policy(), Mock()
    weights = snapshot(policy)
    next(iter(weights.values()))[0, 0] = math.inf
    with pytest.raises(StageError, match="non-finite weights"):
        VllmSampler(engine, policy, tmp_path, "owner").load(weights)
    engine.load.assert_not_called()
