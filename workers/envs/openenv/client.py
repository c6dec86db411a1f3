"""Speaks OpenEnv's protocol: JSON over the WebSocket `/ws`, where one connection is one session."""

import http.client
import json
import math
import threading
import time
import urllib.request
from contextlib import ExitStack, suppress
from typing import Any
from urllib.parse import urlsplit

from websockets.exceptions import ConcurrencyError, ConnectionClosed, WebSocketException
from websockets.sync.client import ClientConnection, connect

from workers.stage.addresses import is_loopback
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_CONNECT_SECONDS = 60
_CLOSE_SECONDS = 3
_RETRY_SECONDS = 0.25
_MOST_BYTES = 100 * 2**20  # As in OpenEnv's own client.


class ServerError(Exception):
    """The server answered with an error."""

    def __init__(self, details: JsonObject) -> None:
        super().__init__(details.get("message") or "the environment raised an error")
        self.code, self.details = details.get("code"), details


class Connection:
    def __init__(self, socket: ClientConnection, stack: ExitStack) -> None:
        self._socket, self._stack = socket, stack
        self.is_closed = False

    def ask(self, kind: str, data: JsonObject, seconds: float | None = None) -> JsonObject:
        # A server that turns a session away says why, and closes without reading.
        with suppress(ConnectionClosed):
            self._socket.send(json.dumps({"type": kind, "data": data}))
        answer = json.loads(self._socket.recv(seconds))
        if answer["type"] == "error":
            raise ServerError(answer["data"])
        return dict(answer["data"])

    def close(self) -> None:
        """The server hangs up once it has freed the session, so waiting for that leaves room for the next."""
        self.is_closed = True
        with self._stack, suppress(ConnectionClosed, ConcurrencyError, TimeoutError):
            self._socket.send(json.dumps({"type": "close"}))
            self._socket.recv(_CLOSE_SECONDS)


class Server:
    """Its capacity shows only when it refuses a session, and other stages may hold some of it."""

    def __init__(self, url: str, start_seconds: float, max_wait: float) -> None:
        """`start_seconds` is how long it may take to create an environment."""
        parts = urlsplit(url)
        secure = "s" * (parts.scheme in ("https", "wss"))
        place = parts.netloc + parts.path.rstrip("/").removesuffix("/ws")
        self.url, self._socket_url = f"http{secure}://{place}", f"ws{secure}://{place}/ws"
        self._is_local = is_loopback(parts.hostname) or parts.hostname in ("0.0.0.0", "::")  # as servers print theirs
        self._start_seconds, self._max_wait = start_seconds, max_wait
        self._changed = threading.Condition()
        self._held, self._room = 0, math.inf
        """The sessions that are open or opening, and how many there was room for."""
        self._next_try = 0.0
        self._shut_out_since: float | None = None

    def schemas(self) -> JsonObject:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({} if self._is_local else None))
        try:
            with opener.open(f"{self.url}/schema", timeout=_CONNECT_SECONDS) as response:
                schemas = json.load(response)
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise self._absent(f"/schema: {getattr(error, 'reason', error)}") from None
        if not isinstance(schemas, dict) or not isinstance(schemas.get("action"), dict):
            raise self._absent("/schema describes no action")
        return schemas

    def connect(self, seconds: float) -> Connection | None:
        """None if it has no room. Beyond the room that it had, one session is tried now and then."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._held < self._room or self._is_time_to_try(), seconds):
                return None
            if is_extra := self._held >= self._room:
                self._next_try = time.monotonic() + _RETRY_SECONDS
            self._held += 1
        try:
            with ExitStack() as stack:
                stack.callback(self._release)
                socket = self._admitted(stack)
                connection = Connection(socket, stack.pop_all())
        except ServerError as full:
            self._note_full(full.details.get("max_sessions"))
            return None
        with self._changed:
            self._shut_out_since = None
            if is_extra:
                self._room, self._next_try = max(self._room, self._held), 0.0
                self._changed.notify()
        return connection

    def _is_time_to_try(self) -> bool:
        return time.monotonic() >= self._next_try

    def _admitted(self, stack: ExitStack) -> ClientConnection:
        """Raises ServerError only for a server that is full."""
        try:
            # An environment may block its server's event loop, so a late pong does not show that it is dead.
            opening = connect(
                self._socket_url,
                proxy=None if self._is_local else True,
                open_timeout=_CONNECT_SECONDS,
                ping_timeout=None,
                close_timeout=_CLOSE_SECONDS,
                max_size=_MOST_BYTES,
            )
            socket = stack.enter_context(opening)
            # The protocol has no greeting. A message of no known type is answered without touching the environment.
            Connection(socket, stack).ask("hello", {}, self._start_seconds)
        except ServerError as error:
            if error.code == "CAPACITY_REACHED":
                raise
            if error.code != "UNKNOWN_TYPE":
                raise StageError(f"the OpenEnv server at {self.url} cannot start a session: {error}") from None
        except (OSError, WebSocketException, ValueError, KeyError) as error:
            raise self._absent(f"/ws: {error}") from None
        return socket

    def _release(self) -> None:
        with self._changed:
            self._held -= 1
            self._changed.notify()

    def _note_full(self, capacity: Any) -> None:
        now = time.monotonic()
        with self._changed:
            if self._room == math.inf:
                print(
                    f"The OpenEnv server is full at {capacity} session(s), so episodes take turns. To go faster, give "
                    "its create_app a higher max_concurrent_envs, and its environment SUPPORTS_CONCURRENT_SESSIONS = "
                    "True",
                    flush=True,
                )
            self._room, self._next_try = self._held, now + _RETRY_SECONDS
            self._shut_out_since = None if self._held else self._shut_out_since or now
            if self._shut_out_since and now - self._shut_out_since > self._max_wait:
                raise StageError(
                    f"the OpenEnv server at {self.url} has had no free session for {self._max_wait:g} s. Other stages "
                    "hold them, or a step hangs. Raise its max_concurrent_envs, restart it, or raise "
                    "task.environment.max_wait"
                )

    def _absent(self, why: str) -> StageError:
        return StageError(
            f"no OpenEnv server answers at {self.url} ({why}). Start it, or correct task.environment.openenv"
        )
