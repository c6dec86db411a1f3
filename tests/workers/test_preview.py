import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from workers import preview, sft
from workers.data.problem import Problem
from workers.inference.prompting import Prompting
from workers.models.tokenizer import load_renderer
from workers.stage.command import parse
from workers.stage.errors import StageError
from workers.stage.files import read_result, write_jsonl

PROMPT = "<|im_start|>user\nRow {}?<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def corpus(tmp_path):
    replies = [{"content": "Teal", "reasoning_content": "Hm"}, {"content": "\x1b[2J[red]"}, {"content": "x" * 99}]
    rows = [
        Problem(str(n), [{"role": "user", "content": f"Row {n}?"}], demonstration=[{"role": "assistant"} | reply])
        for n, reply in enumerate([*replies, {"content": "Last"}])
    ]
    write_jsonl(tmp_path / "corpus/sft.jsonl", (row.as_row() for row in rows))
    return tmp_path / "corpus"


def shown(capsys, model, corpus, *flags):
    capsys.readouterr()
    preview.run(parse(preview.Settings, ["--model", str(model), "--corpus", str(corpus), *flags]))
    return capsys.readouterr()


def test_json_has_each_samples_text_and_trained_text_and_notes_go_elsewhere(miniature, corpus, capsys):
    out, err = shown(capsys, miniature(), corpus, "--json", "--max-length", "60")
    rows = [json.loads(line) for line in out.splitlines()]
    assert (rows[0]["text"], rows[0]["trained"]) == (PROMPT.format(0) + "Teal<|im_end|>", "Teal<|im_end|>")
    assert [row["too_long"] for row in rows] == [False, False, True, False]
    assert "In 1 of 4 rows, reasoning is not trained" in err


def test_the_loss_is_coloured_or_bracketed_and_a_rows_text_stays_text(miniature, corpus, capsys, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    plain = shown(capsys, miniature(), corpus, "--rows", "2").out
    assert PROMPT.format(1) + "⟦\\x1b[2J[red]<|im_end|>⟧" in plain
    assert "Row 2?" not in plain
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "\x1b[1;32mTeal<|im_end|>\x1b[0m" in shown(capsys, miniature(), corpus).out


def test_a_promoted_model_is_shown_with_the_template_arguments_of_its_training(miniature, corpus, tmp_path, capsys):
    template = shutil.copytree(miniature(), tmp_path / "best/model") / "chat_template.jinja"
    template.write_text("{{ preamble }}" + template.read_text())
    Prompting(chat_template_kwargs={"preamble": "Be brief."}).write(tmp_path / "best")
    assert "Be brief." in shown(capsys, tmp_path / "best", corpus).out
    assert "Be brief." not in shown(capsys, tmp_path / "best", corpus, "--chat-template-kwargs", "{}").out


def test_sft_logs_a_row_and_its_folder_names_the_model(miniature, corpus, tmp_path, capsys):
    flags = ["--model", str(miniature()), "--corpus", str(corpus), "--output-dir", str(tmp_path / "sft")]
    sft.run(parse(sft.Settings, [*flags, "--max-length", "60"]))
    assert PROMPT.format(0) + "⟦Teal<|im_end|>⟧" in capsys.readouterr().out
    assert "In 1 of 4 rows, reasoning is not trained" in read_result(tmp_path / "sft")["highlights"][0]
    expected = shown(capsys, miniature(), corpus, "--json", "--max-length", "60").out
    assert shown(capsys, tmp_path / "sft", corpus, "--json").out == expected
    assert shown(capsys, tmp_path / "sft/adapter", corpus, "--json", "--max-length", "60").out == expected
    with pytest.raises(StageError, match="holds no model"):
        shown(capsys, corpus, corpus)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_an_end_token_that_the_model_never_saw_gives_way_to_its_own(miniature, corpus, tmp_path, capsys, file):
    base = shutil.copytree(miniature(), tmp_path / "base")
    start, end = load_renderer(base, None).tokenizer.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    head = weights["model.embed_tokens.weight"]
    head[end] = head[start] * 1.01
    (base / "model.safetensors").unlink()
    (torch.save if file.endswith(".bin") else save_file)(weights, base / file)
    out, err = shown(capsys, base, corpus, "--json", "--rows", "1")
    assert json.loads(out)["trained"] == "Teal<|endoftext|>"
    assert "never been trained on the template's end token <|im_end|>" in err
    renderer = load_renderer(base, None)
    assert renderer.tokenizer.convert_tokens_to_ids("<|endoftext|>") in renderer.stop_ids
