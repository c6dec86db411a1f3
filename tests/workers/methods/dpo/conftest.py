import functools
from dataclasses import replace

import pytest

from workers import dpo, dpo_reference, sft
from workers.data.problem import Problem, read_split
from workers.stage.files import write_jsonl


@pytest.fixture(scope="session")
def corpora(echo_corpus, tmp_path_factory):
    """The echo problems with a longer, wrong reply: as pairs, and as labels of which two in three are good."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("pairs", "labels")}
    for split in ("sft", "rl", "validation", "test"):
        wrong = {"a": "b", "b": "aa"}
        problems = read_split(echo_corpus, split)
        pairs = [replace(p, rejected=[{"role": "assistant", "content": wrong[p.answer]}]) for p in problems]
        labels = [replace(p, **{"rejected" if n % 3 else "demonstration": []}) for n, p in enumerate(pairs)]
        write_jsonl(folders["pairs"] / f"{split}.jsonl", map(Problem.as_row, pairs))
        write_jsonl(folders["labels"] / f"{split}.jsonl", map(Problem.as_row, labels))
    return folders


@pytest.fixture(scope="session")
def inputs(miniature, corpora, echo_sft, tmp_path_factory):
    """The settings of a small run of `dpo`, whose reference stage has run."""

    @functools.cache
    def make(loss="dpo", tuning="lora"):
        folder = tmp_path_factory.mktemp("inputs")
        given = {"model": miniature(), "corpus": corpora["pairs" if loss == "dpo" else "labels"], "device": "cpu"}
        if tuning != "lora":
            sft.run(sft.Settings(**given, output_dir=folder / "sft", tuning=tuning, max_steps=1))
        given |= {"adapter": echo_sft if tuning == "lora" else folder / "sft", "loss": loss}
        dpo_reference.run(dpo_reference.Settings(**given, output_dir=folder / "reference"))
        return given | {"reference": folder / "reference", "learning_rate": 1e-3, "batch_size": 5, "beta": 0.5}

    return make


@pytest.fixture
def train(inputs, tmp_path):
    def run(name, loss="dpo", tuning="lora", **changes):
        dpo.run(dpo.Settings(**inputs(loss, tuning) | {"output_dir": tmp_path / name} | changes))
        return tmp_path / name

    return run
