import itertools
import json
import shutil
import threading

import psutil
import pytest

from orchestrator.store.coordination import Lock
from orchestrator.store.housekeeping import collect_garbage, launches_held_back
from orchestrator.store.layout import ResultId
from orchestrator.store.receipts import fence
from tests.orchestrator.harness import until


@pytest.fixture
def replaced(used):
    """The first generation of a forced stage, which no pin holds."""
    return used.train("wide", lr=1, seed=1).with_suffix("")


def collected(used, *flags):
    before = used.results()
    used.run("gc", "--yes", *flags)
    return before - used.results()


def test_gc_shows_and_then_deletes_what_was_replaced_and_nothing_else(used, replaced, graph_of):
    (used.root.results_folder / "notes").mkdir()
    (used.root.results_folder / "mine-0123456789abcdef").mkdir()
    before = used.results()
    shown = used.run("gc")
    assert used.results() == before
    assert "gc --yes" in shown
    assert "they are pinned" in shown
    assert f"{replaced.name}  made by wide/lr-1_seed-1 on " in shown

    gone = collected(used)
    assert sorted(path.name.split("-")[0] for path in gone) == ["best", "train"]
    assert replaced in gone
    assert all(path.name in shown for path in gone)
    assert used.train("wide", lr=1, seed=0).with_suffix("").is_dir()
    assert (used.train("deep", lr=3) / "checkpoint").exists()
    assert graph_of(None, name="wide").to_run() == []
    assert "Nothing to delete" in used.run("gc")


def test_taking_a_pin_away_frees_its_results(used):
    pinned = used.train("wide", lr=1, seed=0).with_suffix("")
    used.run("pin", "wide", "--remove")
    assert pinned in collected(used)


def test_a_damaged_list_of_pins_stops_gc(used):
    before = used.results()
    used.root.pins.write_text('{"pins": [')
    assert "pins.json is damaged" in used.run("gc", "--yes", code=2)
    assert used.results() == before


def test_narrowing_an_axis_frees_nothing_unless_asked(used):
    unfinished = used.train("deep", lr=3)
    used.run("+sweep=deep", "lr=2")
    assert "--dropped" in used.run("gc")
    assert unfinished not in collected(used)
    assert collected(used, "--dropped") == {unfinished}


def test_a_result_is_not_given_up_for_a_replacement_that_failed(used, replaced):
    event = {"event": "stage", "id": f"{replaced.name}.2", "entry": {"state": "failed"}}
    with used.root.sweep("wide").segment(2).journal.open("a") as journal:
        journal.write(json.dumps(event) + "\n")
    assert replaced not in collected(used)
    assert collected(used, "--dropped") == {replaced}


def test_a_real_result_is_not_given_up_for_that_of_a_smoke_run(used, replaced):
    header = used.root.sweep("wide").segment(2).header
    header.write_text(json.dumps(json.loads(header.read_text()) | {"budget": "smoke"}))
    assert collected(used) == set()
    assert replaced in collected(used, "--dropped")


@pytest.mark.parametrize(
    ("earlier", "later", "kept"),
    [
        ([], ["epochs=0"], True),
        (["cluster.cpus=1"], ["+epochs=0"], True),
        (["size=big"], ["size=big", "epochs=0"], True),
        (["epochs=3"], ["epochs=0"], True),
        ([], {"lr-1_seed-1": ["epochs=0"]}, True),
        ([], ["cluster.cpus=1", "root=outputs", "epochs=3"], False),
        (["epochs=0"], [], False),
        (["epochs=0"], ["epochs=1"], False),
    ],
)
def test_a_launch_with_more_overrides_replaces_nothing(used, replaced, earlier, later, kept):
    for number, overrides in enumerate([earlier, later], 1):
        path = used.root.sweep("wide").segment(number).header
        header = json.loads(path.read_text())
        header["recipe"]["amendments" if isinstance(overrides, dict) else "overrides"] = overrides
        header["recipe"]["files"]["sweep/wide"] += "\nepochs: 3\n"
        path.write_text(json.dumps(header))
    assert (replaced not in collected(used)) == kept
    collected(used, "--dropped")
    assert not replaced.exists()


@pytest.mark.parametrize("mishap", ["unmounted", "tidied away", "half copied"])
def test_a_sweep_that_cannot_be_read_stops_gc_and_archive(used, mishap):
    before, wide = used.results(), used.root.sweep("wide").folder
    if mishap == "unmounted":
        shutil.rmtree(wide)
        wide.symlink_to(used.folder / "disk/wide")
    elif mishap == "tidied away":
        (wide.parent / "old").mkdir()
        wide.rename(wide.parent / "old/wide")
    else:
        shutil.rmtree(wide / "segments")
    assert "cannot be read as a sweep" in used.run("gc", "--yes", code=2)
    assert "cannot be read as a sweep" in used.run("archive", "deep", code=2)
    assert used.results() == before


def test_a_pin_holds_the_result_that_a_from_link_led_to(used, project, replaced):
    (used.folder / "latest").symlink_to(replaced)
    project.sweep("stages: {model: {from: latest}}")
    used.run("+sweep=s")
    used.run("pin", "s")
    (used.folder / "latest").unlink()
    (used.folder / "latest").symlink_to(replaced.with_suffix(".2"))
    assert replaced not in collected(used)


def test_gc_promises_no_space_that_another_name_still_holds(used, replaced):
    (replaced / "model").write_bytes(bytes(2_000_000))
    (replaced / "twin").hardlink_to(replaced / "model")
    assert "2 folders (2.0 MB)" in used.run("gc")
    (used.folder / "best").hardlink_to(replaced / "model")
    assert "MB" not in used.run("gc", "--yes")


def test_outputs_and_from_folders_outlive_their_sweep_and_no_generation_returns(used, graph_of):
    newest = {seed: used.train("wide", lr=1, seed=seed) for seed in (0, 1)}
    shutil.rmtree(used.root.sweep("wide").folder)
    gone = collected(used)
    assert (used.root.folder / "exports/table").read_text() == "exported\n"
    assert (used.root.folder / "mine/weights").read_text() == "mine"
    assert {entry["experiment_id"].split("/")[0] for entry in used.catalog()["experiments"]} == {"deep"}
    # The pinned first generation stays, so the second must too, or a new launch would go back to the first.
    assert (newest[0] in gone, newest[1] in gone) == (False, True)
    bound = {node.bound.folder: node.finished for node in graph_of(None, name="wide").nodes.values()}
    assert (bound[newest[0]], bound[newest[1].with_suffix(".3")]) == (True, False)


@pytest.mark.parametrize("spelling", ["{result}", "{result}/part", "shortcut", "linking"])
def test_a_result_that_serves_as_a_from_folder_stays(used, project, replaced, spelling):
    (replaced / "part").mkdir()
    (used.folder / "shortcut").symlink_to(replaced)
    (used.folder / "linking").mkdir()
    (used.folder / "linking/weights").symlink_to(replaced / "weights")
    project.sweep(f"stages: {{model: {{from: '{spelling.format(result=replaced)}'}}}}")
    used.run("+sweep=s")
    assert replaced not in collected(used)


def test_a_result_that_a_stage_has_outputs_in_stays(used, replaced):
    (used.root.folder / "exports").rename(replaced / "exports")
    (used.root.folder / "exports").symlink_to(replaced / "exports")
    shutil.rmtree(used.root.sweep("wide").folder)
    assert replaced not in collected(used)


def test_a_fenced_folder_stays_while_the_next_generation_is_to_start_from_it(used):
    folder, sweep = used.train("deep", lr=3), used.root.sweep("deep")
    fence(used.root, ResultId.parse(folder.name))
    (sweep.trials / "lr-3/train").unlink()
    journal = sweep.segment(1).journal
    events = [json.loads(line) for line in journal.read_text().splitlines()]
    stage = next(e["id"] for e in events if e.get("entry", {}).get("result") == folder.name)
    entry = {"result": f"{folder.name}.2", "path": f"stages/{folder.name}.2"}
    journal.write_text(journal.read_text() + json.dumps({"event": "stage", "id": stage, "entry": entry}) + "\n")
    assert folder not in collected(used)
    shutil.copytree(folder, folder.with_suffix(".2"))
    assert collected(used) == {folder}


def test_what_a_running_sweep_may_reuse_and_what_a_command_holds_stay(used, replaced):
    with Lock.acquire(used.root.sweep("deep").lock):
        assert [path.name.split("-")[0] for path in collected(used)] == ["best"]
    with Lock.acquire(used.root.result_lock(ResultId.parse(replaced.name))):
        assert collected(used) == set()
    assert collected(used) == {replaced}


def test_gc_waits_for_a_launch_that_has_not_yet_written_down_what_it_found(used, replaced):
    said = []
    collector = threading.Thread(target=collect_garbage, args=(used.root, said.append), kwargs={"dropped": False})
    with Lock.acquire(used.root.sweep("new").lock) as lock:
        lock.write_note({"starting": True})
        collector.start()
        assert until(lambda: said) == ["Waiting until new has started."]
        assert replaced.exists()
    collector.join()
    assert not replaced.exists()


def test_a_launch_looks_for_no_result_while_results_are_being_removed(used, project):
    with launches_held_back(used.root, print):
        launch = project.start("+sweep=deep", "lr=2")
        process, lock = psutil.Process(launch.process.pid), str(used.root.removal_lock)
        until(lambda: launch.process.poll() is not None or lock in [file.path for file in process.open_files()])
        assert (launch.process.poll(), launch.output) == (None, "")
    assert "0 to run" in launch.expect(0)


def test_gc_follows_no_link_and_deletes_read_only_folders(used, replaced, tmp_path):
    precious = tmp_path / "precious"
    precious.mkdir()
    (precious / "file").touch()
    (replaced / "inner").mkdir()
    (replaced / "inner/link").symlink_to(precious)
    (replaced / "inner").chmod(0)
    pinned = used.train("wide", lr=1, seed=0).with_suffix("")
    used.run("pin", "wide", "--remove")
    pinned.rename(precious / "moved")
    pinned.symlink_to(precious / "moved")
    assert {replaced, pinned} <= collected(used)
    assert (precious / "file").exists()
    assert (precious / "moved/weights").exists()

    used.root.results_folder.rename(tmp_path / "elsewhere")
    used.root.results_folder.symlink_to(tmp_path / "elsewhere")
    assert "is a link" in used.run("gc", "--yes", code=2)


def test_gc_killed_at_any_step_leaves_no_half_result_and_finishes_next_time(used):
    def listing():
        return {folder: sorted(folder.iterdir()) for folder in used.root.results_folder.glob("[!.]*")}

    whole = listing()
    collected(used)
    left = used.results()
    for step in itertools.count():
        used.restore()
        steps = itertools.count()
        if not used.run_killed("gc", "--yes", before=lambda e: e != "os.mkdir" and next(steps) == step):  # noqa: B023
            break
        assert all(whole[folder] == files for folder, files in listing().items())
        used.run("gc", "--yes")
        assert used.results() == left
    assert step > 5


def test_gc_in_a_folder_that_is_no_root_makes_nothing(used):
    assert "Is --root right?" in used.run("gc", "--yes", "--root", "typo", code=2)
    assert not (used.folder / "typo").exists()
