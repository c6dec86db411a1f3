"""Replaces every built-in command in `shared_engine`: a stage sleeps, and the engine only says that it is ready."""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

# Training is the longest by far, as it is on a GPU.
SECONDS = {"rl": 8.0, "sft": 1.0, "serve": 1.0}
OTHER_SECONDS = 0.1


class _Health(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response(200 if self.path == "/health" else 404)
        self.end_headers()


def main() -> None:
    command, flags = Path(__file__).stem, dict(pairwise(sys.argv))
    time.sleep(SECONDS.get(command, OTHER_SECONDS))
    if command == "serve":
        ThreadingHTTPServer(("127.0.0.1", int(flags["--port"])), _Health).serve_forever()
    result = {"validation_accuracy": 0.5, "improved": True, "anti_hacking_passed": True}
    Path(flags["--output-dir"], "result.json").write_text(json.dumps(result), encoding="utf-8")
    if "--target" in flags:
        Path(flags["--target"]).mkdir(parents=True, exist_ok=True)
        Path(flags["--target"], "README.md").write_text("Published.", encoding="utf-8")


if __name__ == "__main__":
    main()
