"""`sweep.notify`, against a server of our own."""

import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.hidden_urls import NAME, hidden_in_file, hidden_in_override, hidden_url

SECRET = "s3same"
URL = f"json://127.0.0.1:9/{SECRET}"
SWEEP = """
x: 0
sweep:
  metric: train.score
  params: {x: [1, 2]}
  # notify: URL/commented
  notify: [URL/file, "${oc.env:HOOK}", URL/refused]
stages:
  train:
    cmd: [bash, train.sh, "${x}", "${out:}"]
    retries: 1
"""
TRAIN = """
ran "$ORCHESTRATOR_RUN_NAME|$ORCHESTRATOR_PARAMS|$WANDB_RUN_GROUP|$MLFLOW_TAGS"
[ "$1" = 1 ] || [ -e mended ] || { echo "ValueError: @everyone, x is too large" >&2; exit 1; }
echo "{\\"score\\": $1}" > "$2/result.json"
"""


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.heard.setdefault(self.path.rpartition("/")[2], []).append(message)
            self.send_response(403 if self.path.endswith("refused") else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.heard, server.url = {}, f"json://127.0.0.1:{server.server_port}/{SECRET}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_failure_and_the_end_are_told_and_no_url_is_stored_or_shown(project, server, tmp_path):
    pytest.importorskip("apprise")
    project.env |= {"XDG_STATE_HOME": str(tmp_path / "state"), "HOOK": f"{server.url}/variable", "no_proxy": "*"}
    project.write("train.sh", TRAIN)
    project.sweep(SWEEP.replace("URL", server.url))
    output = project.run("+sweep=s", code=1)
    assert server.heard.keys() == {"file", "variable", "refused"}
    assert len(project.rows("train")) == 3
    end, failure = sorted(server.heard["file"], key=lambda message: message["title"])
    assert (failure["title"], failure["type"], end["title"]) == ("s: train [x-2] failed", "failure", "s failed")
    assert "@\u200beveryone, x is too large" in failure["message"]
    assert all(part in end["message"] for part in ("Best: x-1, with train.score 1.", "Failed: train [x-2]", "rerun s"))
    assert output.count("a message could not be sent") == 1

    name, params, group, tags = project.ran()[0].split("|")
    assert (name, json.loads(params), group) == ("train [x-1]", {"x": 1}, "s")
    assert json.loads(tags) == {"sweep": "s", "stage": "train", "run": name, "trial.x": "1"}

    elsewhere = project.run("rerun", "s", code=2, env={"XDG_STATE_HOME": str(tmp_path / "another-user")})
    assert "Give it again, with sweep.notify=URL" in elsewhere
    project.write("mended", "")
    output += elsewhere + project.run("rerun", "s", f"sweep.notify=[{server.url}/typed,{server.url}/refused]")
    assert [(message["title"], message["type"]) for message in server.heard["typed"]] == [("s finished", "success")]
    assert project.manifest()["status"] == "ok"

    stored = {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}
    assert {"report.html", "status.json"} <= {path.name for path in stored}
    assert [path for path, content in stored.items() if SECRET.encode() in content] == []
    assert SECRET not in output
    assert {path.stat().st_mode & 0o777 for path in (tmp_path / "state").rglob("hidden-*")} == {0o600}


@pytest.mark.parametrize(
    "text",
    [
        f"sweep: {{notify: '{URL}'}}",
        f"sweep:\n  notify:\n    - {URL}\n  goal: min",
        f"sweep:\n  notify: >-\n    {URL}\n  goal: min",
        f"hook: &hook {URL}\nsweep: {{notify: *hook}}",
    ],
)
def test_a_url_in_a_file_gives_way_to_a_name_and_the_lines_keep_their_numbers(text):
    hidden = hidden_in_file(text)
    assert SECRET not in hidden
    assert (hidden_url(NAME.search(hidden)[0]), hidden.count("\n")) == (URL, text.count("\n"))
    assert hidden_in_file(hidden) == hidden


def test_a_url_is_blanked_in_a_comment_and_a_broken_file_but_not_in_a_command():
    assert SECRET not in hidden_in_file(f"sweep:\n  # notify:\n  #   - {URL}\n  goal: min")
    assert SECRET not in hidden_in_file(f"sweep:\n  notify: [{URL}\n")
    for text in (f"cmd: 'echo # notify: {URL}'", "sweep: {notify: '${oc.env:HOOK}'}"):
        assert hidden_in_file(text) == text


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (f"nosuch://{SECRET}", "Apprise cannot use this URL"),
        ("${oc.env:UNSET_HOOK}", "UNSET_HOOK is not set"),
        ("${hook}", "cannot refer to other settings"),
        (f"[{URL},{SECRET}]", "URL 2: Apprise cannot use"),
    ],
)
def test_what_cannot_be_sent_to_is_refused_without_quoting_it(graph_of, given, message, capfd):
    pytest.importorskip("apprise")
    with pytest.raises(UsageError, match=message) as refusal:
        graph_of("hook: x\nstages: {a: {cmd: [echo, '${hook}']}}", hidden_in_override(f"sweep.notify={given}"))
    assert SECRET not in str(refusal.value) + "".join(capfd.readouterr())


def test_only_a_sweep_that_notifies_needs_apprise_and_no_key_depends_on_it(graph_of, monkeypatch):
    pytest.importorskip("apprise")
    text, notify = "stages: {a: {cmd: [echo]}}", hidden_in_override(f"sweep.notify={URL}")
    with_messages = graph_of(text, notify)
    monkeypatch.setitem(sys.modules, "apprise", None)
    without = graph_of(text, "sweep.notify=${oc.env:UNSET_HOOK,null}")
    assert [n.bound.result for n in without.all_nodes()] == [n.bound.result for n in with_messages.all_nodes()]
    with pytest.raises(UsageError, match=r"pip install '\.\[notify\]'"):
        graph_of(text, notify)
