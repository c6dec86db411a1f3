"""Each `format_*` folder is a project as a release left it. They are never edited, and must always open."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.orchestrator.store.conftest import STORED, Used


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("format_[0-9]")), ids=lambda path: path.name)
def test_a_stored_root_opens_whole_and_nothing_runs_again(project, stored):
    shutil.copytree(stored, project.folder, symlinks=True, dirs_exist_ok=True, copy_function=shutil.copy)
    manifest = project.status("old")
    assert (manifest["status"], manifest["best_run_id"]) == ("ok", "lr-0.2")
    assert [row["returncode"] for row in manifest["commands"]] == [1, 0, 0, 0, 0]
    assert "0 to run" in project.run("rerun", "old")
    assert "0 to run" in project.run("+sweep=old")
    assert project.manifest("old")["commands"] == manifest["commands"]
    with closing(sqlite3.connect(project.root / "orchestrator.db")) as database:
        assert database.execute("select count(*) from attempts").fetchone() == (5,)


@pytest.fixture
def kept(project, monkeypatch, capsys):
    """`wide` has a pin and a forced stage. `searched` was searched and pruned, and then archived."""
    shutil.copytree(STORED, project.folder, symlinks=True, dirs_exist_ok=True, copy_function=shutil.copy)
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    return Used(None, project.folder, capsys)


def test_stored_pins_and_archives_still_hold(kept):
    bundle = kept.root.bundles / "searched"
    assert f"Open it with --root {bundle}" in kept.run("status", "searched", code=2)
    assert kept.catalog()["archives"] == [{"bundle": str(bundle), "sweeps": ["searched"]}]
    assert kept.catalog()["reference_experiments"] == ["wide/lr-1_seed-0"]
    assert "Archived searched in outputs/archive/searched." in kept.run("archive", "searched")
    pinned = kept.train("wide", lr=1, seed=0).with_suffix("")
    kept.run("gc", "--yes")
    assert (pinned.exists(), kept.train("wide", lr=1, seed=1).with_suffix("").exists()) == (True, False)
    assert "0 to run" in kept.run("+sweep=wide")


def test_a_stored_bundle_keeps_its_suggested_and_its_pruned_trials(kept):
    root = ("--root", "outputs/archive/searched")
    manifest = kept.status("searched", *root)
    assert [(trial["params"]["x"], trial["state"]) for trial in manifest["trials"]] == [
        (0.33, "ok"),
        (0.23, "pruned"),
        (0.51, "ok"),
    ]
    assert [(verdict["step"], verdict["value"]) for verdict in manifest["pruned"]] == [(1, 0.23)]
    assert "0 to run" in kept.run("+sweep=searched", *root)
    assert kept.status("searched", *root)["commands"] == manifest["commands"]
    rows = json.loads(kept.run("results", "--format", "json", *root))
    assert [row["rank"] for row in rows] == [1, 2, None]
