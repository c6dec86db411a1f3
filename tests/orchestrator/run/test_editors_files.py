import pytest

from orchestrator.store.digests import matching_files

LEFT_BY_EDITORS = [".a.csv.swp", ".a.csv.swo", "a.csv~", "#a.csv#", ".#a.csv", ".~lock.a.csv#", "~$a.csv", "a.csv.bak"]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("data", ["a.csv", "db.bak"]),
        ("data/*.csv", ["a.csv"]),
        ("data/a.csv~", ["a.csv~"]),
        ("data/a*.bak", ["a.csv.bak"]),
    ],
)
def test_editors_files_are_inputs_only_when_named(project, monkeypatch, pattern, names):
    monkeypatch.chdir(project.folder)
    for name in ("a.csv", "db.bak", *LEFT_BY_EDITORS):
        project.write(f"data/{name}", "")
    assert [file.name for _, file in matching_files(pattern, ())] == names
