"""What can be known about the shared engine's service without vLLM."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import pytest
from pydantic import ValidationError

from workers import serve
from workers.models.memory import Footprint
from workers.sampling.engine_memory import cache_bytes, least_bytes, wanted_bytes
from workers.sampling.service.asgi import read_body
from workers.sampling.service.guard import TokenGuard
from workers.sampling.service.keeper import FOLDER_VARIABLE, AdapterKeeper
from workers.sampling.service.launch import Card, as_flags, server_arguments
from workers.sampling.service.settings import TOKEN_VARIABLE
from workers.stage.errors import StageError

CARD = Card(80 * 10**9, has_bf16=True)


def qwen(layers, hidden, intermediate, heads):
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": 2, "vocab_size": 151936}
    return sizes | {"model_type": "qwen2", "tie_word_embeddings": True, "max_position_embeddings": 32768}


QWEN_SIZES = [qwen(24, 896, 4864, 14), qwen(28, 1536, 8960, 12), qwen(36, 2048, 11008, 16)]


def settings(**given):
    return serve.Settings(model="m", output_dir="o", port=0, **given)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_SIZES[0]))
    return tmp_path


@pytest.mark.parametrize("name", ["middleware", "middlew", "no-enable-lora", "host", "config", "--uds", "port=1"])
def test_an_argument_that_would_undo_ours_is_refused(name):
    with pytest.raises(ValidationError, match=r"cannot be given|not the name"):
        settings(args={name: "x"})


def test_further_arguments_become_flags_and_the_guard_comes_last(folder):
    args = {"enforce-eager": True, "enable_prefix_caching": False, "compilation_config": {"mode": 0}, "sizes": [1, 2]}
    given = settings(args=args, lora_rank=20, max_length=10**6)
    flags = " ".join(as_flags(server_arguments(given, folder, CARD, {TOKEN_VARIABLE: "secret"})))
    for wanted in ("--enforce-eager", "--no-enable-prefix-caching", '--compilation-config={"mode": 0}', "--sizes 1 2"):
        assert wanted in flags
    assert "--max-lora-rank=32" in flags
    assert "--max-model-len=32768" in flags
    assert flags.endswith(".TokenGuard")
    assert "secret" not in flags


def test_without_a_token_it_listens_only_on_loopback(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr("workers.sampling.service.launch.has_vllm", lambda: False)  # So that nothing can listen.
    with pytest.raises(StageError, match=TOKEN_VARIABLE):
        serve.run(settings(host="0.0.0.0"))
    with pytest.raises(StageError, match="not installed"):
        serve.run(settings())


def test_the_engines_of_three_sizes_leave_most_of_a_card_to_training():
    given, footprints = settings(lora_rank=32), [Footprint.from_config(config) for config in QWEN_SIZES]
    assert 27e9 < sum(wanted_bytes(footprint, given) for footprint in footprints) < 33e9
    for footprint in footprints:
        least, wanted = least_bytes(footprint, given), wanted_bytes(footprint, given)
        assert 0 < cache_bytes(footprint, given, least) < cache_bytes(footprint, given, wanted)


@pytest.mark.parametrize("environment", [{"ORCHESTRATOR_GPU_SHARE": "0.1"}, {"ORCHESTRATOR_GPU_MEMORY": "8000000000"}])
def test_on_part_of_a_card_the_cache_is_what_the_part_leaves(folder, environment):
    arguments = server_arguments(settings(), folder, CARD, environment)
    assert 4e9 < arguments["kv_cache_memory_bytes"] < 5e9
    assert arguments["gpu_memory_utilization"] < 0.1
    assert "kv_cache_memory_bytes" not in server_arguments(settings(), folder, CARD, {})
    with pytest.raises(StageError, match=r"has 8.0 GB .* resources.gpu_memory"):
        server_arguments(settings(lora_rank=512), folder, CARD, environment)


@pytest.mark.parametrize(
    ("card", "asked", "dtype"),
    [
        (CARD, None, "bfloat16"),
        (CARD, "float32", "float16"),
        (Card(16 * 10**9, has_bf16=False), None, "float16"),
        (None, "bfloat16", "float32"),
    ],
)
def test_the_engine_computes_as_the_stages_do(folder, card, asked, dtype):
    assert server_arguments(settings(gpu_dtype=asked), folder, card, {})["dtype"] == dtype


class FakeVllm:
    """It refuses the adapter `bad`. A request to /slow waits for `finish`, and one to /left for its client to go."""

    def __init__(self):
        self.paths, self.begun, self.finish = {}, asyncio.Event(), asyncio.Event()

    async def __call__(self, scope, receive, send):
        fields = json.loads(await read_body(receive))
        if "lora_path" in fields:
            self.paths[fields["lora_name"]] = Path(fields["lora_path"])
        if scope["path"] == "/slow":
            self.begun.set()
            await self.finish.wait()
        if scope["path"] == "/left":
            await receive()
        await send({"type": "http.response.start", "status": 500 if fields.get("lora_name") == "bad" else 200})
        await send({"type": "http.response.body"})


async def post(app, path, kind="http", headers=(), **fields):
    """The status of the answer, or its type if it has none."""
    sent, unread = [], [{"type": "http.disconnect"}, {"type": "http.request", "body": json.dumps(fields).encode()}]

    async def receive():
        return unread.pop()

    async def send(message):
        sent.append(message)

    await app({"type": kind, "method": "POST", "path": path, "headers": headers}, receive, send)
    return sent[0].get("status", sent[0]["type"])


@pytest.mark.parametrize(
    ("kind", "given", "answer"),
    [
        ("http", b"Bearer secret", 200),
        ("http", b"Bearer secre", 401),
        ("http", b"Bearer \xff", 401),
        ("http", None, 401),
        ("websocket", None, "websocket.close"),
    ],
)
def test_the_guard_passes_only_the_token(monkeypatch, kind, given, answer):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    headers = [(b"authorization", given)] if given else []
    assert asyncio.run(post(TokenGuard(FakeVllm()), "/health", kind, headers)) == answer


@pytest.fixture
def adapter(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / "kept"))
    (tmp_path / "adapter").mkdir()
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (tmp_path / "adapter" / name).write_text(name)
    return tmp_path / "adapter"


@pytest.mark.parametrize("can_link", [True, False])
def test_a_copy_outlasts_the_stages_folder_until_it_is_unloaded_and_unused(adapter, monkeypatch, can_link):
    def across_filesystems(*_):
        raise OSError("Invalid cross-device link")

    if not can_link:
        monkeypatch.setattr(os, "link", across_filesystems)

    async def scenario():
        keeper = AdapterKeeper(vllm := FakeVllm())
        assert await post(keeper, "/v1/load_lora_adapter", lora_name="a", lora_path=str(adapter)) == 200
        shutil.rmtree(adapter)
        await post(keeper, "/v1/completions", model="a")
        request = asyncio.create_task(post(keeper, "/slow", model="a"))
        await vllm.begun.wait()
        await post(keeper, "/v1/unload_lora_adapter", lora_name="a")
        assert (vllm.paths["a"] / "adapter_config.json").read_text() == "adapter_config.json"
        vllm.finish.set()
        await request
        assert not vllm.paths["a"].exists()

    asyncio.run(scenario())


def test_a_copy_stays_if_a_client_left_in_mid_request(adapter):
    async def scenario():
        keeper = AdapterKeeper(vllm := FakeVllm())
        await post(keeper, "/v1/load_lora_adapter", lora_name="a", lora_path=str(adapter))
        await post(keeper, "/left", model="a")
        await post(keeper, "/v1/unload_lora_adapter", lora_name="a")
        assert vllm.paths["a"].exists()

    asyncio.run(scenario())


def test_a_load_that_fails_leaves_no_copy_and_harms_no_other(adapter, tmp_path):
    async def scenario():
        keeper = AdapterKeeper(vllm := FakeVllm())
        loads = [("a", adapter), ("a", adapter), ("bad", adapter), ("missing", tmp_path / "missing")]
        statuses = [await post(keeper, "/v1/load_lora_adapter", lora_name=n, lora_path=str(p)) for n, p in loads]
        assert statuses == [200, 400, 500, 400]
        assert await post(keeper, "/adapters", name="b", src=str(adapter)) == 404
        assert list((tmp_path / "kept").iterdir()) == [vllm.paths["a"]]

    asyncio.run(scenario())
