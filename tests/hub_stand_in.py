"""The part of the Hugging Face Hub that an upload talks to, on loopback."""

import base64
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.paths.append(self.path)
        status, answer = (403, {"error": "read-only token"}) if hub.refuses else self.answer(hub, body)
        content = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_GET

    def answer(self, hub, body):
        if self.path == "/api/repos/create":
            asked = json.loads(body)
            exists = hub.private is not None
            hub.private = hub.private if exists else asked.get("private") or asked.get("visibility") == "private"
            return 409 if exists else 200, {"url": f"{hub.url}/{asked['organization']}/{asked['name']}"}
        if self.path == "/api/validate-yaml":
            return 200, {}
        if "/preupload/" in self.path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in json.loads(body)["files"]
            }
            return 200, {"files": [{"path": p, "uploadMode": mode, "shouldIgnore": False} for p, mode in modes.items()]}
        if self.path.endswith("/objects/batch"):
            blobs = json.loads(body)["objects"]
            return 200, {
                "objects": [b | {"actions": {"upload": {"href": f"{hub.url}/blobs/{b['oid']}"}}} for b in blobs]
            }
        if self.path.startswith("/blobs/"):
            hub.blobs[self.path.removeprefix("/blobs/")] = body
            return 200, {}
        if "/commit/" in self.path:
            for line in map(json.loads, body.splitlines()):
                if line["key"] == "deletedFile":
                    del hub.files[line["value"]["path"]]
                elif "path" in (file := line["value"]):
                    hub.files[file["path"]] = (
                        hub.blobs[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                    )
            return 200, {"commitOid": COMMIT, "commitUrl": f"{hub.url}/me/model/commit/{COMMIT}"}
        return (200, {"id": "me/model", "private": hub.private}) if self.path == "/api/models/me/model" else (404, {})

    def log_message(self, *_):
        pass


@contextmanager
def running_hub(home):
    """It holds one repository, me/model. A process with its `env` talks to nothing else."""
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    hub.url = f"http://127.0.0.1:{hub.server_port}"
    hub.paths, hub.files, hub.blobs, hub.private, hub.refuses = [], {}, {}, None, False
    hub.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_TOKEN": "stand-in", "HF_HUB_OFFLINE": "0"}
    hub.env |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    hub.env |= {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield hub
    finally:
        hub.shutdown()
        hub.server_close()
