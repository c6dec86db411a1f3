"""The client of a vLLM server that can read the stage's folder: the user's own, or the sweep's shared engine."""

import os
import socket
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import httpx2

from workers.sampling.sampler import FINISH_REASONS, Generation
from workers.sampling.service.settings import TOKEN_VARIABLE
from workers.sampling.settings import MAX_REPLIES
from workers.stage.addresses import is_loopback
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

HOW_TO_SERVE = (
    "Start the server with: VLLM_ALLOW_RUNTIME_LORA_UPDATING=1 vllm serve MODEL --host 127.0.0.1 --enable-lora "
    "--max-lora-rank RANK --max-loras 8 --logprobs-mode processed_logprobs --generation-config vllm"
)
_REPLY_SECONDS = 3600
_ADMINISTRATION_SECONDS = 120
_DRAIN_SECONDS = 10


class NoAnswerError(StageError):
    """The server is gone, which says nothing of whether it suits the stage."""


class Server:
    """The one at `vllm_url`."""

    advice = HOW_TO_SERVE
    _title = "the vLLM server"
    _access = "It must see the stage's folder at the same path. If it wants a key, set VLLM_API_KEY."
    _length_setting = "the server's --max-model-len"

    def __init__(self, url: str, owner: str, max_length: int, batch_size: int | None) -> None:
        """The names of this client's adapters start with `owner`."""
        self._url, self._owner, self._max_length = url, owner, max_length
        self._client = self._connect()
        self._pool = ThreadPoolExecutor(batch_size or MAX_REPLIES)
        self._base = ""
        self._adapter: str | None = None
        self._replies: set[Future[Generation]] = set()

    @property
    def needs_files(self) -> bool:
        """The server may still hold a request. It reads an evicted adapter again, and dies if the files are gone."""
        sent = [reply for reply in list(self._replies) if not reply.cancelled()]
        return any(not reply.done() or isinstance(reply.exception(), NoAnswerError) for reply in sent)

    def start(self) -> None:
        try:
            models = self._request("models")["data"]
            base = next(model for model in models if not model.get("parent"))
        except (KeyError, TypeError, StopIteration):
            raise StageError(f"{self._url} serves no model. {self.advice}") from None
        if (limit := base.get("max_model_len")) and limit < self._max_length:
            raise StageError(
                f"{self._title} at {self._url} takes {limit} tokens, and max_length is {self._max_length}. "
                f"Lower max_length, or raise {self._length_setting}."
            )
        self._base = base["id"]
        for model in models:
            if model["id"].startswith(self._owner):  # Left by an attempt that was killed.
                self._unload(model["id"])

    def load(self, name: str, folder: Path) -> None:
        self._request("load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        old, self._adapter = self._adapter, name
        if old:
            self._unload(old)

    def sample(self, prompts: list[list[int]], parameters: list[JsonObject]) -> list[Generation]:
        replies = [self.submit(prompt, own) for prompt, own in zip(prompts, parameters, strict=True)]
        return [reply.result() for reply in replies]

    def submit(self, prompt: list[int], parameters: JsonObject) -> Future[Generation]:
        self._replies.add(reply := self._pool.submit(self._complete, prompt, parameters))
        reply.add_done_callback(self._forget_if_answered)
        return reply

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        if self.needs_files:
            wait([reply for reply in list(self._replies) if not reply.done()], _DRAIN_SECONDS)
        if self._adapter:
            with suppress(StageError):
                self._unload(self._adapter)
        self._client.close()

    def _connect(self) -> httpx2.Client:
        is_local = False
        with suppress(ValueError):  # The first request says what is wrong with the URL.
            is_local = is_loopback(urlsplit(self._url).hostname)
        return _client(os.environ.get("VLLM_API_KEY"), follow_redirects=True, trust_env=not is_local)

    def _complete(self, prompt: list[int], parameters: JsonObject) -> Generation:
        body = {"model": self._adapter or self._base, "prompt": prompt, **parameters}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True}
        (choice,) = self._request("completions", body, _REPLY_SECONDS)["choices"]
        # A server that is told to stop answers 200, with as much of each reply as it had.
        if (reason := choice.get("finish_reason")) not in FINISH_REASONS:
            raise StageError(
                f"{self._title} at {self._url} cut a reply short: its finish_reason is {reason}. "
                "It may have been stopped, which its log would say."
            )
        return choice["token_ids"], choice["logprobs"]["token_logprobs"]

    def _forget_if_answered(self, reply: Future[Generation]) -> None:
        if not (reply.cancelled() or reply.exception()):
            self._replies.discard(reply)

    def _unload(self, name: str) -> None:
        self._request("unload_lora_adapter", {"lora_name": name})

    def _request(self, route: str, body: JsonObject | None = None, seconds: float = _ADMINISTRATION_SECONDS) -> Any:
        failure = StageError
        try:
            method = "GET" if body is None else "POST"
            response = self._client.request(method, f"{self._url}/v1/{route}", json=body, timeout=seconds)
            if response.is_success:
                return None if route.endswith("lora_adapter") else response.json()
            cause = f"{response.status_code} {response.text[:500]}"
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            cause = str(error) or type(error).__name__
            failure = NoAnswerError if isinstance(error, httpx2.TransportError) else StageError
        raise failure(f"{self._title} at {self._url} failed on /v1/{route}: {cause}\n{self.advice}\n{self._access}")


class SharedServer(Server):
    """The one at `vllm_service`, which `workers.serve` runs."""

    advice = "To do without the shared engine, set sampler=transformers."
    _title = "the shared vLLM engine"
    _access = "The service's own log says more."
    _length_setting = "the service's max_length"

    @property
    def needs_files(self) -> bool:
        return False  # It keeps its own copies.

    def _connect(self) -> httpx2.Client:
        # The token goes to the service alone: through no proxy, and after no redirect.
        return _client(os.environ.get(TOKEN_VARIABLE), follow_redirects=False, trust_env=False)


def is_listening(url: str) -> bool:
    try:
        address = urlsplit(url)
        socket.create_connection((address.hostname, 80 if address.port is None else address.port), timeout=10).close()
    except (OSError, ValueError):
        return False
    return True


def _client(key: str | None, *, follow_redirects: bool, trust_env: bool) -> httpx2.Client:
    return httpx2.Client(
        headers={"Authorization": f"Bearer {key}"} if key else {},
        # A connection for each request: the server closes idle ones, and may do so just as one is reused.
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
        follow_redirects=follow_redirects,
        trust_env=trust_env,
    )
