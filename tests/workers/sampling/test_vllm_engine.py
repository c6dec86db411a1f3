"""Against the real engine. `.ci/vllm` installs one and runs these. A start takes a minute, so there are three."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress

import psutil
import pytest
import torch

from workers import baselines, evaluate, rl, sft
from workers.models.adapters import set_weights, snapshot
from workers.models.miniature import build_miniature
from workers.sampling.choice import SamplerChoice
from workers.sampling.sampler import Request
from workers.sampling.settings import EngineSettings, Placement, has_vllm
from workers.sampling.transformers_sampler import TransformersSampler
from workers.sampling.vllm_engine import engine_environment
from workers.sampling.vllm_sampler import VllmSampler
from workers.sampling.vllm_server import Server
from workers.stage.command import parse
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result

if not has_vllm() and not os.environ.get("REQUIRE_VLLM"):
    pytest.skip("vLLM is not installed", allow_module_level=True)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    torch.set_num_threads(1)
    build_miniature("qwen3", folder, initializer_range=0.15, head_dim=32)
    # Sampling must pay no heed to this.
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "top_k": 1, "repetition_penalty": 2.0})
    )
    return folder


@pytest.fixture(scope="module")
def adapter(model, echo_corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    folders = {"model": model, "corpus": echo_corpus, "output_dir": folder}
    sft.run(sft.Settings(**folders, device="cpu", epochs=3, batch_size=12, learning_rate=1e-2))
    return folder


@pytest.fixture
def argv(model, echo_corpus, adapter, tmp_path):
    # It differs between any two replies, so every step makes an update.
    rewards = tmp_path / "rewards.py"
    rewards.write_text("def total(completions, completion_ids, **_):\n    return list(map(sum, completion_ids))\n")
    words = ["--model", model, "--corpus", echo_corpus, "--adapter", adapter, "--output-dir", tmp_path]
    words += [
        "--env",
        json.dumps({"reward": f"{rewards}:total"}),
        "--device",
        "cpu",
        "--max-tokens",
        4,
        "--max-length",
        256,
    ]
    words += ["--temperature", 1.3, "--learning-rate", 2e-3, "--batch-size", 32]
    return [str(word) for word in words]


def train(argv, *more):
    settings = parse(rl.Settings, [*argv, *map(str, more)])
    rl.run(settings)
    return list(read_jsonl(settings.output_dir / "metrics.jsonl"))


def wait_until(condition):
    """pytest-timeout ends a wait that is in vain."""
    while not (value := condition()):
        time.sleep(0.1)
    return value


def alive(processes):
    def runs(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if runs(process)]


@contextmanager
def started(*command, **options):
    with psutil.Popen([sys.executable, *command], **options) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for each in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.kill()


def test_each_update_reaches_the_engine_and_the_gap_shows_when_one_does_not(argv, tmp_path, monkeypatch, capsys):
    load, folders, engine, others = VllmSampler.load, [], set(), set(psutil.Process().children(recursive=True))

    def watched(self, weights):
        # The check at the start, and versions 0 to 4. Then the sync is cut.
        if len(folders) < 6:
            load(self, weights)
            folders.append([path.name for path in (tmp_path / ".sampler-0").iterdir()])
        engine.update(set(psutil.Process().children(recursive=True)) - others)
        listening = [c.laddr.ip for p in alive(engine) for c in p.net_connections() if c.status == psutil.CONN_LISTEN]
        assert set(listening) <= {"127.0.0.1", "::1"}

    monkeypatch.setattr(VllmSampler, "load", watched)
    rows = train(argv, "--sampler", "vllm", "--max-steps", 7)
    gaps = [row["logprob_mismatch"] for row in rows]
    assert max(gaps[:5]) < 1e-3
    assert min(gaps[5:]) > 1e-2
    assert len({name for (name,) in folders}) == 6
    assert engine
    assert not alive(engine)
    assert not (tmp_path / ".sampler-0").exists()
    assert "Sampling with vLLM on cpu" in capsys.readouterr().out
    assert read_result(tmp_path)["sampler"] == "vllm"


def test_an_asynchronous_stage_saves_on_sigterm_to_all_its_processes_and_leaves_none(argv, tmp_path):
    endless = [*argv, "--max-steps", "1000000", "--max-async-level", "1"]
    with started("-m", "workers.rl", *endless, "--sampler", "vllm", stdout=subprocess.PIPE, text=True) as stage:
        assert any(line.startswith("step 4/") for line in stage.stdout)
        engine = stage.children(recursive=True)
        for process in (*engine, stage):
            process.terminate()
        assert stage.wait() == 128 + signal.SIGTERM
    assert engine
    assert not alive(engine)
    rows = list(read_jsonl(tmp_path / "metrics.jsonl"))
    assert {row["async_level"] for row in rows} == {0, 1}
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{len(rows):08d}.pt"]


def test_the_engine_ends_when_its_stage_is_killed(argv):
    with started("-m", "workers.rl", *argv, "--sampler", "vllm") as stage:

        def hosts():
            assert stage.poll() is None
            with suppress(psutil.NoSuchProcess):
                return [child for child in stage.children() if "workers.sampling.vllm_host" in child.cmdline()]

        engine = wait_until(hosts)
        stage.kill()
        stage.wait()
    wait_until(lambda: not alive(engine))


@pytest.fixture(scope="module")
def server(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--host 127.0.0.1 --port {port} --dtype float32 --enforce-eager --max-model-len 512 --enable-lora"
    flags += " --max-lora-rank 16 --logprobs-mode processed_logprobs --kv-cache-memory-bytes 200000000"
    flags += " --distributed-executor-backend uni --disable-uvicorn-access-log"
    environment = engine_environment(os.environ, torch.device("cpu"), Placement())
    environment |= {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    # This is what `vllm serve` runs. That command looks for a package named vllm, and the CPU build has another name.
    command = ["-m", "vllm.entrypoints.openai.api_server", "--model", str(model), *flags.split()]
    with started(*command, env=environment) as process:

        def answers():
            assert process.poll() is None
            with suppress(OSError):
                return adapters_of(f"http://127.0.0.1:{port}") == []

        wait_until(answers)
        yield f"http://127.0.0.1:{port}"


def adapters_of(url):
    with urllib.request.urlopen(f"{url}/v1/models") as response:
        return [entry["id"] for entry in json.load(response)["data"] if entry["parent"]]


def test_a_server_follows_the_policy_and_holds_one_adapter_at_a_time(server, argv, tmp_path, monkeypatch):
    load, held = Server.load, []
    monkeypatch.setattr(Server, "load", lambda *args: (load(*args), held.append(adapters_of(server))))
    rows = train(argv, "--vllm-url", f"{server}/v1", "--max-steps", 4)
    assert max(row["logprob_mismatch"] for row in rows) < 1e-3
    assert len({name for (name,) in held}) == 5
    assert adapters_of(server) == []
    assert read_result(tmp_path)["sampler"] == "vllm_server"


@pytest.mark.parametrize("stage", [baselines, evaluate])
def test_an_evaluation_gives_the_greedy_replies_of_transformers(server, stage, model, echo_corpus, adapter, tmp_path):
    common = {"model": model, "corpus": echo_corpus, "device": "cpu", "env": {"reward": "exact"}}
    common |= {"max_tokens": 4, "max_length": 256, "samples": 2} | ({"adapter": adapter} if stage is evaluate else {})
    stage.run(stage.Settings(**common, output_dir=tmp_path / "vllm_server", vllm_url=server))
    stage.run(stage.Settings(**common, output_dir=tmp_path / "transformers"))
    served, plain = (list(read_jsonl(folder / "predictions/test.jsonl")) for folder in tmp_path.iterdir())
    assert served == plain
    assert all(read_result(folder)["sampler"] == folder.name for folder in tmp_path.iterdir())
    assert read_result(tmp_path / "vllm_server")["recipe"] == read_result(tmp_path / "transformers")["recipe"]


def test_replies_are_those_of_transformers_and_a_cached_prefix_is_never_stale(server, model, make_policy, tmp_path):
    policy = make_policy(model=model, max_length=512)
    # Long enough to fill blocks of the prefix cache.
    requests = [Request([*range(200), *range(100), last], 6, seed=last) for last in range(4)]
    with SamplerChoice(policy, EngineSettings(vllm_url=server)).open(tmp_path, None) as sampler:
        for _ in range(2):
            expected = TransformersSampler(policy).sample(requests, 0)
            for reply, wanted in zip(sampler.sample(requests, 0), expected, strict=True):
                assert (reply.tokens, reply.stop_reason) == (wanted.tokens, wanted.stop_reason)
                assert reply.logprobs == pytest.approx(wanted.logprobs, abs=1e-3)
            weights = {name: -1.5 * tensor for name, tensor in snapshot(policy).items()}
            set_weights(policy, weights)
            sampler.load(weights)
        drawn = [[reply.tokens for reply in sampler.sample(part, 0.7)] for part in (requests, requests[2:])]
        assert drawn[0][2:] == drawn[1]


def test_an_engine_that_does_not_sample_the_policy_is_refused(server, model, make_policy, tmp_path, monkeypatch):
    def opened(policy):
        with SamplerChoice(policy, EngineSettings(vllm_url=server)).open(tmp_path, None):
            pass

    with pytest.raises(StageError, match="takes 512 tokens"):
        opened(make_policy(model=model))
    build_miniature("qwen3", tmp_path / "other", initializer_range=0.3, head_dim=32)
    with pytest.raises(StageError, match="has other weights"):
        opened(make_policy(model=tmp_path / "other", max_length=512))
    monkeypatch.setattr(Server, "load", lambda *_: None)
    with pytest.raises(StageError, match="does not apply the adapter"):
        opened(make_policy(model=model, max_length=512))
    assert adapters_of(server) == []
