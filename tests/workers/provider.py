"""An OpenAI-compatible endpoint on loopback that does what a test tells it to."""

import json
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from workers.envs.router.settings import Worker

HANG, TRICKLE = "hang", "trickle"


def completion(content, usage=(100, 10)):
    body = {"choices": [{"message": {"role": "assistant", "content": content}}]}
    names = ("prompt_tokens", "completion_tokens", "total_tokens")
    return 200, body | ({"usage": dict(zip(names, usage, strict=False))} if usage else {})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, request = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        seen = {"key": self.headers["Authorization"], "headers": str(self.headers), "at": time.monotonic()}
        server.requests.append(request | seen)
        outcome = server.script.pop(0) if server.script else server.otherwise(request)
        if outcome == HANG:
            server.closing.wait()
        elif outcome == TRICKLE:
            self.send_response(200)
            self.end_headers()
            with suppress(OSError):
                while not server.closing.wait(0.02):
                    self.wfile.write(b" ")
        else:
            status, body, *headers = outcome
            self.send_response(status)
            for header in (("Content-Type", "application/json"), *headers):
                self.send_header(*header)
            self.end_headers()
            with suppress(OSError):
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def log_message(self, *_):
        pass


class Provider(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.script, self.requests, self.closing = [], [], threading.Event()
        self.otherwise = lambda request: completion("Answer: 4")

    def worker(self, **changes):
        url = f"http://127.0.0.1:{self.server_port}/v1"
        return Worker(**{"model": "m", "provider": "p", "base_url": url, "price_in": 2, "price_out": 10} | changes)


@contextmanager
def running_provider():
    with Provider() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
