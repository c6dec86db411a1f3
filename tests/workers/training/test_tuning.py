"""Full weights, QLoRA and LoRA's variants, from training to the merged model."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from workers import evaluate, merge, rl, sft
from workers.data.problem import read_split
from workers.models.artifact import find_trained
from workers.models.policy import load_trained
from workers.models.settings import ModelStageSettings
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result

TOKENS = torch.arange(20)[None]
WAYS = {
    "full": {"tuning": "full"},
    "qlora": {"tuning": "qlora"},
    "qlora_on_some": {"tuning": "qlora", "lora_targets": ["q_proj"]},
    "dora": {"lora_dora": True},
    "rslora_with_dropout": {"lora_rslora": True, "lora_dropout": 0.2},
    "embeddings": {"lora_embeddings": True},
    "head": {"lora_targets": ["v_proj", "lm_head"]},
}
EXACT = {"env": {"reward": "exact"}, "max_tokens": 3}


@pytest.fixture
def folders(miniature, echo_corpus, tmp_path, bf16_storage_at_any_size):
    def make(name, variant="bf16_qwen2"):
        return {"model": miniature(variant), "corpus": echo_corpus, "output_dir": tmp_path / name}

    return make


@pytest.fixture
def train(folders):
    def run(name, variant="bf16_qwen2", **settings):
        usual = {"device": "cpu", "max_steps": 3, "batch_size": 12, "learning_rate": 3e-3, "schedule": "constant"}
        sft.run(sft.Settings(**folders(name, variant) | usual | settings))
        return folders(name)["output_dir"]

    return run


def saved(stage):
    [path] = stage.glob("*/*model.safetensors")
    return path


def as_users_load_it(base, stage):
    if (stage / "model").is_dir():
        return AutoModelForCausalLM.from_pretrained(stage / "model")
    options = {}
    if (path := stage / "adapter/adapter_quantization.json").is_file():
        options = {"quantization_config": BitsAndBytesConfig(**json.loads(path.read_text())), "device_map": "cpu"}
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32, **options)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False  # That kernel would round to bf16.
    return PeftModel.from_pretrained(model, stage / "adapter")


@pytest.mark.parametrize("way", WAYS)
def test_what_was_trained_is_what_grows_loads_and_merges(way, train, folders):
    settings = WAYS[way] | {"validation": {"interval": 3}}
    straight = train("straight", **settings)
    train("grown", **settings | {"max_steps": 2})
    grown = train("grown", **settings)
    assert saved(grown).read_bytes() == saved(straight).read_bytes()
    assert "started_afresh" not in read_result(grown)
    first, *_, last = read_jsonl(straight / "metrics.jsonl")
    assert last["val/loss"] < first["val/loss"] - 0.01

    # With no reward, an evaluation measures the same loss, on the saved weights.
    evaluate.run(evaluate.Settings(**folders("evaluate"), adapter=straight, device="cpu"))
    assert read_result(folders("evaluate")["output_dir"])["validation_loss"] == pytest.approx(
        last["val/loss"], abs=1e-4
    )

    ours = load_trained(ModelStageSettings(**folders("any"), device="cpu"), find_trained(straight)).model(TOKENS).logits
    torch.testing.assert_close(as_users_load_it(folders("")["model"], straight)(TOKENS).logits, ours, atol=1e-3, rtol=0)
    merge.run(merge.Settings(**folders("merged"), adapter=straight, dtype="float32", threads=1))
    merged = as_users_load_it(None, folders("merged")["output_dir"])
    torch.testing.assert_close(merged(TOKENS).logits, ours, atol=1e-3, rtol=0)


@pytest.mark.parametrize("variant", ["llama", "qwen3_5", "dropout_gpt2"])
def test_full_sft_makes_the_updates_of_plain_transformers(variant, train, miniature, make_policy, echo_corpus):
    stage, start = train("full", variant, tuning="full"), AutoModelForCausalLM.from_pretrained(miniature(variant))
    renderer = make_policy(variant).renderer
    samples = [renderer.samples_of(problem, 100)[0] for problem in read_split(echo_corpus, "sft")]
    before, optimizer = start(TOKENS).logits.detach(), torch.optim.AdamW(start.parameters(), 3e-3, weight_decay=0)
    for _ in range(3):
        optimizer.zero_grad()
        for sample in samples:
            logprobs = start(torch.tensor([sample.tokens])).logits[0].log_softmax(-1)
            loss = -sum(logprobs[at - 1, sample.tokens[at]] for at in sample.targets)
            (loss / sum(len(each.targets) for each in samples)).backward()
        torch.nn.utils.clip_grad_norm_(start.parameters(), 1.0)
        optimizer.step()
    wanted = start(TOKENS).logits
    assert (as_users_load_it(None, stage)(TOKENS).logits - wanted).norm() < 1e-2 * (wanted - before).norm()


@pytest.mark.parametrize("tuning", ["full", "qlora"])
def test_rl_goes_on_in_the_same_way_and_samples_what_it_trains(tuning, train, folders):
    start = train("sft", tuning=tuning, max_steps=5, learning_rate=3e-3 if tuning == "full" else 1e-2)
    settings = EXACT | {"adapter": start, "device": "cpu", "batch_size": 24, "learning_rate": 1e-3, "kl_weight": 0.1}
    for name, steps in (("straight", 3), ("grown", 1), ("grown", 3)):
        rl.run(rl.Settings(**folders(name), **settings, max_steps=steps))
    straight, grown = (folders(name)["output_dir"] for name in ("straight", "grown"))
    assert saved(grown).read_bytes() == saved(straight).read_bytes() != saved(start).read_bytes()
    trained = find_trained(straight)
    assert (trained.tuning, trained.lineage, trained.parent) == (tuning, ("sft", "rl"), find_trained(start).digest)
    rows = list(read_jsonl(straight / "metrics.jsonl"))
    assert max(row["logprob_mismatch"] for row in rows) < 1e-4
    assert abs(rows[0]["kl"]) < 1e-4 < abs(rows[-1]["kl"])


def test_the_settings_of_lora_shape_the_adapter(train):
    def names(**settings):
        return {name.split(".")[-3] for name in load_file(saved(train("any", max_steps=1, **settings)))}

    assert names(lora_targets=["q_proj", "down_proj"]) == {"q_proj", "down_proj"}
    with pytest.raises(StageError, match=r"names qproj, which the model lacks. It has down_proj, gate_proj"):
        names(lora_targets=["v_proj", "qproj"])
    plain, dropped = train("plain"), train("dropped", lora_dropout=0.3)
    assert saved(plain).read_bytes() != saved(dropped).read_bytes()
    assert find_trained(dropped).adapter_config["lora_dropout"] == 0.3


def test_full_weights_keep_their_best_step_and_say_what_has_no_effect(train, folders):
    watched = {"tuning": "full", "learning_rate": 0.03, "lora_rank": 4}
    result = read_result(best := train("best", **watched, keep="best", validation={"interval": 1}))
    assert 0 < result["kept_step"] < 3
    assert saved(best).read_bytes() == saved(train("short", **watched, max_steps=result["kept_step"])).read_bytes()
    assert any("no effect: sft.lora_rank" in note for note in result["highlights"])


def test_a_branch_of_full_weights_with_their_optimizer_equals_the_longer_run(train, folders):
    shorter = train("shorter", tuning="full", max_steps=2)
    # A batch is all the rows, so a branch's first step has the rows of the longer run's third.
    branch = train(
        "branch", tuning="full", max_steps=1, model=shorter / "model", init=str(shorter), init_optimizer=True
    )
    torch.testing.assert_close(load_file(saved(branch)), load_file(saved(train("longer", tuning="full"))))


@pytest.mark.parametrize(("tuning", "of_init"), [("full", "full"), ("qlora", "lora"), ("lora", "qlora")])
def test_an_init_is_handed_on_for_the_tuning_that_follows(tuning, of_init, train):
    init = train("init", tuning=of_init, max_steps=1)
    model = {"model": init / "model"} if of_init == "full" else {}
    handed = find_trained(train("handed", tuning=tuning, hand_on=str(init), **model))
    assert (handed.tuning, handed.digest) == ("full" if tuning == "full" else "qlora", find_trained(init).digest)


def test_what_full_weights_cannot_start_from_is_refused(train, miniature, tmp_path):
    with pytest.raises(ValueError, match=r"is an adapter, and model\.tuning=full trains none"):
        train("refused", tuning="full", init=str(train("adapter", max_steps=1)))
    with pytest.raises(StageError, match="would overwrite"):
        train("here", tuning="full", model=shutil.copytree(miniature(), tmp_path / "here/model"))


def test_a_merge_of_full_weights_converts_them_only_when_asked(train, folders):
    stage, merged = train("full", tuning="full"), folders("merged")["output_dir"]
    merge.run(merge.Settings(**folders("merged"), adapter=stage, threads=1))
    assert saved(merged).samefile(saved(stage))
    merge.run(merge.Settings(**folders("merged"), adapter=stage, dtype="bfloat16", threads=1))
    assert as_users_load_it(None, merged).dtype == torch.bfloat16
    assert 0 < read_result(merged)["relative_gap"] < 0.25
    assert as_users_load_it(None, stage).dtype == torch.float32
