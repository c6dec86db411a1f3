"""`gc --disposable` frees checkpoints, and never makes a stage run again."""

import itertools
import shutil
from pathlib import Path

import pytest

from orchestrator.store.coordination import Lock
from orchestrator.store.layout import ResultId
from tests.orchestrator.harness import Project

pytestmark = pytest.mark.slow

SOURCE = """
n: 1
sweep:
  metric: train.score
  params: {n: [free, input, glob, read, linked, own_link, from, from_link, failed, unfinished_read]}
stages:
  train: {cmd: [bash, train.sh, "${out:}", "${n}"], disposable: [checkpoints/*]}
  evaluate: {cmd: [bash, -c, "true", "${out:train}"], uses: {train: [model]}}
"""
TRAIN = """
cd $1
mkdir -p checkpoints/1
echo $2 > model
echo '{"score": 1}' > result.json
echo $2 > checkpoints/1/state
head -c 1000000 /dev/zero > checkpoints/1/optimizer
ln -s 1 checkpoints/latest
if [ $2 = own_link ]; then ln -s checkpoints/latest final; fi
"""
USERS = """
stages:
  input: {cmd: ["true"], inputs: [outputs/sweeps/s/trials/n-input/train]}
  glob: {cmd: ["true"], inputs: ["outputs/sweeps/*/trials/*-glob/train/**/state"]}
  harmless: {cmd: ["true"], inputs: [outputs/sweeps/s/trials/n-free/train/model]}
  read: {cmd: [python, read.py, n-read]}
  linked: {cmd: [bash, -c, 'ln -s $(realpath outputs/sweeps/s/trials/n-linked/train) $0/model', "${out:}"]}
  taken: {from: outputs/sweeps/s/trials/n-from/train}
  taken_by_link: {from: mine}
  a: {cmd: [bash, train.sh, "${out:}", a], disposable: ["${out:}/checkpoints/*"]}
  b: {cmd: [bash, train.sh, "${out:}", b], disposable: [checkpoints]}
  c: {cmd: [bash, train.sh, "${out:}", c], disposable: [checkpoints/*]}
  uses: {cmd: ["true", "${out:a}"], uses: {a: [checkpoints/1]}}
  opens: {cmd: [python, open.py, "${out:b}"], uses: {b: [model]}}
  names: {cmd: ["true", "${out:c}/checkpoints/1"]}
"""
FAILING = """
stages:
  failed: {cmd: ["false"], inputs: [outputs/sweeps/s/trials/n-failed/train]}
  reads: {cmd: [python, read.py, n-unfinished_read, fail]}
"""
READ = """
import sys
open(f"outputs/sweeps/s/trials/{sys.argv[1]}/train/checkpoints/1/state").read()
sys.exit(len(sys.argv) > 2)
"""


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """Each trial of `s` is named for the way in which another sweep relies on its checkpoint."""
    project = Project(tmp_path_factory.mktemp("disposable") / "project")
    project.write("train.sh", TRAIN)
    project.write("read.py", READ)
    project.write("open.py", "import sys; open(sys.argv[1] + '/checkpoints/1/state').read()")
    (project.folder / "mine").mkdir()
    (project.folder / "mine/state").symlink_to("../outputs/sweeps/s/trials/n-from_link/train/checkpoints/1/state")
    try:
        for name, text in {"s": SOURCE, "users": USERS, "failing": FAILING}.items():
            project.sweep(text, name)
            project.run(f"+sweep={name}", code=int(name == "failing"))
    finally:
        project.clean_up()
    for report in project.root.glob("sweeps/*/report.html"):
        report.unlink()
    return project


def train(used, trial):
    return (used.root.sweep("s").trials / f"n-{trial}/train").resolve()


def files(used):
    return set(used.root.results_folder.rglob("*"))


def freed(used):
    """The results that lose files, and what `gc` says."""
    before = files(used)
    said = used.run("gc", "--disposable", "--yes")
    folder = used.root.results_folder
    return {folder / path.relative_to(folder).parts[0] for path in before - files(used)}, said


def test_gc_offers_lists_and_deletes_disposable_files_and_nothing_runs_again(used, graph_of):
    free, before = train(used, "free"), files(used)
    for words in (["gc"], ["gc", "--yes"]):
        offer = used.run(*words)
        assert "--disposable would free 1.0 MB: the disposable files of 1 result" in offer
        assert "cannot be grown, and their optimizer state is lost" in offer
    listing = used.run("gc", "--disposable")
    assert f"1.0 MB  disposable in outputs/stages/{free.name}  made by s/n-free" in listing
    assert "gc --disposable --yes" in listing
    assert files(used) == before

    results, said = freed(used)
    assert results == {free}
    assert "Deleted the disposable files of 1 result (1.0 MB)" in said
    assert sorted(path.name for path in free.iterdir()) == ["model", "result.json"]
    assert [graph_of(None, name=name).to_run() for name in ("s", "users")] == [[], []]
    assert "--disposable" not in used.run("gc")
    assert "Nothing to delete" in used.run("gc", "--disposable", "--yes")


def test_gc_says_what_relies_on_the_files_that_it_spares(used):
    lines = used.run("gc", "--disposable").splitlines()
    reasons = {
        "input": "has them as inputs",
        "glob": "has them as inputs",
        "read": "has read them",
        "linked": "links to them",
        "own_link": "links to them",
        "from": "`from` folder",
        "from_link": "taken_by_link links to them",
        "failed": "failing has unfinished stages",
        "unfinished_read": "failing has unfinished stages",
    }
    reasons = {train(used, trial).name: why for trial, why in reasons.items()}
    reasons |= {" a-": "the stage uses of users", " b-": "has read them", " c-": "the stage names of users"}
    assert [name for name, why in reasons.items() if not any(name in line and why in line for line in lines)] == []


def test_files_are_freed_once_what_relied_on_them_is_gone(used):
    expected = {train(used, trial) for trial in ("free", "input", "glob", "read", "linked", "from", "from_link")}
    shutil.rmtree(used.root.sweep("users").folder)
    assert {folder for folder in freed(used)[0] if folder.exists()} == expected


def test_a_result_without_them_can_be_launched_pinned_accepted_and_archived(used):
    free, status = train(used, "free"), used.status("s")
    freed(used)
    assert used.status("s") == status
    assert "0 to run" in used.run("+sweep=s")
    used.run("pin", "s/n-free")
    with (used.folder / "train.sh").open("a") as script:
        script.write("# A comment.\n")
    assert "Keeping train [n-free]" in used.run("accept", "s", "train")
    assert "0 to run" in used.run("+sweep=s")
    used.run("archive", "s", "users", "failing", "--to", "bundle")
    assert "0 to run" in used.run("plan", "+sweep=s", "root=bundle")
    assert (used.folder / "bundle/stages" / free.name / "model").exists()


def test_a_pin_a_running_sweep_and_a_running_command_spare_them(used):
    other = ResultId.parse(train(used, "read").name)
    for lock in (used.root.sweep("failing").lock, used.root.result_lock(other)):
        with Lock.acquire(lock):
            results, said = freed(used)
        assert (results, "is running" in said) == (set(), True)
    used.run("pin", "s/n-free")
    results, said = freed(used)
    assert (results, "they are pinned" in said) == (set(), True)


def test_they_stay_for_a_sweep_that_reuses_the_result_and_does_not_call_them_disposable(used, project):
    project.sweep(SOURCE.replace(", disposable: [checkpoints/*]", ""), "strict")
    assert "0 to run" in used.run("+sweep=strict")
    results, said = freed(used)
    assert (results, "strict does not list them as disposable" in said) == (set(), True)


def test_they_stay_where_the_config_no_longer_tells_what_a_stage_uses(used):
    used.root.sweep("s").segment(1).config.write_text("[")
    assert freed(used)[0] == set()


def test_only_recorded_files_go_and_none_through_a_link(used, tmp_path):
    checkpoint = train(used, "free") / "checkpoints/1"
    (checkpoint / "notes").write_text("mine")
    (checkpoint / "state").write_text("edited by hand")
    freed(used)
    assert sorted(path.name for path in checkpoint.iterdir()) == ["notes", "state"]

    for depth in range(3):
        used.restore()
        moved = (checkpoint / "state").parents[depth]
        moved.symlink_to(moved.rename(tmp_path / f"elsewhere-{depth}"))
        freed(used)
        assert sorted(path.name for path in checkpoint.iterdir()) == ["optimizer", "state"]


def test_no_space_is_promised_that_a_hard_link_still_holds(used):
    (used.folder / "kept").hardlink_to(train(used, "free") / "checkpoints/1/optimizer")
    assert "would free 5 bytes" in used.run("gc")


def test_files_that_cannot_be_deleted_are_named(used, monkeypatch):
    rename = Path.rename

    def refuse(path, target):
        if path.name == "checkpoints":
            raise PermissionError(13, "Permission denied")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", refuse)
    results, said = freed(used)
    assert (results, "they cannot be deleted (Permission denied)" in said) == (set(), True)


def test_a_killed_gc_leaves_no_half_checkpoint_and_finishes_next_time(used):
    checkpoint = train(used, "free") / "checkpoints/1"
    freed(used)
    left = files(used)
    for step in range(1, 4):
        used.restore()
        steps = itertools.count()
        assert used.run_killed("gc", "--disposable", "--yes", before=lambda e: e != "os.mkdir" and next(steps) == step)  # noqa: B023
        assert len(list(checkpoint.glob("*"))) in (0, 2)
        freed(used)
        assert files(used) == left
