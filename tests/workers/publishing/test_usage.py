"""The card names the tuning, and its code loads the model that was trained."""

import json
import re
import shutil

import pytest
import torch

from benchmarks.templates import CHATS, TOOLS
from tests.workers.chat.templates import CALL_STYLES, say
from workers import check, report, sft
from workers.chat.offering import with_tools
from workers.data.problem import Problem
from workers.models.artifact import find_trained
from workers.models.policy import load_trained
from workers.models.tokenizer import load_renderer
from workers.stage.files import write_jsonl, write_result


@pytest.mark.parametrize(
    ("tuning", "words"),
    [("lora", "A LoRA adapter for"), ("qlora", "A QLoRA adapter for the 4-bit"), ("full", "All the weights of")],
)
def test_the_cards_code_gives_the_logits_of_the_trained_model(tuning, words, miniature, echo_corpus, tmp_path):
    if tuning == "qlora":
        pytest.importorskip("bitsandbytes")
    folders = {"model": miniature(), "corpus": echo_corpus, "output_dir": tmp_path / "sft"}
    sft.run(settings := sft.Settings(**folders, device="cpu", tuning=tuning, max_steps=2, learning_rate=1e-2))
    stages = {"sft": {"path": str(tmp_path / "sft")}}
    if tuning == "qlora":  # On a base in a folder, whose name is that of the merged model in best/.
        write_result(tmp_path / "fetch", {"model": "earlier/model", "source": "folder"})
        stages["fetch"] = {"path": str(tmp_path / "fetch")}
    trial = {"id": "t", "model_id": str(miniature()), "stages": stages}
    (tmp_path / "trials.json").write_text(json.dumps({"sweep": "s", "metric": None, "best": "t", "trials": [trial]}))
    report.run(report.Settings(trials=tmp_path / "trials.json", output_dir=tmp_path))
    card, trained = (tmp_path / "README.md").read_text(), find_trained(tmp_path / "sft")
    assert words in card
    assert bool(re.search("(?i)adapter|peft", card.replace(str(miniature()), ""))) == (tuning != "full")

    names = {"ADAPTER": trained.folder, "MODEL": trained.folder, "BASE": miniature(), "PROMPT": "a"}
    assert ("`BASE` is the folder of `earlier/model`" in card) == (tuning == "qlora")
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1].replace("tokens=512", "tokens=2"), names)
    tokens = names["inputs"]["input_ids"]
    with torch.no_grad():
        found, wanted = (model(tokens).logits for model in (names["model"], load_trained(settings, trained).model))
    assert (found - wanted).norm() < 0.02 * wanted.norm()  # bitsandbytes may choose a kernel that rounds to bf16.


@pytest.mark.parametrize("form", ["plain", "template"])
def test_the_cards_code_prompts_an_agent_as_it_was_trained(form, miniature, tmp_path):
    model, corpus = shutil.copytree(miniature(), tmp_path / "model"), tmp_path / "corpus"
    if form == "template":
        (model / "chat_template.jinja").write_text(CALL_STYLES["json"].replace("<|close|>", "<|im_end|>"))
    problem = Problem("p", with_tools([say("system", "Be brief."), say("user", "a")], TOOLS), "b", CHATS["tool"][1:])
    for split in ("sft", "validation", "test"):
        write_jsonl(corpus / f"{split}.jsonl", [problem.as_row()])
    shared = {"model": model, "corpus": corpus, "device": "cpu"}
    sft.run(sft.Settings(**shared, output_dir=tmp_path / "sft", max_steps=1))
    check.run(check.Settings(**shared, adapter=tmp_path / "sft", output_dir=tmp_path / "check_sft", max_tokens=2))
    stages = {name: {"path": str(tmp_path / name)} for name in ("corpus", "sft", "check_sft")}
    trial = {"id": "t", "model_id": str(model), "stages": stages}
    (tmp_path / "trials.json").write_text(json.dumps({"sweep": "s", "metric": None, "best": "t", "trials": [trial]}))
    report.run(report.Settings(trials=tmp_path / "trials.json", output_dir=tmp_path))

    card, names = (tmp_path / "README.md").read_text(), {"ADAPTER": tmp_path / "sft/adapter", "PROMPT": "a"}
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1].replace("tokens=512", "tokens=2"), names)
    assert names["inputs"]["input_ids"][0].tolist() == load_renderer(model, None).prompt(problem.messages)
    assert ("<result>" in card) == (form == "plain")
