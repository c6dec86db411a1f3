"""The real `datasets` library, on a local folder and on a loopback stand-in for the Hub."""

import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from workers.stage.files import read_jsonl, read_result

COMMIT = "c0ffee" * 6 + "abcd"
CONFIGS = [{"config_name": "main", "data_files": [{"split": "extra", "path": "extra.jsonl"}]}]
FILES = {
    "README.md": f"---\n{json.dumps({'configs': CONFIGS})}\n---\n",
    "extra.jsonl": "".join(json.dumps({"question": f"{n} + 1?", "answer": f"{n + 1}"}) + "\n" for n in range(5)),
}
BOOTSTRAP = """
import os, runpy, sys

def stay_on_loopback(event, args):
    if event == "socket.getaddrinfo" and args[0] != "127.0.0.1":
        print("looked up", args[0], file=sys.stderr)
        os._exit(3)

sys.addaudithook(stay_on_loopback)
runpy.run_module("workers.bootstrap", run_name="__main__")
assert "torch" not in sys.modules
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, body, commit = urlsplit(self.path).path, None, self.server.commit
        listing = [{"type": "file", "path": name, "size": len(text), "oid": "0" * 40} for name, text in FILES.items()]
        status, headers = 404, {"X-Error-Code": "EntryNotFound"}
        if self.server.refusal and self.server.refused in path:
            status, headers = self.server.refusal
        elif path.startswith(f"/datasets/acme/sums/resolve/{commit}/"):
            body = FILES.get(path.rpartition("/")[2])
        elif path == f"/api/datasets/acme/sums/tree/{commit}":
            body = json.dumps(listing)
        elif path in (f"/api/datasets/acme/sums{end}" for end in ("", "/revision/v1", f"/revision/{commit}")):
            body = json.dumps({"id": "acme/sums", "sha": commit, "siblings": [{"rfilename": name} for name in FILES]})
        if body is not None:
            status, headers = 200, {"ETag": f'"{len(body)}"'}
        self.send_response(status)
        for name, value in (headers | {"X-Repo-Commit": commit, "Content-Length": str(len(body or ""))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write((body or "").encode())

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commit, server.refusal, server.refused = COMMIT, None, "/"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def bootstrap(hub, tmp_path):
    def bootstrap(source):
        env = {name: value for name, value in os.environ.items() if not re.match("(?i)HF_|.*_PROXY", name)}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path / "cache")}
        env |= {"HF_HUB_DISABLE_TELEMETRY": "1"}
        argv = [sys.executable, "-c", BOOTSTRAP, "--output-dir", tmp_path / "out", "--train", json.dumps(source)]
        return subprocess.run(argv, env=env, capture_output=True, text=True)

    return bootstrap


def answers(tmp_path):
    return [row["answer"] for row in read_jsonl(tmp_path / "out" / "train-0.jsonl")]


def test_a_data_set_is_read_at_its_revision_and_later_from_the_cache(bootstrap, hub, tmp_path):
    source = {"hub": "acme/sums", "config": "main", "split": "extra"}
    done = bootstrap({**source, "revision": "v1"})
    assert done.returncode == 0, done.stderr
    assert answers(tmp_path) == ["1", "2", "3", "4", "5"]
    assert read_result(tmp_path / "out")["sources"][0]["revision"] == COMMIT

    hub.refusal = 403, {}
    done = bootstrap({**source, "rows": 2})
    assert "reading the copy in the local cache" in done.stdout
    assert answers(tmp_path) == ["1", "2"]
    assert read_result(tmp_path / "out")["sources"][0]["revision"] == COMMIT


def test_a_cached_copy_of_another_commit_never_stands_in(bootstrap, hub):
    source = {"hub": "acme/sums", "config": "main", "split": "extra"}
    assert bootstrap(source).returncode == 0
    hub.commit, hub.refused = "d" * 40, "/resolve/"
    hub.refusal = 403, {"X-Error-Message": "The storage quota is used up"}
    done = bootstrap(source)
    assert (done.returncode, "quota is used up" in done.stderr) == (1, True), done.stderr

    hub.refusal, hub.refused = (503, {}), "/"
    done = bootstrap(source | {"revision": hub.commit})
    assert (done.returncode, "503" in done.stderr, f"not of the commit {hub.commit}" in done.stderr) == (1, True, True)


@pytest.mark.parametrize(
    ("status", "code", "said", "advice"),
    [
        (401, "", "Invalid username or password.", "does not exist on the Hub, or it is private"),
        (403, "GatedRepo", "Accept the terms first", "it is gated"),
        (404, "RevisionNotFound", "Invalid rev id", "no branch, tag or commit v9"),
        (401, "", "Invalid credentials in Authorization header", "does not accept the token"),
    ],
)
def test_a_refusal_gives_its_own_cause_and_is_not_called_an_outage(bootstrap, hub, status, code, said, advice):
    hub.refusal = status, {"X-Error-Code": code, "X-Error-Message": said}
    done = bootstrap({"hub": "acme/sums", "revision": "v9"})
    assert (done.returncode, advice in done.stderr, said in done.stderr) == (1, True, True), done.stderr
    assert "Ways out" not in done.stderr


def test_a_refused_download_names_the_ways_out(bootstrap, hub):
    hub.refusal = 403, {}
    done = bootstrap({"hub": "acme/sums"})
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert all(way in done.stderr for way in ("403", "task.train=", "budget=rehearsal", "+sweep=quickstart"))


def test_a_folder_is_streamed_with_class_labels_as_their_names(bootstrap, tmp_path):
    import pyarrow.parquet

    features = {"text": {"dtype": "string", "_type": "Value"}, "label": {"names": ["no", "yes"], "_type": "ClassLabel"}}
    table = pyarrow.table({"text": ["a", "b", "c"], "label": [1, 0, 1]})
    (tmp_path / "set").mkdir()
    table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    pyarrow.parquet.write_table(table, tmp_path / "set" / "train.parquet")
    done = bootstrap({"hub": str(tmp_path / "set"), "rows": 2, "prompt": "text", "answer": "label"})
    assert done.returncode == 0, done.stderr
    assert answers(tmp_path) == ["yes", "no"]
