"""`report --follow`, on a sweep that is really running."""

import http.client
import json
import re
import shutil
import signal
import threading
from pathlib import Path

import pytest

from orchestrator.cli.main import build_parser
from orchestrator.cli.report import report as report_verb
from orchestrator.errors import UsageError
from orchestrator.report.files import read_file
from orchestrator.report.server import LiveReport, ReportServer
from tests.orchestrator.harness import until

# Curves come from a Trainer's state. The best trial, and one that fails, wait for the test.
TRAIN = """
    out=$1 a=$2 b=$3
    state() { echo '{"global_step": '$1', "log_history": ['"$2"']}' > $out/trainer_state.json; }
    rows='{"step": 1, "loss": 9}, {"step": 2, "loss": '$a$b'}'
    state 2 "$rows"
    if [ $a = 3 ]; then hold last$b; state 3 "$rows"', {"step": 3, "loss": 1}'; fi
    [ $a$b != 31 ] || exit 1
    echo '{"score": '$a$b'}' > $out/result.json
"""
SWEEP = """
    a: 1
    b: 1
    sweep: {params: {a: [1, 2, 3], b: [1, 2]}, metric: train.score}
    stages:
      train: {cmd: [bash, train.sh, "${out:}", "${a}", "${b}"], resources: {cpus: 0.25}}
"""
TOP_OF_CURVES = "document.querySelector('#curves').getBoundingClientRect().top"


@pytest.mark.slow
def test_the_page_follows_a_running_sweep_and_keeps_the_readers_place(project, show):
    project.write("train.sh", TRAIN)
    project.sweep(SWEEP)
    sweep = project.start("+sweep=s")
    project.wait_held("last1", "last2")
    until(lambda: len(project.manifest().get("completed_run_ids", ())) == 4)
    server = project.start("report", "s", "--follow")
    shown = show(until(lambda: re.search(r"http://127\.0\.0\.1:\d+/", server.output))[0])
    page = shown.page
    assert "running" in shown.text("h1")
    assert shown.lines() == {"a-1_b-1", "a-1_b-2", "a-2_b-1", "a-2_b-2"}

    page.click("#ranking th:nth-child(3)")
    page.locator("#ranking tr:has-text('a-1_b-1') .light").uncheck()
    page.click("#timeline summary")
    shown.drag(".parallel", (1, 0.7), (1, 1.04))
    until(lambda: shown.lines() == {"a-1_b-2", "a-2_b-2"})
    shown.drag("#curves", (1.2, 15), (1.8, 25))
    zoom = shown.chart("#curves").evaluate("chart => chart.layout.xaxis.range")
    assert zoom == pytest.approx([1.2, 1.8], abs=0.02)
    page.fill("[name=metric]", "los")
    page.evaluate(f"scrollBy(0, {TOP_OF_CURVES} - 60); window.isTheSamePage = true")
    scrolled = page.evaluate("scrollY")

    page.evaluate("getSelection().selectAllChildren(document.querySelector('h1'))")
    project.release("last1", "last2")
    sweep.expect(1)
    page.wait_for_selector("#live:has-text('Paused')")
    assert "running" in page.evaluate("String(getSelection())")
    page.evaluate("getSelection().removeAllRanges()")
    page.focus("[name=metric]")
    page.wait_for_selector("h1 .badge:text-is('failed')")

    assert [row[1] for row in shown.rows("#ranking")] == "a-1_b-1 a-1_b-2 a-2_b-1 a-2_b-2 a-3_b-2 a-3_b-1".split()  # noqa: SIM905
    assert page.locator("#ranking .light").evaluate_all("all => all.map(box => box.checked)") == [False] + [True] * 5
    assert shown.lines() == {"a-1_b-2", "a-2_b-2", "a-3_b-2"}
    assert {trace.get("name"): trace["y"] for trace in shown.traces("#curves")}["a-3_b-2"] == [9, 32, 1]
    assert shown.chart("#curves").evaluate("chart => chart.layout.xaxis.range") == zoom
    assert page.locator("#timeline details[open]").count() == 1
    assert page.evaluate("[document.activeElement.value, window.isTheSamePage]") == ["los", True]
    assert "a moved train.score by 20" in shown.text(".findings")
    # The failure has added a section above the reader.
    assert page.evaluate(TOP_OF_CURVES) == pytest.approx(60, abs=2)
    assert page.evaluate("scrollY") > scrolled + 100

    shown.chart(".parallel").locator(".nsewdrag").dblclick(position={"x": 5, "y": 100}, force=True)
    until(lambda: len(shown.lines()) == 5)
    shown.drag(".parallel", (2, 0), (2, 0))
    page.wait_for_selector("#ranking tr:has-text('a-1_b-1') .light:checked")
    server.process.send_signal(signal.SIGINT)
    assert len(server.expect(0).splitlines()) == 1
    page.wait_for_selector("#live:has-text('Not following')")


@pytest.fixture
def served(tmp_path):
    (path := tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 7}\n')
    with ReportServer(LiveReport(lambda: [path]), 0) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def get(server, path="/", **headers):
    connection = http.client.HTTPConnection(*server.server_address)
    try:
        connection.request("GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        answer = connection.getresponse()
        return answer.status, answer.read().decode(), answer.getheader("ETag")
    finally:
        connection.close()


def test_only_the_report_is_served_and_only_under_loopback_names(served, tmp_path):
    assert served.server_address[0] == "127.0.0.1"
    for host in ("localhost", "localhost:9000", "127.0.0.1:1", "[::1]:80"):
        assert get(served, "/content", Host=host)[0] == 200
    for host in ("", "x.invalid", "localhost.x.invalid", "127.0.0.1.x.invalid:80", "localhost:80@x.invalid"):
        assert [get(served, path, Host=host)[0] for path in ("/", "/content")] == [403, 403]
    for path in ("/metrics.jsonl", "/../metrics.jsonl", str(tmp_path / "metrics.jsonl")):
        assert get(served, path)[0] == 404


def test_content_is_sent_only_when_it_has_changed_and_a_lost_source_is_named(served, tmp_path):
    version = get(served, "/content")[2]
    assert get(served, "/content", If_None_Match=version)[:2] == (304, "")
    (tmp_path / "metrics.jsonl").unlink()
    until(lambda: "metrics.jsonl cannot be read" in get(served, "/content")[1])
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "loss": 54321}\n')
    assert "54321" in get(served, "/content", If_None_Match=version)[1]


def test_flags_that_cannot_be_honoured_are_refused(served, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "store/format_1/outputs", tmp_path / "outputs", symlinks=True)
    for words, error in {
        "old --port 8000": "Add --follow",
        "old --follow --output a.html": "writes no file",
        "old --follow --port 70000": "no port",
        f"old --follow --port {served.server_address[1]}": "already in use",
        "odl --follow": "Did you mean old",
    }.items():
        with pytest.raises(UsageError, match=error):
            report_verb(build_parser("report").parse_args([*words.split(), "--root", str(tmp_path / "outputs")]))


def test_a_trainers_state_can_be_given_as_a_file(tmp_path):
    history = [{"step": 1, "loss": 3}, {"step": 1, "eval_loss": 4}]
    (path := tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 1, "log_history": history}))
    assert read_file(path) == {"metrics": [{"step": 1, "loss": 3, "eval_loss": 4}]}
