"""The client of a vLLM server, against a fake one on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from workers.sampling.vllm_server import Server
from workers.stage.errors import StageError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply({"data": [{"id": "base"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.reply({"choices": [{"token_ids": body["prompt"][::-1], "logprobs": {"token_logprobs": [-0.5]}}]})

    def reply(self, answer):
        has_key = self.headers["Authorization"] == "Bearer right"
        self.send_response(200 if has_key else 401)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode() if has_key else b"Unauthorized")

    def log_message(self, *_):
        pass


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_replies_come_in_the_order_of_the_prompts(url, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    server = Server(url, "owner", 8, None)
    server.start()
    assert server.sample([[1, 2], [3, 4]], [{}, {}]) == [([2, 1], [-0.5]), ([4, 3], [-0.5])]
    server.close()


@pytest.mark.parametrize(("scheme", "cause"), [("http://", "401 Unauthorized"), ("", "protocol")])
def test_a_failed_request_names_its_route_and_cause(url, monkeypatch, scheme, cause):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(StageError, match=f"(?s)failed on /v1/models: .*{cause}.*VLLM_API_KEY"):
        Server(scheme + url.removeprefix("http://"), "owner", 8, None).start()
