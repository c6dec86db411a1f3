import json
import shutil

import pytest


def lines_of(journal):
    return journal.read_bytes().splitlines(keepends=True)


JOURNAL_MISHAPS = {
    "missing": lambda journal: journal.unlink(),
    "emptied": lambda journal: journal.write_bytes(b""),
    "halved": lambda journal: journal.write_bytes(journal.read_bytes()[: journal.stat().st_size // 2]),
    "first line": lambda journal: journal.write_bytes(lines_of(journal)[0]),
    "last lines": lambda journal: journal.write_bytes(b"".join(lines_of(journal)[-2:])),
    "zeros": lambda journal: journal.write_bytes(bytes(900) + journal.read_bytes()[900:]),
    "not events": lambda journal: journal.write_bytes(b"[1]\n7\n{}\n" + journal.read_bytes()),
}


def assert_nothing_is_removed(used, words):
    before = used.results()
    for command in (["gc"], ["gc", "--yes"], ["gc", "--yes", "--dropped"], ["archive", "wide"], ["archive", "deep"]):
        assert words in used.run(*command, code=2)
    assert used.results() == before


@pytest.mark.parametrize("mishap", JOURNAL_MISHAPS)
def test_a_damaged_journal_of_an_earlier_launch_is_named_and_costs_no_result(used, graph_of, mishap):
    journal = used.root.sweep("wide").segment(1).journal
    JOURNAL_MISHAPS[mishap](journal)
    assert_nothing_is_removed(used, str(journal))
    assert str(journal) in used.status("wide")["notices"][0]
    used.run("results", "wide")
    assert str(journal) in used.errors
    graph = graph_of(None, name="wide")
    assert (graph.to_run(), str(journal) in graph.plan.notices[0]) == ([], True)


@pytest.mark.parametrize("mishap", JOURNAL_MISHAPS)
@pytest.mark.parametrize(("name", "segment"), [("deep", 1), ("wide", 2)])
def test_receipts_tell_how_the_trials_of_a_damaged_journal_ended(used, mishap, name, segment):
    trials = used.status(name)["trials"]
    JOURNAL_MISHAPS[mishap](used.root.sweep(name).segment(segment).journal)
    used.root.sweep(name).manifest.unlink()
    manifest = used.status(name)
    assert (manifest["trials"], "journal.jsonl" in manifest["notices"][-1]) == (trials, True)


def test_a_cut_is_seen_in_a_launch_that_ran_nothing_and_the_way_out_works(used):
    used.run("+sweep=wide")
    segment = used.root.sweep("wide").segment(3)
    whole = lines_of(segment.journal)
    segment.journal.write_bytes(b"".join(whole[:6]))
    assert "journal.jsonl is cut short" in used.run("status", "wide")
    assert "journal.jsonl is cut short" in used.run("+sweep=wide")
    shutil.move(segment.folder, used.folder)
    used.run("gc", "--yes")
    assert "0 to run" in used.run("+sweep=wide")


@pytest.mark.parametrize("segment", [1, 2])
def test_a_torn_last_line_is_no_damage(used, segment):
    journal = used.root.sweep("wide").segment(segment).journal
    journal.write_bytes(journal.read_bytes()[:-9])
    assert used.status("wide")["notices"] == []
    assert "Deleted 2 folders" in used.run("gc", "--yes")


@pytest.mark.parametrize("text", [None, "", "{}", '{"schema_version": "one"}'])
def test_a_lost_header_does_not_hide_its_launch(used, text):
    header = used.root.sweep("wide").segment(2).header
    header.unlink() if text is None else header.write_text(text)
    assert_nothing_is_removed(used, str(header))
    assert str(header) in used.run("+sweep=wide", code=2)


def test_a_launch_that_died_before_its_header_is_no_damage(used):
    sweep = used.root.sweep("wide")
    sweep.segment(3).attempts.mkdir(parents=True)
    sweep.segment(3).journal.write_bytes(lines_of(sweep.segment(1).journal)[0])
    assert "Deleted 2 folders" in used.run("gc", "--yes")


@pytest.mark.parametrize("text", [None, "", "{}"])
def test_a_damaged_receipt_is_named_until_its_result_is_given_up(used, text):
    used.run("+sweep=wide")
    folder = used.train("wide", lr=2, seed=0)
    receipt = used.root.receipts_folder / f"{folder.name}.json"
    receipt.unlink() if text is None else receipt.write_text(text)
    assert_nothing_is_removed(used, str(receipt))
    assert str(receipt) in used.status("wide")["notices"][0]
    assert str(receipt) in used.run("plan", "+sweep=wide")
    shutil.rmtree(folder)
    used.run("gc", "--yes")


@pytest.mark.parametrize("change", [{"paths": "stages/x"}, {"sweep": None}])
def test_a_pin_of_the_wrong_shape_is_damage(used, change):
    used.root.pins.write_text(json.dumps({"pins": [json.loads(used.root.pins.read_text())["pins"][0] | change]}))
    assert_nothing_is_removed(used, "pins.json is damaged")
