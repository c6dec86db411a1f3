"""What the built-in check says of each tuning: its memory, sharding and sampler, on the models' real dimensions."""

import json
import re
from pathlib import Path

import pytest
import yaml

from workers import fetch
from workers.models.memory import Footprint
from workers.preflight.configs import find_config
from workers.preflight.context import Context, Use
from workers.preflight.gpu_memory import memory_findings
from workers.training.settings import TrainingSettings
from workers.validate import Review

GB = 10**9
REPOSITORY = Path(__file__).parents[2]
LATER = "--adapter ${out:sft}"
COMMANDS = {
    "sft": "",
    "rl": f'{LATER} --env {{"reward":"exact"}}',
    "dpo": f"{LATER} --reference r",
    "dpo_reference": LATER,
    "evaluate": '--adapter ${out:rl} --env {"reward":"exact"}',
}
FULL, QLORA = "--tuning full", "--tuning qlora"


@pytest.fixture(autouse=True)
def with_vllm(monkeypatch):
    monkeypatch.setattr("workers.sampling.settings.has_vllm", lambda: True)


def argv(command, flags):
    given = f"--model ${{out:fetch}} --corpus c --output-dir o --device cuda {COMMANDS[command]} {flags}"
    return ["python", "-m", f"workers.{command}", *given.split()]


def said(command, sft="", flags="", *, model="Qwen/Qwen3-4B", card=80, gpus=1, shared=False):
    """The findings about a stage, as one mapping. `sft` holds the flags of that stage."""
    stage = argv(command, f"{sft * (command == 'sft')} {flags} {f'--gpus {gpus}' * (gpus > 1)}")
    engine = [
        "python",
        "-m",
        "workers.serve",
        "--model",
        "${out:fetch}",
        "--output-dir",
        "o",
        "--port",
        "0",
        "--device",
        "cuda",
    ]
    fetched = {"fetch": ["python", "-m", "workers.fetch", "--id", model]}
    upstream = fetched | {"sft": argv("sft", sft), "rl": argv("rl", "")}
    use = Use(
        gpus=gpus, gpu_memory="auto" if shared else None, upstream=upstream, services={"vllm": engine} if shared else {}
    )
    uses = [[use], [Use(gpus=1, gpu_memory="auto", upstream=fetched)]]
    review = Review([stage, engine], Context(cards=gpus, card_bytes=card and card * GB, uses=uses))
    found = {name: value for one in review.findings_about(stage) for name, value in one.items()}
    assert "message" not in found, found
    return found


def least(*arguments, **named):
    return float(re.search(r"at least ([\d.]+) GB", said(*arguments, **named)["note"])[1])


@pytest.mark.parametrize("command", COMMANDS)
def test_every_stage_is_estimated_for_the_tuning_that_sft_began(command):
    flags = "--sampler transformers" * (command in ("rl", "evaluate"))
    lora, qlora, full = (least(command, sft, flags) for sft in ("", QLORA, FULL))
    assert qlora < lora - 3
    assert full > 18 * 4 if command in ("sft", "rl", "dpo") else full == pytest.approx(lora, abs=0.3)


def test_loras_options_count():
    options = ("--lora-targets q_proj v_proj", "", "--lora-dora", "--lora-embeddings")
    for command in ("sft", "dpo"):
        sizes = [least(command, flags) for flags in options]
        assert sizes == sorted(set(sizes))


@pytest.mark.parametrize("flags", ["--kl-weight 0.1", "--max-async-level 1"])
def test_a_second_set_of_full_weights_counts(flags):
    def added(sft):
        return least("rl", sft, f"--sampler transformers {flags}") - least("rl", sft, "--sampler transformers")

    assert added(FULL) - added("") == pytest.approx(2 * 4.02, abs=0.3)


def test_a_pair_is_in_one_pass_and_no_reference_model_is_held():
    assert least("dpo", FULL, "--max-length 8192") == least("sft", FULL, "--max-length 16384")
    assert least("dpo", FULL, "--max-length 8192 --loss kto") == least("sft", FULL, "--max-length 8192")


def test_several_gpus_shard_only_what_does_not_fit_one_and_the_plan_says_so():
    assert "sharded" not in said("sft", gpus=4)["note"]
    assert "sharded over 4 GPUs" in said("sft", flags="--shard", gpus=4)["note"]
    sharded = said("sft", FULL, card=48, gpus=4)
    assert ("sharded over 4 GPUs" in sharded["note"], "warning" in sharded) == (True, False)
    assert "sft.shard=true" in said("sft", FULL, "--no-shard", card=48, gpus=4)["warning"]
    assert "If that does not fit, it is sharded" in said("sft", FULL, card=None, gpus=4)["note"]


def test_nodes_add_shards_and_are_the_remedy_where_one_nodes_gpus_are_too_few():
    case = {"model": "Qwen/Qwen3-8B", "card": 16}
    remedy = r"stages.sft.resources.gpus=8 stages.sft.resources.nodes=(\d), which shards it"
    nodes = int(re.search(remedy, said("sft", FULL, **case)["warning"])[1])
    enough = said("sft", FULL, f"--nodes {nodes}", gpus=8, **case)
    assert (f"sharded over {8 * nodes} GPUs" in enough["note"], "warning" in enough) == (True, False)
    assert f"with stages.sft.resources.nodes={nodes}," in said("sft", FULL, gpus=8, **case)["warning"]


def test_a_training_stage_that_a_user_adds_is_estimated_like_a_built_in_one():
    class Settings(TrainingSettings):
        learning_rate: float = 1e-4

    settings = Settings(model="Qwen/Qwen3-8B", corpus="c", output_dir="o", device="cuda")
    assert "which shards it" in memory_findings(settings, Use(gpus=1), Context(card_bytes=16 * GB))["warning"]


def test_each_remedy_that_a_warning_names_is_enough():
    long, case = "--max-length 32768", {"model": "Qwen/Qwen3-8B", "card": 32}
    warning = said("sft", flags=long, **case)["warning"]
    gpus, tuning, length = (re.search(rf"{name}=(\w+)", warning)[1] for name in ("gpus", "tuning", "max_length"))
    assert "warning" not in said("sft", flags=long, gpus=int(gpus), **case)
    assert "warning" not in said("sft", f"--tuning {tuning}", long, **case)
    assert "warning" not in said("sft", flags=f"--max-length {length}", **case)
    assert "warning" in said("sft", flags=f"--max-length {2 * int(length)}", **case)


@pytest.mark.parametrize("command", ["rl", "evaluate"])
@pytest.mark.parametrize(
    ("sft", "reason", "refused"),
    [
        (FULL, "full weights need an engine", "--vllm-url http://127.0.0.1:1"),
        (QLORA, "4-bit base needs an engine", "--vllm-url http://127.0.0.1:1"),
        ("--lora-dora", "DoRA", "--sampler vllm"),
        ("--lora-embeddings", "trained embeddings", "--sampler vllm --device cpu"),
        ("--lora-targets q_proj lm_head --lora-rank 8", "lm_head", "--sampler vllm"),
    ],
)
def test_what_the_shared_engine_cannot_sample_does_without_it_and_is_refused_if_vllm_is_asked_for(
    command, sft, reason, refused
):
    assert "without" not in said(command, "--lora-rslora --lora-targets q_proj", shared=True)
    found = said(command, sft, shared=True)
    assert (found["without"], reason in found["notice"], "refusal" in found) == ("vllm", True, False)
    assert reason in said(command, sft, refused)["refusal"]


def test_an_init_decides_the_adapter(tmp_path):
    (tmp_path / "adapter_model.safetensors").touch()
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "IA3"}))
    assert "IA3" in said("evaluate", f"--init {tmp_path}", "--sampler vllm")["refusal"]


def test_what_cannot_be_sharded_is_refused():
    assert "4-bit weights cannot be sharded" in said("rl", QLORA, "--shard", gpus=2)["refusal"]
    for device in ("cpu", "cuda"):
        flags = f"--shard --max-async-level 1 --device {device} --sampler"
        assert "max_async_level=0" in said("rl", flags=f"{flags} transformers", gpus=2)["refusal"]
        assert "refusal" not in said("rl", flags=f"{flags} vllm", gpus=2)


def model_config(name):
    return yaml.safe_load((REPOSITORY / f"conf/model/{name}.yaml").read_text())


BILLIONS = {"gemma3_1b": 1.0, "qwen3_4b": 4.02, "llama3_1_8b": 8.03, "qwen3_8b": 8.19, "qwen3_5_9b": 8.95}


@pytest.mark.parametrize("name", BILLIONS)
def test_a_shipped_model_has_a_miniature_and_as_many_parameters_as_transformers_builds(name, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = find_config(model_config(name)["id"])
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).num_parameters()
    assert Footprint.from_config(config).parameters == pytest.approx(built, rel=0.002)
    assert built / GB == pytest.approx(BILLIONS[name], abs=0.01)
    fetch.run(fetch.Settings(id=name, miniature=model_config(name)["architecture"], output_dir=tmp_path))
    assert (tmp_path / "model/model.safetensors").is_file()


def what_fits(name, card, tuning):
    """The fewest GPUs, and then the longest length, at which no stage is warned of."""
    case = {"sft": f"--tuning {tuning}", "model": model_config(name)["id"], "card": card}
    for gpus in (1, 2, 4, 8) if tuning == "full" else (1,):
        for length in (32768, 16384, 8192, 4096, 2048):
            counts = {"sft": gpus, "rl": gpus, "evaluate": 1}
            found = {stage: said(stage, flags=f"--max-length {length}", gpus=n, **case) for stage, n in counts.items()}
            if not any("warning" in each for each in found.values()):
                sampler = "vLLM" if "for vLLM" in found["rl"]["note"] else "Transformers"
                return f"{gpus} GPUs, " * (gpus > 1) + f"{length:,}, {sampler}"
    return "no"


@pytest.mark.parametrize("card", [24, 80])
@pytest.mark.parametrize("name", BILLIONS)
def test_the_table_of_what_fits_is_the_estimates(name, card):
    cells = [f"`{name}`", f"{card} GB", *(what_fits(name, card, tuning) for tuning in ("lora", "qlora", "full"))]
    lines = (REPOSITORY / "docs/reference/gpu.md").read_text().splitlines()
    assert [line for line in lines if line.startswith(f"| {cells[0]} | {cells[1]} |")] == [f"| {' | '.join(cells)} |"]
