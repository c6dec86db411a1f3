"""The stages `dpo_reference` and `dpo`, by hand and on miniature models."""

import json
import math
import shutil

import pytest

from tests.workers.training.on_nodes import on_nodes, outputs_of
from tests.workers.training.test_fit import assert_close_metrics, metrics
from tests.workers.training.test_sharding import STAGES
from workers import dpo, dpo_reference, sft
from workers.methods.dpo import reference
from workers.models.artifact import find_trained, methods_behind
from workers.preflight.watched_metric import why_never_written
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result

VALIDATED = {"validation": {"interval": 2}}


def of_the_reference(given, folder):
    shared = {name: value for name, value in given.items() if name in dpo_reference.Settings.model_fields}
    return dpo_reference.Settings(**shared, output_dir=folder)


@pytest.mark.parametrize(("loss", "tuning"), [("dpo", "lora"), ("kto", "lora"), ("dpo", "full"), ("dpo", "qlora")])
def test_it_starts_with_no_margin_learns_and_grows_to_the_weights_of_a_straight_run(train, inputs, loss, tuning):
    if tuning == "qlora":
        pytest.importorskip("bitsandbytes")
    straight = train("straight", loss, tuning, max_steps=6, **VALIDATED)
    rows = metrics(straight)
    assert rows[0]["val/loss"] == pytest.approx(math.log(2) if loss == "dpo" else 0.5, abs=1e-4)
    assert rows[-1]["val/loss"] < rows[0]["val/loss"] - 0.01
    assert rows[-1]["val/rewards/margin"] > 0
    model = find_trained(straight)
    assert (model.lineage, model.tuning) == (("sft", "dpo"), tuning)
    settings = dpo.Settings(**inputs(loss, tuning), output_dir=straight, **VALIDATED)
    assert [why for row in rows for name in row if (why := why_never_written(name, settings))] == []

    train("grown", loss, tuning, max_steps=3, **VALIDATED)
    grown = train("grown", loss, tuning, max_steps=6, **VALIDATED)
    assert "started_afresh" not in read_result(grown)
    assert find_trained(grown).digest == model.digest
    assert [row | {"total_steps": 6} for row in metrics(grown)] == rows


def test_a_run_that_gets_worse_on_held_out_pairs_stops_and_keeps_its_start(train, inputs, corpora, tmp_path):
    corpus = shutil.copytree(corpora["pairs"], tmp_path / "corpus")
    held = [
        r | {"demonstration": r["rejected"], "rejected": r["demonstration"]} for r in read_jsonl(corpus / "rl.jsonl")
    ]
    (corpus / "validation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in held))
    dpo_reference.run(of_the_reference(inputs() | {"corpus": corpus}, tmp_path / "reference"))
    stopping = {"max_steps": 50, "keep": "best", "plateau_patience": 2, **VALIDATED}
    folder = train("best", corpus=corpus, reference=tmp_path / "reference", **stopping)
    result = read_result(folder)
    assert (result["kept_step"], result["steps"], result["stopped_early"]) == (0, 4, True)
    assert "in DPO's 4 steps" in result["highlights"][0]
    assert find_trained(folder).digest == find_trained(inputs()["adapter"]).digest


def test_the_reference_resumes_after_its_last_save_to_the_same_values(inputs, tmp_path, monkeypatch):
    given, passes, real = inputs("kto"), [], reference.logprobs_by_sample

    def dying_at_the_third(policy, samples):
        passes.append(samples)
        if len(passes) == 3:
            raise KeyboardInterrupt
        return real(policy, samples)

    monkeypatch.setattr(reference, "_ROWS_BETWEEN_SAVES", 4)
    dpo_reference.run(of_the_reference(given, tmp_path / "unbroken"))
    monkeypatch.setattr(reference, "logprobs_by_sample", dying_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        dpo_reference.run(of_the_reference(given, tmp_path / "broken"))
    dpo_reference.run(of_the_reference(given, tmp_path / "broken"))
    assert passes[3] == passes[2]
    assert (tmp_path / "broken/logprobs.jsonl").read_bytes() == (tmp_path / "unbroken/logprobs.jsonl").read_bytes()


def test_a_reference_of_another_model_or_of_other_rows_is_refused(train, inputs, tmp_path):
    with pytest.raises(StageError, match="another adapter"):
        train("again", adapter=train("first", max_steps=1))
    with pytest.raises(StageError, match="another loss"):
        train("kto", reference=inputs("kto")["reference"])
    with pytest.raises(StageError, match="not the folder of a finished dpo_reference"):
        train("none", reference=inputs()["adapter"])
    dpo_reference.run(of_the_reference(inputs() | {"problem_cap": 2}, tmp_path / "few"))
    with pytest.raises(StageError, match="for other rows"):
        train("more", reference=tmp_path / "few")


def test_data_that_the_loss_cannot_use_is_refused_and_rows_left_out_are_counted(train, inputs, corpora, echo_corpus):
    with pytest.raises(StageError, match=r"only single labels\. Set dpo\.loss=kto"):
        train("labels", corpus=corpora["labels"])
    with pytest.raises(StageError, match="nor both good and bad replies"):
        train("plain", "kto", corpus=echo_corpus)
    with pytest.raises(StageError, match=r"12 are over 8 tokens\. Raise dpo\.max_length"):
        train("short", max_length=8)
    result = read_result(train("some", max_length=28, max_steps=1))
    assert (result["rows"], result["rows_too_long"]) == (8, 4)
    assert result["highlights"] == ["Left out 4 rows that are longer than 28 tokens"]
    lopsided = read_result(train("lopsided", "kto", undesirable_weight=0.5, max_steps=1))
    assert lopsided["highlights"][0].endswith("4 bad ones. For both to count equally, set dpo.undesirable_weight=2")


def test_kto_weights_are_said_to_have_no_effect_on_dpo(train):
    result = read_result(train("weighted", desirable_weight=2, max_steps=1))
    assert result["highlights"] == ["dpo.desirable_weight has no effect with dpo.loss=dpo"]


def test_an_init_is_handed_on_by_sft_and_trains_as_it_would_after_it(train, inputs, tmp_path):
    given = inputs()
    init, folders = str(given["adapter"]), {name: given[name] for name in ("model", "corpus", "device")}
    planned = {"model": str(given["model"]), "next_stage": "dpo"}
    sft.run(sft.Settings(**folders, output_dir=tmp_path / "sft", hand_on=init, planned=planned, epochs=2))
    assert "With dpo.init no SFT is trained" in read_result(tmp_path / "sft")["highlights"][-1]
    branch = train("branch", adapter=tmp_path / "sft", init=init, max_steps=2)
    assert methods_behind(branch) == ["dpo"]
    plain = train("plain", max_steps=2)
    assert find_trained(branch).digest == find_trained(plain).digest
    with pytest.raises(StageError, match="both the init"):
        train("both", adapter=plain, init=init)


@pytest.mark.slow
def test_two_nodes_sharded_or_not_train_as_one_process_does(train, inputs, tmp_path, monkeypatch):
    changes = {"max_steps": 3, "micro_batch_tokens": 60, "validation": {"interval": 1}}
    cases = [
        ("dpo", "lora", "--no-shard"),
        ("kto", "lora", "--no-shard"),
        ("dpo", "full", "--shard"),
        ("kto", "lora", "--shard"),
    ]
    jobs = []
    for number, (loss, tuning, shard) in enumerate(cases):
        given = inputs(loss, tuning) | changes | {"output_dir": tmp_path / f"two-{number}", "nodes": 2}
        given["validation"] = json.dumps(given["validation"])
        jobs.append(("workers.dpo", [*(f"--{name.replace('_', '-')}={value}" for name, value in given.items()), shard]))
    (tmp_path / "stages.py").write_text(STAGES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    launch = "import pathlib; from workers.training.launch import _torchrun\n"
    launch += f"_torchrun('stages', 1, 2, pathlib.Path({str(tmp_path)!r}))"
    with on_nodes(*[["-c", launch, json.dumps(jobs)]] * 2) as nodes:
        output = "".join(outputs_of(nodes))
    assert ([node.returncode for node in nodes], output.count("Sharding the weights")) == ([0, 0], 4), output
    assert "returned a view" not in output
    for number, (loss, tuning, _) in enumerate(cases):
        assert_close_metrics(tmp_path / f"two-{number}", train(f"one-{number}", loss, tuning, **changes))
