"""What the built-in check answers about a stage's part of a GPU, and about the shared vLLM engine."""

import pytest

from workers.models.memory import Footprint, available_bytes
from workers.preflight.configs import find_config
from workers.preflight.context import Context, Use
from workers.validate import Review

GB = 10**9
FOLDERS = "--model ${out:fetch} --output-dir o"
REWARD = '--env {"reward":"exact"}'
COMMANDS = {
    "sft": f"{FOLDERS} --corpus c",
    "rl": f"{FOLDERS} --corpus c --adapter ${{out:sft}} {REWARD}",
    "evaluate": f"{FOLDERS} --corpus c --adapter ${{out:sft}} {REWARD}",
    "serve": f"{FOLDERS} --port 0 --lora-rank 64",
}


@pytest.fixture(autouse=True)
def with_vllm(monkeypatch):
    monkeypatch.setattr("workers.sampling.settings.has_vllm", lambda: True)


def argv(command, flags="", device="cuda"):
    return f"python -m workers.{command} {COMMANDS.get(command, '')} --device {device} {flags}".split()


def qwen(size):
    return f"Qwen/Qwen2.5-{size}-Instruct"


def review(command="rl", flags="", *, size="1.5B", card=80, cards=1, runs=1, rank=16, serve="", device="cuda", **use):
    """The findings about the stage and about the engine, each as one mapping. Another model's engine comes first."""
    stage, engine = argv(command, flags, device), argv("serve", serve, device)
    resources = {"gpus": int(device == "cuda"), "gpu_memory": "auto"}
    other, fetch = ({"fetch": ["python", "-m", "workers.fetch", "--id", qwen(name)]} for name in ("0.5B", size))
    upstream = fetch | {"sft": ["--lora-rank", str(rank)], "teacher": [*fetch["fetch"][:-1], qwen("7B")]}
    use = Use(**resources | {"upstream": upstream, "services": {"vllm": engine} if command != "sft" else {}} | use)
    uses = [[use] * runs, [Use(**resources, upstream=before) for before in (other, fetch)]]
    reviewed = Review([stage, engine], Context(cards=cards, card_bytes=card and card * GB, uses=uses))
    return [
        {
            name: value
            for one in reviewed.findings_about(words)
            if one.get("use", n) == n and "cannot_grow" not in one
            for name, value in one.items()
        }
        for words, n in ((stage, 0), (engine, 1))
    ]


def asked(*arguments, **named):
    return review(*arguments, **named)[0].get("gpu_memory")


@pytest.mark.parametrize(("size", "tokens"), [("0.5B", 4096), ("1.5B", 2816), ("3B", 2816), ("7B", 2816)])
def test_a_trainer_asks_for_enough_to_choose_large_passes_without_checkpointing(size, tokens):
    model = Footprint.from_config(find_config(qwen(size)), 16)
    room = available_bytes(asked("sft", size=size), model.weights) - model.optimizer
    chosen, checkpointing = model.micro_batch(room, 2048)
    assert chosen >= tokens
    assert not checkpointing


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("sft", "--micro-batch-tokens 16384"),
        ("sft", "--max-length 8192"),
        ("rl", "--teacher ${out:teacher}"),
        ("rl", "--sampler transformers --max-async-level 1"),
        ("evaluate", "--sampler transformers"),
        ("evaluate", "--sampler transformers --sample-batch-size 512"),
    ],
)
def test_what_takes_memory_is_asked_for(command, flags):
    assert asked(command, flags) > 1.3 * asked(command)


@pytest.mark.parametrize(
    "case",
    [{"size": "unknown"}, {"card": None}, {"flags": "--vllm-memory 0.3"}, {"command": "sft", "size": "3B", "card": 24}],
)
def test_a_stage_keeps_a_whole_card_if_it_is_not_estimated_starts_an_engine_or_nearly_fills_it(case):
    assert asked(**case) is None


@pytest.mark.parametrize(("size", "card"), [("0.5B", 16), ("1.5B", 16), ("3B", 24), ("7B", 48), ("7B", 80)])
def test_a_stage_and_its_engine_fit_one_card(size, card):
    stage, engine = review(size=size, card=card)
    assert stage.keys() == {"use", "notice", "note", "gpu_memory"}
    assert stage["gpu_memory"] + engine["gpu_memory"] <= card * GB
    assert f"beside {engine['gpu_memory'] / GB:.1f} GB" in stage["note"]


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"flags": "--sampler transformers"}, "sampler is transformers"),
        ({"size": "3B", "card": 16}, "would not fit one GPU"),
        ({"gpu_memory": 75 * GB}, "would not fit one GPU"),
        ({"gpu_memory": None}, "takes a whole GPU"),
        ({"size": "unknown"}, "not estimated"),
        ({"card": None}, "cluster.gpu_memory"),
        ({"card": None, "serve": "--use always"}, "size of the one GPU"),
        ({"cards": 5, "runs": 5}, "vllm.use=always"),
        ({"cards": 0, "runs": 5}, "vllm.use=always"),
        ({"rank": 128}, "LoRA rank exceeds"),
        ({"flags": "--max-length 4096"}, "max_length exceeds"),
        ({"flags": "--gpu-dtype float16"}, "another gpu_dtype"),
        ({"rank": 1024, "serve": "--lora-rank 1024"}, "cannot take"),
    ],
)
def test_the_engine_is_declined_with_the_reason(case, reason):
    stage, engine = review(**case)
    assert stage["without"] == "vllm"
    assert reason in stage["notice"]
    assert "message" not in stage | engine


@pytest.mark.parametrize(
    "case",
    [
        {"cards": 4, "runs": 50},
        {"cards": 50, "runs": 4},
        {"cards": 5, "runs": 5, "serve": "--use always"},
        {"cards": 2, "card": None, "serve": "--use always"},
        {"gpu_memory": 20 * GB},
        {"gpus": 0.5},
        {"device": "cpu", "flags": "--sampler vllm", "card": None, "cards": 0, "runs": 9},
    ],
)
def test_the_engine_is_used_and_that_is_said(case):
    stage, _ = review(**case)
    assert "without" not in stage
    assert stage["notice"].startswith("One vLLM engine")


@pytest.mark.parametrize(
    "case",
    [
        {"device": "cpu"},
        {"command": "evaluate", "flags": "--env {}"},
        {"command": "evaluate", "flags": "--reuse r", "gpus": 0},
    ],
)
def test_the_engine_is_declined_in_silence_where_there_is_no_choice(case):
    stage, _ = review(**case)
    assert (stage["without"], "notice" in stage) == ("vllm", False)


def test_a_users_script_in_place_of_a_stage_is_not_given_the_engines_flag():
    script, engine = ["python", "mine.py"], argv("serve")
    context = Context(uses=[[Use(gpus=1, gpu_memory="auto", services={"vllm": engine})], [Use()]])
    assert list(Review([script, engine], context).findings_about(script)) == [{"use": 0, "without": "vllm"}]


def test_a_bad_setting_of_the_engines_own_is_an_error():
    assert review(serve="--max-loras 0")[1]["argument"] == "max_loras"
