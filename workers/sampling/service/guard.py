"""Asks every request for the launch's token. vLLM's own `--api-key` leaves /adapters, /invocations and more open."""

import hmac
import os

from workers.sampling.service.asgi import App, Receive, Scope, Send, refuse
from workers.sampling.service.settings import TOKEN_VARIABLE


class TokenGuard:
    def __init__(self, app: App) -> None:
        self._app, self._wanted = app, b"Bearer " + os.fsencode(os.environ[TOKEN_VARIABLE])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, self._wanted):
            await self._app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})  # Before the handshake, which then fails with 403.
        else:
            await refuse(send, 401, f"this service wants its launch's token, which stages get in {TOKEN_VARIABLE}")
