"""SFT's held-out loss, the best step by it, and stopping on it."""

from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from workers import sft
from workers.data.problem import read_split
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def held_out(echo_corpus, tmp_path):
    """A folder whose validation rows have these replies."""

    def write(*replies):
        shown = [[{"role": "assistant", "content": reply}] if reply else [] for reply in replies]
        problems = zip(read_split(echo_corpus, "validation"), shown, strict=False)
        write_jsonl(tmp_path / "held/validation.jsonl", (vars(replace(p, demonstration=own)) for p, own in problems))
        return tmp_path / "held"

    return write


def losses(folder):
    return {row["step"]: row["val/loss"] for row in read_jsonl(folder / "metrics.jsonl") if row["val/loss"]}


def weights(folder):
    return (folder / "adapter/adapter_model.safetensors").read_bytes()


def test_the_loss_is_plain_pefts_over_all_tokens_of_the_first_rows_and_changes_no_update(train, held_out, miniature):
    held = held_out("a", "b b b b b", "never scored")
    folder = train(sft, "validated", max_steps=3, validation={"interval": 2, "num_examples": 2}, held_out=held)
    assert list(losses(folder)) == [0, 2, 3]
    plain = train(sft, "plain", max_steps=3)
    assert weights(folder) == weights(plain)
    assert "kept_step" not in read_result(plain)

    tokenizer = AutoTokenizer.from_pretrained(miniature())
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(miniature()), folder / "adapter")
    total = count = 0
    for chat in read_split(held, "validation")[:2]:
        prompt = tokenizer.apply_chat_template(chat.messages, add_generation_prompt=True)["input_ids"]
        tokens = torch.tensor([tokenizer.apply_chat_template(chat.messages + chat.demonstration)["input_ids"][:-1]])
        labels = tokens.masked_fill(torch.arange(tokens.shape[1]) < len(prompt), -100)
        total += model(tokens, labels=labels).loss.item() * (tokens.shape[1] - len(prompt))
        count += tokens.shape[1] - len(prompt)
    assert losses(folder)[3] == pytest.approx(total / count, abs=1e-4)


def test_a_run_that_overfits_stops_and_keeps_its_best_step(train, held_out):
    settings = {"validation": {"interval": 2}, "held_out": held_out("b", "a", "b", "z z"), "keep": "best"}
    folder = train(sft, "best", max_steps=200, plateau_patience=2, **settings)
    result, curve = read_result(folder), losses(folder)
    best = min(curve, key=curve.get)
    assert (result["kept_step"], result["best_step"], result["best_validation_loss"]) == (best, best, curve[best])
    assert (result["steps"], result["stopped_early"]) == (best + 4, True)
    assert f"step {best} of {best + 4}" in result["highlights"][0]
    assert result["stop_reason"].endswith(f"Best validation loss {curve[best]:.4f} at step {best}.")
    assert weights(folder) == weights(train(sft, "up_to_there", max_steps=best))


def test_the_note_on_the_kept_step_joins_those_on_the_rows(train, held_out, echo_corpus, tmp_path):
    rows = [vars(problem) for problem in read_split(echo_corpus, "sft")]
    write_jsonl(tmp_path / "corpus/sft.jsonl", [rows[0] | {"demonstration": []}, *rows[1:]])
    settings = {"validation": {"interval": 2}, "held_out": held_out("b", "a", "b", "z z"), "keep": "best"}
    folder = train(sft, "best", corpus=tmp_path / "corpus", max_steps=200, plateau_patience=2, **settings)
    kept, *others = read_result(folder)["highlights"]
    assert "SFT kept the weights" in kept
    assert any("no demonstration" in note for note in others)


@pytest.mark.parametrize(("reply", "message"), [(None, "no demonstrations or answers"), ("a " * 99, "sft.max_length")])
def test_a_split_with_nothing_to_score_is_an_error(train, held_out, reply, message):
    with pytest.raises(StageError, match=message):
        train(sft, "sft", validation={"interval": 2}, held_out=held_out(reply), max_length=64)
