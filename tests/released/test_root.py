"""A root that the release wrote, with the built-in stages, opens and needs no work."""

import csv
import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "rehearsal"
SWEEP = "qwen_sizes"
RELEASED = json.loads((STORED / "outputs/sweeps" / SWEEP / "status.json").read_text())


@pytest.fixture
def stored(project):
    shutil.copytree(STORED, project.folder, symlinks=True, dirs_exist_ok=True)
    return project


def results(manifest):
    return {stage["stage"]: (stage["state"], Path(stage["path"]).name, stage["result"]) for stage in manifest["stages"]}


def assert_is_as_released(manifest):
    assert results(manifest) == results(RELEASED)
    assert [row["args"] for row in manifest["commands"]] == [row["args"] for row in RELEASED["commands"]]
    for name in ("status", "best_run_id", "completed_run_ids", "metric"):
        assert manifest[name] == RELEASED[name]
    assert RELEASED.keys() - manifest.keys() == set()
    for rows in ("commands", "stages", "trials"):
        assert RELEASED[rows][0].keys() - manifest[rows][0].keys() == set()


def test_status_results_and_report_read_it(stored):
    trial = RELEASED["best_run_id"]
    assert_is_as_released(stored.status(SWEEP))
    assert "evaluate" in stored.run("status", SWEEP)
    [row] = csv.DictReader(stored.run("results", SWEEP, "--format", "csv").splitlines())
    assert trial in row.values()
    stored.run("report", SWEEP, "--output", "page.html")
    page = (stored.folder / "page.html").read_text()
    assert [text for text in (trial, "reward/all/mean", "Qwen/Qwen2.5-0.5B-Instruct") if text not in page] == []


def test_rerun_runs_nothing(stored):
    before = sorted((stored.root / "stages").iterdir())
    stored.run("rerun", SWEEP)
    manifest = stored.manifest(SWEEP)
    assert manifest["segment"] == RELEASED["segment"] + 1
    assert_is_as_released(manifest)
    assert sorted((stored.root / "stages").iterdir()) == before
