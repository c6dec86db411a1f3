import errno
import itertools
import json
import os
import shutil
import sqlite3
import tempfile
import threading
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from orchestrator.errors import UsageError
from orchestrator.store import archives
from orchestrator.store.coordination import Lock, is_held
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.submissions import Submission
from tests.orchestrator.harness import needs_namespaces, until

ARCHIVE = ("archive", "wide", "--to", "bundle")
KILL_EVERY = 23


def contents(root):
    """Of all that nothing could make again, by its path in the root."""
    paths = [path for pattern in ("stages/[!.]*/*", "sweeps/[!.]*/segments/**/*") for path in root.glob(pattern)]
    return {path.relative_to(root): path.read_bytes() for path in paths if path.is_file()}


def indexed(root):
    with closing(sqlite3.connect(root / "orchestrator.db")) as database:
        return {name for (name,) in database.execute("select sweep from trial_results")}


@pytest.fixture(params=["the same filesystem", "another filesystem"])
def place(request, tmp_path):
    if request.param == "the same filesystem":
        yield tmp_path / "bundle"
        return
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("needs a second filesystem at /dev/shm")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder) / "bundle"


def test_a_bundle_is_a_root_of_its_own_and_other_sweeps_lose_nothing(used, place, graph_of, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "file").write_text("outside")
    own, shared = used.train("wide", lr=2, seed=0), used.train("wide", lr=2, seed=1)
    pinned = used.train("wide", lr=1, seed=0).with_suffix("")
    (own / "base").symlink_to(shared)
    (own / "cache").symlink_to(os.path.relpath(outside, own))
    (used.root.sweep("wide").folder / "promoted").hardlink_to(own / "weights")
    ranking, before = used.run("results", "wide", "--format", "json"), contents(used.root.folder)

    used.run("archive", "wide", "--to", place)
    assert contents(used.root.folder) | contents(place) == before
    assert (own.exists(), shared.exists(), pinned.exists()) == (False, True, True)
    assert [(used.root.folder / name).exists() for name in ("exports/table", "mine/weights")] == [True, True]
    assert [node.trials for node in graph_of(None, name="deep").to_run()] == [["lr-3"]]
    assert (place / "sweeps/wide/promoted").samefile(place / "stages" / own.name / "weights")
    assert str(place) in used.run("status", "wide", code=2)
    assert (used.catalog()["archive_bundle"], len(used.catalog()["experiments"])) == (str(place), 2)
    assert (indexed(used.root.folder), indexed(place)) == ({"deep"}, {"wide"})
    assert json.loads((place / "sweeps/wide/status.json").read_text())["root"] == str(place)
    assert len(json.loads((place / "catalog.json").read_text())["reference_experiments"]) == 1

    shutil.rmtree(used.root.folder)
    shutil.move(place, used.root.folder)
    assert used.run("results", "wide", "--format", "json") == ranking
    assert graph_of(None, name="wide").to_run() == []
    assert (own / "base/weights").is_file()
    assert ((own / "cache").is_symlink(), (own / "cache/file").read_text()) == (True, "outside")


def test_a_bundle_has_the_checkpoints_and_the_logs_of_reused_results(used):
    checkpoint = used.train("deep", lr=3).relative_to(used.root.folder) / "checkpoint"
    used.run("archive", "deep/")
    bundle = Path(used.catalog()["archive_bundle"])
    assert ((bundle / checkpoint).exists(), (used.root.folder / checkpoint).exists()) == (True, False)
    used.run("archive", "wide")
    assert [record["sweeps"] for record in used.catalog()["archives"]] == [["deep"], ["wide"]]
    assert "were archived" in used.run("results", code=2)
    assert used.run("logs", "deep", "prepare", "--root", bundle) == "prepared\n"
    assert [sweep.name for sweep in Root.at(bundle).sweeps()] == ["deep"]
    used.run("+sweep=deep", "lr=2", "sweep.name=wide", "--root", bundle)
    used.run("gc", "--root", bundle)


def test_no_replaced_result_is_left_to_be_reused_after_an_archive(used, graph_of):
    used.run("pin", "wide", "--remove")
    used.run(*ARCHIVE)
    forced = [node for node in graph_of(None, "lr=1", name="wide").nodes.values() if node.spec.name == "train"]
    assert [(node.finished, node.bound.result.generation) for node in forced] == [(False, 3), (False, 3)]


def test_an_archive_killed_at_any_step_loses_nothing_and_finishes_next_time(used):
    bundle, before = used.folder / "bundle", contents(used.root.folder)
    used.run(*ARCHIVE)
    expected = (contents(used.root.folder), contents(bundle), used.results())
    for stop in itertools.count():
        used.restore()
        changes, stops = itertools.count(), itertools.count()

        def before_this(event, changes=changes, stops=stops, stop=stop):
            # Each rename is a step of its own. Of the many changes between them, some will do.
            return (event == "os.rename" or next(changes) % KILL_EVERY == 0) and next(stops) == stop

        if not used.run_killed(*ARCHIVE, before=before_this):
            break
        assert contents(used.root.folder) | contents(bundle) == before
        used.run(*ARCHIVE)
        assert (contents(used.root.folder), contents(bundle), used.results()) == expected
        assert [*used.folder.glob(".*.partial"), *used.root.sweeps_folder.glob(".*")] == []
        assert (used.catalog()["archive_bundle"], indexed(used.root.folder)) == (str(bundle), {"deep"})
    assert stop > 15


def test_a_sweep_launched_again_after_an_interrupted_archive_stays(used):
    bundle = used.folder / "bundle"
    assert used.run_killed(*ARCHIVE, before=lambda _: bundle.exists())
    assert "To finish it: python -m orchestrator archive wide" in used.run("gc")
    used.run("+sweep=wide")
    assert "stays here too" in used.run(*ARCHIVE, code=1)
    assert "0 to run" in used.run("+sweep=wide")


def test_a_sweep_that_starts_during_the_copy_keeps_what_it_reuses(used, project):
    own = used.train("wide", lr=2, seed=0)
    assert used.run_killed(*ARCHIVE, before=lambda _: (used.folder / "bundle").exists())
    assert "0 to run" in used.run("+sweep=deep", "lr=2", "seed=0", "sweep.name=late")
    used.run(*ARCHIVE)
    assert (own / "weights").exists()


def test_a_full_disk_leaves_the_root_as_it_was(used, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(used.root.folder)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "copyfile", full)
        used.run(*ARCHIVE, code=1)
    assert "The disk is full" in used.errors
    assert (contents(used.root.folder), list(used.folder.glob(".*.partial"))) == (before, [])
    assert "archive" not in used.run("gc").replace(str(used.folder), "")


ON_A_FULL_DISK = """
mv outputs before && mkdir outputs && mount -t tmpfs -o size=4m full outputs && cp -a before/. outputs || exit 9
: > outputs/sweeps/wide/.lock
cat /dev/zero > "$0/large"
"$@" && head -c 1000000 /dev/zero > outputs/room && cp -a outputs after
"""


def test_an_archive_to_another_disk_frees_a_full_one(used, project):
    needs_namespaces("-rm")
    own = used.train("wide", lr=2, seed=0)
    project.start(*ARCHIVE, wrapper=["unshare", "-rm", "bash", "-c", ON_A_FULL_DISK, own]).expect(0)
    assert (used.folder / "bundle/stages" / own.name / "large").stat().st_size > 1_000_000
    assert str(used.folder / "bundle") in used.run("status", "wide", "--root", "after", code=2)


@pytest.mark.parametrize("moment", [".*.partial/stages", "bundle", "outputs/sweeps/.wide*"])
def test_an_archive_that_had_no_room_for_its_record_finishes_after_a_kill(used, monkeypatch, moment):
    before = contents(used.root.folder)
    with monkeypatch.context() as patch:
        patch.setattr(archives, "_saved_if_room", lambda *_: False)
        assert used.run_killed(*ARCHIVE, before=lambda _: any(used.folder.glob(moment)))
        used.run(*ARCHIVE)
    assert contents(used.root.folder) | contents(used.folder / "bundle") == before
    assert [*used.folder.glob(".*.partial"), *used.root.sweeps_folder.glob("*wide*")] == []
    assert used.catalog()["archive_bundle"] == str(used.folder / "bundle")


def test_a_launch_is_told_of_the_bundle_that_has_what_it_would_make(used, graph_of):
    used.run(*ARCHIVE)
    bundle = used.folder / "bundle"
    assert f"The sweep wide was archived in {bundle}." in used.run("plan", "+sweep=wide")
    notice, *_ = graph_of(None, "lr=2", "seed=0", name="deep").plan.notices
    assert notice.startswith(f"Results of train were archived in {bundle}.")
    assert graph_of(None, name="deep").plan.notices == []


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["wde"], "Did you mean wide?"),
        (["outputs/sweeps/wide"], "is a path"),
        (["wide", "--to", "sweeps"], "exists already"),
        (["wide", "--to", "train.sh"], "exists already"),
        (["wide", "--to", "outputs/sweeps/wide/old"], "the root's own files"),
        (["wide", "--to", "outputs/mine/old"], "the root's own files"),
    ],
)
def test_a_bad_archive_is_refused_and_moves_nothing(used, words, complaint):
    before = contents(used.root.folder)
    assert complaint in used.run("archive", *words, code=2)
    assert (contents(used.root.folder), used.root.archives.exists()) == (before, False)


def test_a_running_sweep_or_command_is_not_archived(used):
    with Lock.acquire(used.root.sweep("deep").lock):
        assert "is running" in used.run("archive", "deep", code=2)
    with Lock.acquire(used.root.result_lock(ResultId.parse(used.train("deep", lr=3).name))):
        assert "still at work" in used.run("archive", "deep", code=2)


def test_a_sweep_whose_slurm_job_waits_is_not_archived(used, monkeypatch):
    Submission("7", "deep").write(used.root.sweep("deep"))
    waiting = SimpleNamespace(name="deep", has_ended=False)
    monkeypatch.setattr("orchestrator.store.submissions.job_state", lambda *_: waiting)
    monkeypatch.setattr("orchestrator.store.submissions._answers", {})
    with pytest.raises(UsageError, match="Slurm job 7 will run deep"):
        archives.archive_sweeps(used.root, ["deep"], None, print)
    assert used.root.sweep("deep").segments()


def test_a_sweep_whose_folder_another_starts_from_leaves_only_together_with_it(used, project):
    project.sweep("stages: {model: {from: outputs/sweeps/deep/trials/lr-2/train}}")
    used.run("+sweep=s")
    assert "Archive both" in used.run("archive", "deep", code=2)
    used.run("archive", "deep", "s", "--to", "bundle")
    stand_in = Path(used.status("s", "--root", "bundle")["stages"][0]["path"])
    assert (stand_in / "weights").resolve(strict=True).is_relative_to(used.folder / "bundle")


def test_whoever_waited_for_a_lock_that_was_moved_away_takes_a_new_one(tmp_path):
    path, taken = tmp_path / "sweep/.lock", []
    waiter = threading.Thread(target=lambda: taken.append(Lock.acquire(path, patience=60)))
    with Lock.acquire(path):
        waiter.start()
        until(lambda: [file.path for file in psutil.Process().open_files()].count(str(path)) == 2)
        path.parent.rename(tmp_path / "archived")
    waiter.join()
    with taken[0]:
        assert is_held(path)
