"""Each `format_N` folder is a project as a release left it. They are never edited, and must always open."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("format_*")), ids=lambda path: path.name)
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
