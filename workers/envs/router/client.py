"""Calls one worker. The `openai` client retries, with back-off that honours Retry-After."""

import json
import math
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from workers.data.problem import Message
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import ApiOptions, Worker
from workers.stage.errors import StageError

_CHARACTERS_IN_A_TOKEN = 4
_SHORTEST_SECRET = 6


class OutOfMoney(Exception):
    """The call was not made: the stage may spend no more."""


@dataclass(frozen=True)
class Reply:
    text: str = ""
    error: str | None = None
    """Why the call failed, in our own words: a server's may quote the key."""


class Client:
    def __init__(
        self, tag: str, worker: Worker, options: ApiOptions, ledger: Ledger, exhausted: Callable[[], bool]
    ) -> None:
        self.tag, self.worker = tag, worker
        self._options, self._ledger, self._exhausted = options, ledger, exhausted
        self._key = _key_of(tag, worker)
        self._slots = threading.Semaphore(options.concurrency)
        self._has_answered = False
        self._fatal: str | None = None

        import openai

        is_local = urlsplit(worker.base_url).hostname in ("127.0.0.1", "localhost", "::1")
        self._client = openai.OpenAI(
            base_url=worker.base_url,
            api_key=self._key or "none",  # Or it would send OPENAI_API_KEY to whatever server this is.
            default_headers=_headers_for(worker, self._key or "none"),
            timeout=options.timeout,
            max_retries=options.retries,
            http_client=openai.DefaultHttpxClient(trust_env=not is_local),  # A proxy cannot reach our loopback.
        )

    def ask(self, messages: list[Message]) -> Reply:
        """Raises `StageError` for what no later call could mend, such as a wrong key."""
        with self._slots:
            if self._fatal:
                raise StageError(self._fatal)
            if self._exhausted():
                raise OutOfMoney
            body = self._post(messages)
            if isinstance(body, str):
                self._ledger.add(self.tag, self.worker, 0, 0, error=body)
                return Reply(error=body)
            self._has_answered = True
            return self._read(messages, body)

    def wait_for_calls(self, deadline: float | None) -> None:
        with ExitStack() as held:
            for _ in range(self._options.concurrency):
                if self._slots.acquire(timeout=deadline and max(0, deadline - time.monotonic())):
                    held.callback(self._slots.release)

    def _post(self, messages: list[Message]) -> bytes | str:
        """The reply's body, or why there is none."""
        import httpx2
        import openai

        worker = self.worker
        limit = {} if "max_completion_tokens" in worker.request else {"max_tokens": worker.max_tokens}
        plain: Any = [{"role": message["role"], "content": message["content"]} for message in messages]
        create = self._client.chat.completions.with_streaming_response.create
        try:
            with create(model=worker.model, messages=plain, extra_body=limit | worker.request) as response:
                # The client's timeout is for each read, which a server that trickles white space never exceeds.
                deadline, body = time.monotonic() + self._options.timeout, bytearray()
                for chunk in response.iter_bytes():
                    body += chunk
                    if time.monotonic() > deadline:
                        return "timed out"
                return bytes(body)
        except openai.APIStatusError as error:
            self._fatal = self._fatal or self._fatal_error(error.status_code, str(error.body))
            if self._fatal:
                raise StageError(self._fatal) from None
            return f"HTTP {error.status_code}"
        except (openai.APITimeoutError, httpx2.TimeoutException):
            return "timed out"
        except (openai.APIError, httpx2.HTTPError):
            return "no connection"

    def _fatal_error(self, status: int, body: str) -> str | None:
        who, name = f"{self.tag} ({self.worker.base_url})", self.worker.api_key_env
        # Once it has answered, a 400, 403 or 404 is about one request.
        first = not self._has_answered
        if status == 401 or (first and (status == 403 or (status == 400 and re.search(r"(?i)api.key", body)))):
            advice = f"Export the right one as {name}." if name else "Name its variable in the worker's api_key_env."
            return f"{who} refused the key (HTTP {status}). {advice}"
        if status == 402 or (status == 429 and "insufficient_quota" in body):
            return f"{who} says that the account has no credit left (HTTP {status}). Add some, and run it again."
        # Together's codes for a model that it does not serve. It may withdraw one in the middle of a run.
        if status == 400 and (code := re.search("model_not_available|dedicated_endpoint_not_running", body)):
            return (
                f"{who} does not serve the model {self.worker.model} (HTTP 400, {code[0]}). It may have been "
                "withdrawn, or need a dedicated endpoint. Set the worker's model and prices from the provider's list."
            )
        if status == 404 and first:
            return f"{who} has no model {self.worker.model} (HTTP 404). Check the worker's model and base_url."
        return None

    def _read(self, messages: list[Message], body: bytes) -> Reply:
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            answer = None
        text = _at(answer, "choices", 0, "message", "content")
        if isinstance(text, list):
            text = "".join(part for part in (_at(part, "text") for part in text) if isinstance(part, str))
        if not isinstance(text, str):
            reply = Reply(error="malformed reply")
        else:
            text = text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text
            # JSON can hold half of a surrogate pair, which no tokenizer or file takes.
            reply = Reply(text.encode(errors="replace").decode()) if text.strip() else Reply(error="empty reply")

        in_tok, out_tok = _reported_usage(_at(answer, "usage"), reply.text)
        estimated = in_tok is None or out_tok is None
        if in_tok is None:
            in_tok = _estimated_tokens("".join(message["content"] for message in messages))
        if out_tok is None:
            out_tok = _estimated_tokens(reply.text)
        self._ledger.add(self.tag, self.worker, in_tok, out_tok, error=reply.error, estimated=estimated)
        return reply


def _reported_usage(usage: Any, text: str) -> tuple[int | None, int | None]:
    """The tokens in and out, as far as the server has counted them. One that does not count may write zeros."""
    counts = (_at(usage, f"{name}_tokens") for name in ("prompt", "completion", "total"))
    in_tok, out_tok, total = (count if type(count) is int and count > 0 else None for count in counts)
    if in_tok and total and total > in_tok + (out_tok or 0):
        return in_tok, total - in_tok  # Some providers bill thinking as output, and show it in the total alone.
    return in_tok, 0 if not text and _at(usage, "completion_tokens") == 0 else out_tok


def _estimated_tokens(text: str) -> int:
    return math.ceil(len(text) / _CHARACTERS_IN_A_TOKEN)


def _headers_for(worker: Worker, key: str) -> dict[str, Any]:
    """The `openai` client adds headers from OPENAI_* variables. They may hold keys, and belong to that one account."""
    import openai

    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").split("\n")]
    foreign = [] if worker.api_key_env == "OPENAI_API_KEY" else ["OpenAI-Organization", "OpenAI-Project", *custom]
    omitted = {name: openai.Omit() for name in foreign if name.lower() not in ("", "authorization")}
    return omitted | {"Authorization": f"Bearer {key}"}


def _key_of(tag: str, worker: Worker) -> str:
    if worker.api_key_env is None:
        return ""
    key = os.environ.get(worker.api_key_env, "").strip()
    if not key:
        raise StageError(
            f"{tag} needs a key, and {worker.api_key_env} is not set. Export it and run the same command. "
            "To try the router with no account, set budget=rehearsal or use +sweep=router_stand_ins."
        )
    if not re.fullmatch(r"[!-~]+", key):
        raise StageError(f"{worker.api_key_env} holds a space or a character that no key has. Export it again.")
    return key


def _at(value: Any, *path: str | int) -> Any:
    try:
        for step in path:
            value = value[step]
    except (KeyError, IndexError, TypeError):
        return None
    return value
