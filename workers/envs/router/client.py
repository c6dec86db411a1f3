"""Calls one worker. The `openai` client retries, with back-off that honours Retry-After."""

import json
import math
import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from workers.data.problem import Message
from workers.envs.router.faults import SHORTEST_SECRET, fatal_error, refuses_max_tokens, server_message
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import ApiOptions, Worker
from workers.stage.addresses import is_loopback
from workers.stage.errors import StageError

NO_CONNECTION = "no connection"
_CHARACTERS_IN_A_TOKEN = 4


class OutOfMoney(Exception):
    """The call was not made: the stage may spend no more."""


@dataclass(frozen=True)
class Reply:
    text: str = ""
    error: str | None = None
    """Why the call failed, in a few words of our own. The policy sees them."""
    cause: str = field(default="", compare=False)
    """For the user: the server's own words, without the key."""
    cut_off: str = field(default="", compare=False)
    """Why the text ends early, if it does."""

    @property
    def why(self) -> str | None:
        return f"{self.error}: {self.cause}" if self.cause else self.error


class Client:
    def __init__(
        self, tag: str, worker: Worker, options: ApiOptions, ledger: Ledger, exhausted: Callable[[], bool]
    ) -> None:
        """A worker's `tag` begins with @, and a judge's is the name of its part."""
        self.tag, self.worker, self.concurrency = tag, worker, options.concurrency
        self.who = f"{tag} ({worker.base_url})"
        self._options, self._ledger, self._exhausted = options, ledger, exhausted
        self._key = _key_of(tag, worker)
        self._slots = threading.Semaphore(options.concurrency)
        self._has_answered = False
        self._fatal: str | None = None
        self._limit_name = "max_tokens"  # Many servers ignore its newer name, and then have no limit.
        self._said: set[str] = set()

        import openai

        is_local = is_loopback(urlsplit(worker.base_url).hostname)
        self._client = openai.OpenAI(
            base_url=worker.base_url,
            api_key=self._key or "none",  # Or it would send OPENAI_API_KEY to whatever server this is.
            default_headers=_headers_for(worker, self._key or "none"),
            timeout=options.timeout,
            max_retries=options.retries,
            http_client=openai.DefaultHttpxClient(trust_env=not is_local),  # A proxy cannot reach our loopback.
        )

    def ask(self, messages: list[Message], vet: Callable[[Reply], Reply] = lambda reply: reply) -> Reply:
        """Raises `StageError` for what no later call could mend, such as a wrong key.

        `vet` may give an error to a reply that has text, which then counts as a failed call.
        """
        with self._slots:
            if self._fatal:
                raise StageError(self._fatal)
            if self._exhausted():
                raise OutOfMoney
            body = self._post(messages)
            if isinstance(body, Reply):
                reply = body
                self._ledger.add(self.tag, self.worker, 0, 0, error=reply.why)
            else:
                self._has_answered = True
                reply = self._read(messages, body, vet)
            if reply.error:
                self._say_once(reply.error, f"failed: {reply.why}")
            return reply

    def adopt_listed_model(self) -> None:
        """For a worker that names no model: takes the only one that its server lists."""
        listed = self._list_models()
        if isinstance(listed, Reply):
            raise StageError(f"{self.who} lists no models ({listed.why}). Check its url, or set its model.")
        if len(listed) != 1:
            some = f": {', '.join(listed[:5])}" * bool(listed)
            raise StageError(f"{self.who} lists {len(listed)} models{some}. Set its model.")
        self.worker = self.worker.model_copy(update={"model": listed[0]})

    def is_reachable(self) -> bool:
        """Asks for the list of models, which costs nothing."""
        return self._list_models() != Reply(error=NO_CONNECTION)

    def wait_for_calls(self, deadline: float | None) -> None:
        with ExitStack() as held:
            for _ in range(self._options.concurrency):
                if self._slots.acquire(timeout=deadline and max(0, deadline - time.monotonic())):
                    held.callback(self._slots.release)

    def _list_models(self) -> list[str] | Reply:
        import openai

        try:
            rows = _at(json.loads(self._client.models.with_raw_response.list().content), "data")
        except openai.APIStatusError as error:
            return Reply(error=f"HTTP {error.status_code}", cause=server_message(error.body, self._key))
        except openai.APIError as error:
            return Reply(error=NO_CONNECTION, cause=server_message(str(error.__cause__ or error), self._key))
        except ValueError:
            return Reply(error="malformed reply")
        return [str(_at(row, "id")) for row in rows] if isinstance(rows, list) else []

    def _post(self, messages: list[Message]) -> bytes | Reply:
        """The reply's body, or why there is none."""
        import httpx2
        import openai

        worker, limit_name = self.worker, self._limit_name
        limit = {} if "max_completion_tokens" in worker.request else {limit_name: worker.max_tokens}
        plain: Any = [{"role": message["role"], "content": message["content"]} for message in messages]
        create = self._client.chat.completions.with_streaming_response.create
        try:
            with create(model=worker.model, messages=plain, extra_body=limit | worker.request) as response:
                # The client's timeout is for each read, which a server that trickles white space never exceeds.
                deadline, body = time.monotonic() + self._options.timeout, bytearray()
                for chunk in response.iter_bytes():
                    body += chunk
                    if time.monotonic() > deadline:
                        return Reply(error="timed out")
                return bytes(body)
        except openai.APIStatusError as error:
            if "max_tokens" in limit and error.status_code in (400, 422) and refuses_max_tokens(error.body):
                self._limit_name = "max_completion_tokens"
                self._say_once("limit", "refuses max_tokens, so its limit is sent as max_completion_tokens")
                return self._post(messages)
            said = server_message(error.body, self._key)
            if fatal := fatal_error(self.tag, worker, error.status_code, str(error.body), self._has_answered):
                self._fatal = self._fatal or fatal + f" The server says: {said}" * bool(said)
            if self._fatal:
                raise StageError(self._fatal) from None
            return Reply(error=f"HTTP {error.status_code}", cause=said)
        except (openai.APITimeoutError, httpx2.TimeoutException):
            return Reply(error="timed out")
        except (openai.APIError, httpx2.HTTPError) as error:
            return Reply(error=NO_CONNECTION, cause=server_message(str(error.__cause__ or error), self._key))

    def _say_once(self, kind: str, words: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            print(f"{self.tag} {words}", flush=True)

    def _read(self, messages: list[Message], body: bytes, vet: Callable[[Reply], Reply]) -> Reply:
        try:
            answer = json.loads(body)
        except (ValueError, RecursionError):
            answer = None
        text = _at(answer, "choices", 0, "message", "content")
        if isinstance(text, list):
            text = "".join(part for part in (_at(part, "text") for part in text) if isinstance(part, str))
        finish = _at(answer, "choices", 0, "finish_reason")
        if isinstance(text, str) and text.strip():
            text = text.replace(self._key, "[key]") if len(self._key) >= SHORTEST_SECRET else text
            # JSON can hold half of a surrogate pair, which no tokenizer or file takes.
            reply = Reply(text.encode(errors="replace").decode())
            if finish == "length":
                reply = replace(reply, cut_off=self._limit_advice())
                self._say_once("length", f"was cut off in a reply. {reply.cut_off}")
            elif finish == "content_filter":
                reply = replace(reply, cut_off="the provider's content filter ended it")
                self._say_once("filter", "was cut off in a reply by the provider's content filter")
            reply = vet(reply)
        elif finish == "length":
            reply = Reply(error="empty reply", cause=f"it was cut off before any text. {self._limit_advice()}")
        elif (refusal := _at(answer, "choices", 0, "message", "refusal")) or finish == "content_filter":
            reply = Reply(
                error="refused", cause=server_message(refusal or "finish_reason is content_filter", self._key)
            )
        elif isinstance(text, str):
            reply = Reply(error="empty reply", cause=server_message(finish and f"finish_reason is {finish}", self._key))
        else:  # Some gateways report a failure with HTTP 200.
            fault = _at(answer, "choices", 0, "error") or answer or body.decode(errors="replace")
            reply = Reply(error="malformed reply", cause=server_message(fault, self._key))

        in_tok, out_tok = _reported_usage(_at(answer, "usage"), reply.text)
        estimated = in_tok is None or out_tok is None
        if in_tok is None:
            in_tok = _estimated_tokens("".join(message["content"] for message in messages))
        if out_tok is None:
            out_tok = _estimated_tokens(reply.text)
        self._ledger.add(
            self.tag, self.worker, in_tok, out_tok, error=reply.why, estimated=estimated, cut_off=finish == "length"
        )
        return reply

    def _limit_advice(self) -> str:
        own = self.worker.request.get("max_completion_tokens")
        setting = "request.max_completion_tokens" if own else "max_tokens"
        whose = f"router.workers.{self.tag[1:]}." if self.tag.startswith("@") else "the judge's "
        return (
            f"Its finish_reason is length: raise {whose}{setting} "
            f"({own or self.worker.max_tokens}), which a reasoning model also spends on thinking."
        )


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
        offline = " To try the router with no account, set budget=rehearsal or use +sweep=router_stand_ins."
        raise StageError(
            f"{tag} needs a key, and {worker.api_key_env} is not set. Export it and run the same command."
            + offline * tag.startswith("@")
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
