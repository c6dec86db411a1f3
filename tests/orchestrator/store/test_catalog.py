import json
import shutil
import threading
from datetime import datetime
from pathlib import Path

import psutil
import pytest

from orchestrator.store.catalog import update_catalog
from orchestrator.store.coordination import Lock
from tests.orchestrator.harness import until


def test_launches_leave_a_catalog_of_every_trial(original):
    catalog = json.loads((original.root / "catalog.json").read_text())
    experiments = {experiment["experiment_id"]: experiment for experiment in catalog["experiments"]}
    wide = [f"wide/{trial['id']}" for trial in original.manifest("wide")["trials"]]
    assert list(experiments) == ["deep/lr-2", "deep/lr-3", *wide]
    assert experiments["deep/lr-2"] == {
        "experiment_id": "deep/lr-2",
        "kind": "commands",
        "segments": 1,
        "path": str(original.root / "sweeps/deep/trials/lr-2"),
    }
    assert [experiments[name]["segments"] for name in wide] == [2, 2, 1, 1]
    assert all((Path(experiment["path"]) / "train").is_dir() for experiment in experiments.values())
    assert (catalog["schema_version"], catalog["reference_experiments"], catalog["archive_bundle"]) == (
        1,
        wide[:1],
        None,
    )
    assert datetime.fromisoformat(catalog["updated_at"]).utcoffset() is not None


@pytest.mark.parametrize(("stages", "kind"), [(["sft", "rl"], "rl_training"), (["corpus", "sft"], "sft_training")])
def test_a_trials_kind_follows_from_its_stages(used, project, stages, kind):
    project.write("sweeps/s.yaml", json.dumps({"stages": {name: {"from": "outputs/mine"} for name in stages}}))
    used.run("+sweep=s")
    assert update_catalog(used.root) is None
    assert [e["kind"] for e in used.catalog()["experiments"] if e["experiment_id"] == "s/default"] == [kind]


def test_a_writer_that_had_to_wait_keeps_the_sweep_that_appeared_meanwhile(used):
    writer = threading.Thread(target=update_catalog, args=(used.root, used.status("wide")))
    deep = used.root.sweep("deep").folder
    deep.rename(used.folder / "later")
    with Lock.acquire(used.root.catalog_lock):
        used.root.catalog.unlink()
        writer.start()
        until(lambda: [file.path for file in psutil.Process().open_files()].count(str(used.root.catalog_lock)) == 2)
        (used.folder / "later").rename(deep)
    writer.join()
    assert len(used.catalog()["experiments"]) == 6


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["lost", "corrupt"])
def test_pins_and_archives_survive_the_catalog_and_the_database(used, damage):
    used.run("pin", "deep/lr-2")
    used.run("archive", "wide")
    before = used.catalog()
    damage(used.root.catalog)
    damage(used.root.database)
    used.run("status")
    assert used.catalog() | {"updated_at": None} == before | {"updated_at": None}
    assert (len(before["reference_experiments"]), Path(before["archive_bundle"]).is_dir()) == (2, True)


def test_status_gives_a_moved_roots_catalog_its_new_paths(used):
    used.run("status")
    assert {Path(entry["path"]).parents[3] for entry in used.catalog()["experiments"]} == {used.root.folder}


def test_a_catalog_that_cannot_be_made_is_left_as_it_is(used):
    before = used.catalog()
    used.root.pins.write_text("")
    assert "pins.json is damaged" in update_catalog(used.root)
    assert used.catalog() == before


def test_only_completed_trials_with_their_results_are_pinned(used):
    assert "Not completed, so not pinned: lr-3" in used.run("pin", "deep")
    assert "deep/lr-2" in used.catalog()["reference_experiments"]
    assert used.train("deep", lr=2).name in used.run("pin")
    assert "Only completed trials" in used.run("pin", "deep/lr-3", code=2)
    assert "Did you mean lr-" in used.run("pin", "deep/lr-4", code=2)
    used.run("pin", "deep/lr-2", "--remove")
    assert "deep/lr-2" not in used.catalog()["reference_experiments"]
    assert "No trial of deep is pinned" in used.run("pin", "deep", "--remove", code=2)
    shutil.rmtree(used.train("deep", lr=2))
    assert "is gone" in used.run("pin", "deep", code=2)


def test_pinning_again_keeps_the_earlier_results_too(used):
    used.run("pin", "wide")
    newer = used.train("wide", lr=1, seed=0)
    assert {f"outputs/stages/{newer.name}", f"outputs/stages/{newer.stem}"} <= set(used.run("pin").split())
