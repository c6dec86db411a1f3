"""The card names the tuning, and its code loads the model that was trained."""

import json
import re

import pytest
import torch

from workers import report, sft
from workers.models.artifact import find_trained
from workers.models.policy import load_trained
from workers.stage.files import write_result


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
