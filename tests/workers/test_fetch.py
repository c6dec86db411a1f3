"""fetch, against a stand-in for the Hub on loopback."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from safetensors.numpy import save_file

from workers import fetch
from workers.models.artifact import find_base
from workers.stage.errors import StageError
from workers.stage.files import read_result

COMMIT = "a" * 40
NEEDED = {
    "config.json": "{}",
    "tokenizer.json": "{ }",
    "model.safetensors.index.json": json.dumps({"weight_map": {"x": "part-1.safetensors", "y": "part-2.safetensors"}}),
    "part-1.safetensors": "one",
    "part-2.safetensors": "two",
}
FILES = NEEDED | {"pytorch_model.bin": "again", "consolidated.safetensors": "and again", "onnx/model.onnx": "more"}


def _oid(text):
    return hashlib.sha1(text.encode()).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.paths.append(self.path)
        if self.path.startswith(f"/api/models/maker/model/tree/{COMMIT}"):
            body = json.dumps(
                [{"type": "file", "path": n, "size": len(FILES[n]), "oid": _oid(FILES[n])} for n in FILES]
            )
        elif self.path.startswith("/api/models/maker/model"):
            body = json.dumps({"id": "maker/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in FILES]})
        else:
            body = FILES.get(self.path.removeprefix(f"/maker/model/resolve/{COMMIT}/"))
        self.send_response(200 if body else 403)
        content = (body or "").encode()
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", _oid(body or ""))
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return content

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.paths = []
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "cache")}
    env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    server.python = lambda *words, **more: subprocess.run(
        [sys.executable, *map(str, words)], env=env | more, capture_output=True, text=True
    )
    yield server
    server.shutdown()
    server.server_close()


def test_only_the_needed_files_are_downloaded_and_later_stages_ask_for_nothing(hub, tmp_path):
    command = ["-m", "workers.fetch", "--id", "maker/model", "--output-dir", tmp_path / "out"]
    done = hub.python("-X", "importtime", *command)
    assert done.returncode == 0, done.stderr[-2000:]
    assert "| torch\n" not in done.stderr.replace("  ", "")
    assert read_result(tmp_path / "out")["revision"] == COMMIT
    assert {path.rpartition("/")[2] for path in hub.paths if "/resolve/" in path} == set(NEEDED)

    find = "import sys; from workers.models.artifact import *; print(find_base(Path(sys.argv[1])).folder)"
    moved = shutil.move(tmp_path / "out", tmp_path / "moved")
    hub.paths.clear()
    assert hub.python("-c", find, moved).stdout.strip().endswith(f"snapshots/{COMMIT}")
    assert hub.paths == []
    assert "using the cached commit" in hub.python(*command, HF_HUB_OFFLINE="1").stdout

    shutil.rmtree(tmp_path / "cache")
    assert hub.python("-c", find, moved).stdout.strip().endswith(f"snapshots/{COMMIT}")


def test_a_refused_download_names_the_ways_out(hub, tmp_path):
    done = hub.python("-m", "workers.fetch", "--id", "maker/gated", "--output-dir", tmp_path)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    for words in ("maker/gated", "403", "local folder", "budget=rehearsal", "+sweep=quickstart"):
        assert words in done.stderr


@pytest.fixture
def local(tmp_path):
    (tmp_path / "local").mkdir()
    for name, text in NEEDED.items():
        (tmp_path / "local" / name).write_text(text)
    return tmp_path / "local"


def test_a_local_folder_is_fixed_as_it_was(local, tmp_path):
    fetch.run(fetch.Settings(id=str(local), output_dir=tmp_path / "out"))
    shutil.rmtree(local)
    folder = find_base(shutil.move(tmp_path / "out", tmp_path / "moved")).folder
    assert {path.name: path.read_text() for path in folder.iterdir()} == NEEDED


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "part-2.safetensors"])
def test_an_incomplete_folder_is_refused(local, name, tmp_path):
    (local / name).unlink()
    with pytest.raises(StageError, match=f"has no {name.partition('.')[0]}"):
        fetch.run(fetch.Settings(id=str(local), output_dir=tmp_path / "out"))


def test_a_mistyped_folder_is_not_looked_for_on_the_hub(tmp_path):
    with pytest.raises(StageError, match="neither a folder nor a Hub id"):
        fetch.run(fetch.Settings(id="./no/such/folder", output_dir=tmp_path))


def test_the_result_has_the_number_of_parameters(tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / "model" / name).write_text("{}")
    save_file({"a": np.zeros((2, 5)), "b": np.zeros(3)}, tmp_path / "model/model.safetensors")
    fetch.run(fetch.Settings(id=str(tmp_path / "model"), output_dir=tmp_path / "out"))
    assert read_result(tmp_path / "out")["parameters"] == 13
