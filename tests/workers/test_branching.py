"""sft.init and rl.init, by hand and on miniature models."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from workers import evaluate, fetch, merge, rl, sft
from workers.models.artifact import methods_behind, read_artifact
from workers.stage.command import BadSettings, parse
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result, write_json

pytestmark = pytest.mark.slow
EXACT = {"env": {"reward": "exact"}, "max_tokens": 4}
RL = {**EXACT, "max_steps": 2, "batch_size": 16}
WHOLE = {"batch_size": 12, "learning_rate": 1e-2, "schedule": "constant", "lora_rank": 4}


@pytest.fixture
def run(miniature, echo_corpus, tmp_path):
    def run_stage(stage, name, **settings):
        given = {"model": miniature(), "corpus": echo_corpus, "output_dir": tmp_path / name, "device": "cpu"} | settings
        stage.run(stage.Settings(**{key: value for key, value in given.items() if value is not None}))
        return tmp_path / name

    return run_stage


@pytest.fixture
def parent(run):
    return run(sft, "parent", epochs=3, **WHOLE)


def gap(one, other):
    ours, theirs = (load_file(folder / "adapter/adapter_model.safetensors") for folder in (one, other))
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


def complaint(*words):
    with pytest.raises(BadSettings) as error:
        parse(sft.Settings, ["--model", "m", "--corpus", "c", "--output-dir", "o", *map(str, words)])
    return str(error.value)


def test_a_branch_with_the_optimizer_state_goes_on_as_its_parent_would_have(run, parent):
    straight = run(sft, "straight", epochs=5, **WHOLE)
    warm = run(sft, "warm", epochs=2, init=str(parent), init_optimizer=True, **WHOLE)
    cold = run(sft, "cold", epochs=2, init=str(parent), **WHOLE)
    decayed = run(sft, "decayed", epochs=2, init=str(parent), init_optimizer=True, weight_decay=5, **WHOLE)
    assert gap(warm, straight) < 1e-4 < 1e-3 < min(gap(cold, straight), gap(decayed, straight))
    assert [row["step"] for row in read_jsonl(warm / "metrics.jsonl")] == [1, 2]
    assert read_result(warm)["init"] == {"name": "parent", "kind": "adapter", "methods": ["sft"], "optimizer": True}
    assert not {"init", "init_optimizer", "hand_on"} & read_result(parent)["recipe"].keys()


def test_an_optimizer_state_that_is_missing_or_of_other_weights_is_refused(run, parent):
    other = run(sft, "other", epochs=3, seed=1, **WHOLE)
    shutil.copytree(other / "checkpoints", parent / "checkpoints", dirs_exist_ok=True)
    with pytest.raises(StageError, match="other weights"):
        run(sft, "branch", init=str(parent), init_optimizer=True)
    shutil.rmtree(parent / "checkpoints")
    assert "was freed" in complaint("--init", parent, "--init-optimizer")
    write_json(parent / "result.json", read_result(parent) | {"kept_step": 1})
    assert "kept the weights of step 1" in complaint("--init", parent, "--init-optimizer")
    assert "no optimizer state" in complaint("--init", parent / "adapter", "--init-optimizer")
    assert "needs an init" in complaint("--init-optimizer")


@pytest.mark.parametrize("text", ["", '{"r": 16,}', "5"])
def test_a_damaged_adapter_config_is_named(tmp_path, text):
    (tmp_path / "adapter_config.json").write_text(text)
    (tmp_path / "adapter_model.safetensors").touch()
    assert "adapter_config.json is not a JSON object" in complaint("--init", tmp_path)


def test_a_grandchild_holds_the_curves_of_both_its_ancestors(run, parent, echo_corpus, tmp_path):
    child = run(rl, "child", init=str(parent), **RL)
    shutil.rmtree(parent)
    words = ["--init", child, "--corpus", echo_corpus, "--output-dir", (last := tmp_path / "last"), "--device", "cpu"]
    subprocess.run([sys.executable, "-m", "workers.sft", *words], check=True)
    parents = json.loads((last / "lineage.json").read_text())["parents"]
    assert [(p["name"], p["steps"]) for p in parents] == [("parent", 3), ("child", 2)]
    assert (last / parents[1]["metrics"]).read_bytes() == (child / "metrics.jsonl").read_bytes()
    assert read_artifact(last).lineage == ("sft", "rl", "sft")
    assert (methods_behind(child), methods_behind(last)) == (["rl"], ["sft"])


def test_the_adapters_rank_is_kept_and_said_or_refused(run, parent):
    result = read_result(run(sft, "branch", init=str(parent)))
    assert result["recipe"]["lora_rank"] == 4
    assert result["highlights"] == ["The init keeps its lora_rank of 4, so sft.lora_rank=16 has no effect"]
    assert "Set sft.lora_rank=4" in complaint("--init", parent, "--lora-rank", 8)


def test_an_adapter_fits_its_own_base_wherever_that_lies_and_no_other(run, parent, miniature, tmp_path):
    from workers.models.miniature import build_miniature

    run(sft, "moved", init=str(parent), model=shutil.copytree(miniature(), tmp_path / "copy"))
    build_miniature("llama", tmp_path / "other")
    for stage, settings in ((sft, {}), (rl, RL)):
        with pytest.raises(StageError, match="has others"):
            run(stage, "branch", init=str(parent), model=tmp_path / "other", **settings)

    record = json.loads((parent / "artifact.json").read_text())
    base = {"model": "Maker/Model", "revision": "a" * 40, "miniature": False}
    write_json(parent / "artifact.json", record | {"base": base, "base_fingerprint": None})
    for planned, remedy in (
        ({"model": "Maker/Other"}, "model.id=Maker/Model"),
        ({"model": "Maker/Model", "revision": "b" * 40}, f"model.revision={'a' * 40}"),
        ({"model": "Maker/Model", "rehearsal": True}, "budget=smoke"),
        ({"model": "Maker/Model", "own_demonstrations": True}, "sft.demonstrations=given"),
    ):
        assert remedy in complaint("--init", parent, "--planned", json.dumps(planned))


def test_a_full_model_becomes_the_base(run, parent, miniature, echo_corpus, tmp_path):
    merged = tmp_path / "merged"
    merge.run(merge.Settings(model=miniature(), corpus=echo_corpus, adapter=parent, output_dir=merged, threads=1))
    with pytest.raises(StageError, match="Leave --model out"):
        run(sft, "branch", init=str(merged))
    of_merge = run(sft, "of_merge", init=str(merged), model=None, **WHOLE)
    of_adapter = run(sft, "of_adapter", init=str(parent), **WHOLE)
    first, second = (next(read_jsonl(folder / "metrics.jsonl"))["loss"] for folder in (of_merge, of_adapter))
    assert first == pytest.approx(second, abs=1e-4)
    with pytest.raises(StageError, match="has others"):
        run(evaluate, "measured", adapter=of_merge, **EXACT)
    assert read_artifact(run(rl, "rl", init=str(merged), model=None, **RL)).lineage == ("rl",)


def test_rl_takes_its_init_as_sft_hands_it_on_and_no_other_adapter(run, parent, echo_sft):
    handed = run(sft, "handed", hand_on=str(parent), learning_rate=0.5, lora_rank=4)
    assert read_artifact(handed).digest == read_artifact(parent).digest
    assert read_result(handed)["highlights"][0].endswith("these have no effect: sft.learning_rate")
    through = run(rl, "through", init=str(parent), adapter=handed, **RL)
    assert gap(through, run(rl, "plain", adapter=parent, **RL)) == 0
    with pytest.raises(StageError, match="both"):
        run(rl, "both", init=str(parent), adapter=echo_sft, **RL)


def test_an_adapter_on_the_hub_is_pinned_and_brings_its_base(run, parent, miniature, tmp_path, monkeypatch):
    config = json.loads((parent / "adapter/adapter_config.json").read_text())
    write_json(parent / "adapter/adapter_config.json", config | {"base_model_name_or_path": "me/base"})
    commits = {"me/adapter": "a" * 40, "me/base": "b" * 40}
    for name, files in (("me/adapter", parent / "adapter"), ("me/base", miniature())):
        shutil.copytree(files, tmp_path / commits[name])

    def info(_, name, **__):
        files = [SimpleNamespace(rfilename=path.name) for path in (tmp_path / commits[name]).iterdir()]
        return SimpleNamespace(sha=commits[name], siblings=files)

    monkeypatch.setattr("huggingface_hub.HfApi.model_info", info)
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: tmp_path / commits[name])
    for name in commits:
        fetch.run(fetch.Settings(id=name, as_init=True, output_dir=tmp_path / name))
        branch = run(sft, f"{name}-sft", init=name, model=tmp_path / name, epochs=0)
        assert (read_result(branch)["model"], read_result(branch)["revision"]) == ("me/base", "b" * 40)
    assert gap(tmp_path / "me/adapter-sft", parent) == 0
    assert read_result(tmp_path / "me/adapter-sft")["init"]["name"] == "me/adapter@aaaaaaaaaaaa"
    with pytest.raises(StageError, match="--as-init"):
        run(sft, "unpinned", init="me/adapter")


@pytest.mark.parametrize(
    ("init", "message"),
    [
        ("runs/frist", "Did you mean runs/first?"),
        ("rnus/first/adapter", "Did you mean runs?"),
        ("first", "no folder"),
        ("", "no folder"),
        ("runs/first", "holds no model and no adapter"),
        ("runs/first/notes", "is a file"),
    ],
)
def test_a_mistyped_path_is_not_taken_for_a_hub_id(init, message, tmp_path, monkeypatch):
    write_json(tmp_path / "runs/first/notes", {})
    monkeypatch.chdir(tmp_path)
    assert message in complaint("--init", init)
