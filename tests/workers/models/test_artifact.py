"""The record that a stage leaves with its model, and folders that have none."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.orchestrator.harness import REPOSITORY
from workers import fetch, merge, rl, sft
from workers.models.artifact import RECORD, find_trained, methods_behind, read_artifact
from workers.stage.errors import StageError
from workers.stage.files import write_json

RELEASED = REPOSITORY / "tests/released/rehearsal/outputs/stages"
LINEAGES = {"fetch": (), "sft": ("sft",), "rl": ("sft", "rl"), "merge": ("sft", "rl", "merge")}


def released(stage):
    return next(RELEASED.glob(f"{stage}-*"))


@pytest.fixture(scope="module")
def made(echo_corpus, tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    fetch.run(fetch.Settings(id="maker/base", miniature="llama", output_dir=root / "fetch"))
    common = {"model": root / "fetch", "corpus": echo_corpus}
    sft.run(sft.Settings(**common, device="cpu", output_dir=root / "sft"))
    (root / "varied.py").write_text("def score(reply):\n    return sum(reply.encode()) % 7\n")
    short = {"env": {"reward": f"{root}/varied.py:score"}, "max_steps": 1, "max_tokens": 2, "batch_size": 8}
    rl.run(rl.Settings(**common, **short, device="cpu", adapter=root / "sft", output_dir=root / "rl"))
    adapters = {"adapter": root / "rl", "earlier_adapter": root / "sft"}
    merge.run(merge.Settings(**common, **adapters, threads=1, output_dir=root / "merge"))
    return root


@pytest.mark.parametrize(("stage", "parent"), [("fetch", None), ("sft", None), ("rl", "sft"), ("merge", "rl")])
def test_a_record_survives_a_move_and_says_what_the_folder_says_without_it(made, stage, parent, tmp_path):
    moved = shutil.copytree(made / stage, tmp_path / "moved")
    assert str(made) not in (moved / RECORD).read_text()
    recorded = read_artifact(moved)
    assert (recorded.base.id, recorded.base.miniature, recorded.lineage) == ("maker/base", True, LINEAGES[stage])
    assert recorded.parent == (parent and find_trained(made / parent).digest)
    (moved / RECORD).unlink()
    inferred = read_artifact(moved)
    assert (inferred.base, inferred.weights, inferred.lineage) == (recorded.base, recorded.weights, recorded.lineage)
    assert inferred.parent == (None if stage == "merge" else recorded.parent)


@pytest.mark.parametrize(("stage", "kind"), [("fetch", None), ("sft", "adapter"), ("rl", "adapter"), ("merge", "full")])
def test_a_folder_of_the_release_is_a_model(stage, kind):
    model = read_artifact(released(stage))
    assert (model.base.id, model.lineage) == ("Qwen/Qwen2.5-0.5B-Instruct", LINEAGES[stage])
    assert (model.weights and model.weights.kind) == kind


def test_an_outside_adapter_is_recorded_as_such_and_described_as_sfts(tmp_path):
    outside = find_trained(released("sft") / "adapter")
    outside.child("rl", "adapter", tmp_path).write(tmp_path)
    assert (read_artifact(tmp_path).lineage, read_artifact(tmp_path).parent) == (("unknown", "rl"), outside.digest)
    assert methods_behind(tmp_path) == methods_behind(tmp_path, "rl") == ["sft", "rl"]


def test_a_record_with_no_weights_beside_it_is_no_adapter(made, tmp_path):
    shutil.copy(made / "sft" / RECORD, tmp_path)
    for folder in (tmp_path, made / "fetch", made / "merge"):
        with pytest.raises(StageError, match="holds no adapter"):
            find_trained(folder)


@pytest.mark.parametrize(("change", "message"), [({"schema_version": 2}, "newer release"), ({"base": 1}, "damaged")])
def test_a_record_that_cannot_be_read_is_named(made, change, message, tmp_path):
    write_json(tmp_path / RECORD, json.loads((made / "sft" / RECORD).read_text()) | change)
    with pytest.raises(StageError, match=message):
        read_artifact(tmp_path)


def test_reading_a_model_needs_neither_torch_nor_pydantic():
    code = "import sys, workers.models.artifact; sys.exit(bool({'torch', 'pydantic'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], cwd=REPOSITORY).returncode == 0
