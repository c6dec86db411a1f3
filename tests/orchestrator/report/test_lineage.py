"""A branch's curve after its parents', from the record that a user's script writes."""

import json

import pytest

from orchestrator.report.lineage import parents_of
from tests.orchestrator.report.test_sweeps import HOSTILE

SCRIPT = """
    import json, pathlib, sys
    out, scale = pathlib.Path(sys.argv[1]), int(sys.argv[2])
    for name, losses in {"old": [9, 8, 99], "newer": [7, 6], "metrics": [scale, scale]}.items():
        rows = (json.dumps({"step": step, "loss": loss}) + "\\n" for step, loss in enumerate(losses, 1))
        (out / f"{name}.jsonl").write_text("".join(rows))
    hostile = pathlib.Path("hostile").read_text()
    parents = [{"name": hostile, "metrics": "old.jsonl", "steps": 2}, {"name": "newer", "metrics": "newer.jsonl"}]
    (out / "lineage.json").write_text(json.dumps({"parents": parents}))
"""


@pytest.mark.slow
def test_branches_continue_their_parent_which_is_drawn_once(project, show):
    project.write("hostile", HOSTILE)
    project.write("train.py", SCRIPT)
    project.sweep("""
    scale: 1
    sweep: {params: {scale: [1, 2]}}
    stages: {train: {cmd: [python, train.py, "${out:}", "${scale}"]}}
    """)
    project.run("+sweep=s")
    shown = show(project.root / "sweeps/s/report.html")
    assert sorted((trace["x"], trace["y"]) for trace in shown.curves("loss")) == [
        ([1, 2], [9, 8]),
        ([2, 3, 4], [8, 7, 6]),
        ([4, 5, 6], [6, 1, 1]),
        ([4, 5, 6], [6, 2, 2]),
    ]
    assert "continues its parent's" in shown.text("#curves")
    assert shown.page.locator("main img, main b").count() == 0


@pytest.mark.parametrize(
    "parents", [3, [3], [{"name": "a"}], [{"name": "a", "metrics": "gone"}], [{"name": "a", "metrics": "../outside"}]]
)
def test_a_record_that_cannot_be_followed_names_no_parent(parents, tmp_path):
    (tmp_path / "outside").write_text('{"step": 1, "loss": 1}\n')
    (tmp_path / "stage").mkdir()
    (tmp_path / "stage/lineage.json").write_text(json.dumps({"parents": parents}))
    assert parents_of(str(tmp_path / "stage")) == []
