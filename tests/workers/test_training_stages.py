"""sft, rl, baselines and evaluate, end to end on miniature models."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from workers import baselines, evaluate, fetch, rl, sft
from workers.data.problem import read_split
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_jsonl

EXACT = {"env": {"reward": "exact"}, "max_tokens": 4}


@pytest.fixture
def run(miniature, echo_corpus, tmp_path):
    def run_stage(stage, **settings):
        folder = tmp_path / stage.__name__
        defaults = {"model": miniature(), "corpus": echo_corpus, "output_dir": folder, "device": "cpu"}
        stage.run(stage.Settings(**defaults | settings))
        return folder

    return run_stage


def test_sft_learns_to_answer_and_stop_although_the_pad_token_is_the_end_token(run, miniature, tmp_path):
    model = shutil.copytree(miniature(), tmp_path / "model")
    AutoTokenizer.from_pretrained(model, pad_token="<|im_end|>").save_pretrained(model)
    adapter = run(sft, model=model, epochs=40, learning_rate=1e-2)
    before, after = run(baselines, model=model, **EXACT), run(evaluate, model=model, adapter=adapter, **EXACT)
    assert read_result(before)["accuracy"] == 0 < read_result(before)["truncated"]
    assert [read_result(after)[key] for key in ("accuracy", "validation_accuracy", "truncated")] == [1, 1, 0]
    predictions = list(read_jsonl(after / "predictions/test.jsonl"))
    assert [(row["reply"], row["stop_reason"]) for row in predictions] == [(letter, "stop") for letter in "ababab"]


def test_rl_starts_from_the_sft_adapter_and_its_reward_rises(run, echo_sft):
    folder = run(rl, adapter=echo_sft, max_steps=30, learning_rate=2e-3, **EXACT)
    rows = list(read_jsonl(folder / "metrics.jsonl"))
    first, last = (sum(row["reward/all/mean"] for row in part) / 3 for part in (rows[:3], rows[-3:]))
    assert 0.1 < first < last - 0.2
    assert [row["progress/total_samples"] for row in rows[:3]] == [0, 64, 128]


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen3_5"])
def test_a_rehearsal_runs_every_stage_in_a_moved_root(run, architecture, tmp_path):
    fetch.run(fetch.Settings(id="Maker/Model", miniature=architecture, output_dir=tmp_path / "fetched"))
    adapter = run(sft, model=tmp_path / "fetched", epochs=5, step_cap=2)
    model = shutil.move(tmp_path / "fetched", tmp_path / "moved")
    adapter = run(rl, model=model, adapter=adapter, step_cap=2, batch_size=8, **EXACT)
    result = read_result(run(evaluate, model=model, adapter=adapter, problem_cap=3, **EXACT))
    assert (result["model"], result["miniature"], result["problems"]) == ("Maker/Model", True, 3)
    assert read_result(adapter)["steps"] == 2
    assert json.loads((model / "model/config.json").read_text())["model_type"] == architecture
    assert json.loads((adapter / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == "Maker/Model"


def test_data_with_no_answers_is_measured_by_the_loss_that_plain_peft_gives(
    run, miniature, echo_corpus, echo_sft, tmp_path
):
    for split in ("validation", "test"):
        chats = [replace(problem, answer=None) for problem in read_split(echo_corpus, split)]
        write_jsonl(tmp_path / f"chat/{split}.jsonl", map(vars, chats))
    before = read_result(run(baselines, corpus=tmp_path / "chat"))
    after = read_result(run(evaluate, corpus=tmp_path / "chat", adapter=echo_sft))
    assert after["accuracy"] is after["validation_accuracy"] is None
    assert after["validation_loss"] < before["validation_loss"]

    tokenizer = AutoTokenizer.from_pretrained(miniature())
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(miniature()), echo_sft / "adapter")
    losses = []
    for chat in chats:
        tokens = torch.tensor([tokenizer.apply_chat_template(chat.messages + chat.demonstration)["input_ids"][:-1]])
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < tokens.shape[1] - 2, -100)
        losses.append(model(tokens, labels=labels).loss.item())
    assert after["loss"] == pytest.approx(sum(losses) / len(losses), abs=1e-5)


def test_rows_over_the_length_limit_are_counted_and_left_out(run, capsys):
    trained = read_result(run(sft, max_length=27))
    assert (trained["rows"], trained["rows_too_long"]) == (8, 4)
    assert "Leaving out 4 of 12 rows" in capsys.readouterr().out
    for settings in (EXACT, {}):
        measured = read_result(run(baselines, max_length=27, **settings))
        assert (measured["problems"], measured["too_long"], measured["unscored"]) == (6, 2, 2)
    for stage, settings in ((sft, {}), (baselines, EXACT), (baselines, {})):
        with pytest.raises(StageError, match=r"aise \w+\.max_length"):
            run(stage, max_length=5, **settings)


def test_rows_without_a_demonstration_are_counted(run, echo_corpus, tmp_path):
    problems = read_split(echo_corpus, "sft")
    write_jsonl(tmp_path / "mixed/sft.jsonl", map(vars, [problems[0], replace(problems[1], demonstration=[])]))
    assert read_result(run(sft, corpus=tmp_path / "mixed"))["highlights"][0].startswith("Left out 1 rows")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_gpu_that_does_not_work_is_a_failure_not_a_fallback(run):
    with pytest.raises(StageError, match="cannot use GPU 0"):
        run(sft, device="cuda")


@pytest.mark.parametrize(
    ("folder", "message"), [("model", "no model"), ("corpus", "no validation"), ("adapter", "no adapter")]
)
def test_an_empty_folder_is_named(run, echo_sft, folder, message, tmp_path):
    with pytest.raises(StageError, match=message):
        run(evaluate, **{"adapter": echo_sft, folder: tmp_path})


def test_a_checkpoint_that_lacks_weights_is_refused(run, miniature, tmp_path):
    model = shutil.copytree(miniature(), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(StageError, match="would be random"):
        run(baselines, model=model)
