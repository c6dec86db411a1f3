"""The client of a vLLM server, against a fake one on loopback."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from workers.sampling.service.settings import TOKEN_VARIABLE
from workers.sampling.vllm_server import NoAnswerError, Server, SharedServer
from workers.stage.errors import StageError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/moved"):
            self.send_response(307)
            self.send_header("Location", self.path.removeprefix("/moved"))
            self.end_headers()
        else:
            self.reply({"data": [{"id": "base"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("hangs_up"):
            return
        if body.get("waits"):
            self.begun.set()
            self.finish.wait()
        choice = {"token_ids": body["prompt"][::-1], "logprobs": {"token_logprobs": [-0.5]}}
        self.reply({"choices": [choice | {"finish_reason": body.get("ends", "stop")}]})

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
    for name in ("begun", "finish"):
        monkeypatch.setattr(Handler, name, threading.Event(), raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        Handler.finish.set()
        server.shutdown()


def test_replies_come_in_the_order_of_the_prompts(url, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    server = Server(url, "owner", 8, None)
    server.start()
    assert server.sample([[1, 2], [3, 4]], [{}, {}]) == [([2, 1], [-0.5]), ([4, 3], [-0.5])]
    server.close()


@pytest.mark.parametrize("reason", ["abort", "repetition", None])
def test_a_reply_that_the_server_cut_short_is_no_reply(url, monkeypatch, reason):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    with pytest.raises(StageError, match=f"cut a reply short: its finish_reason is {reason}"):
        Server(url, "owner", 8, None).sample([[1, 2], [3, 4]], [{"ends": "length"}, {"ends": reason}])


@pytest.mark.parametrize(("scheme", "cause"), [("http://", "401 Unauthorized"), ("", "protocol")])
def test_a_failed_request_names_its_route_and_cause(url, monkeypatch, scheme, cause):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with pytest.raises(StageError, match=f"(?s)failed on /v1/models: .*{cause}.*VLLM_API_KEY"):
        Server(scheme + url.removeprefix("http://"), "owner", 8, None).start()


def test_the_token_goes_to_the_service_alone(url, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setenv(TOKEN_VARIABLE, "right")
    with pytest.raises(StageError, match="401"):
        Server(url, "owner", 8, None).start()
    with pytest.raises(StageError, match="307"):
        SharedServer(f"{url}/moved", "owner", 8, None).start()
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert SharedServer(url, "owner", 8, None).sample([[1, 2]], [{}]) == [([2, 1], [-0.5])]


def test_a_users_server_on_this_machine_is_not_called_through_a_proxy(url, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    with socket.socket() as proxy:
        proxy.bind(("127.0.0.1", 0))
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert Server(url, "owner", 8, None).sample([[1, 2]], [{}]) == [([2, 1], [-0.5])]


def test_a_users_server_needs_the_adapters_files_while_it_may_hold_a_request(url, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "right")
    server = Server(url, "owner", 8, None)
    with ThreadPoolExecutor() as pool:
        sampling = pool.submit(server.sample, [[1], [2]], [{"waits": True}] * 2)
        Handler.begun.wait()
        needed = server.needs_files
        Handler.finish.set()
        sampling.result()
    assert (needed, server.needs_files) == (True, False)
    with pytest.raises(NoAnswerError):
        server.sample([[1]], [{"hangs_up": True}])
    server.close()
    assert server.needs_files
