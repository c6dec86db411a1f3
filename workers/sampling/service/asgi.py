"""The little of ASGI that the service's middleware needs, so that it can be tested without vLLM's web framework."""

import json
from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Scope, Receive, Send], Awaitable[None]]


async def refuse(send: Send, status: int, reason: str) -> None:
    body = json.dumps({"error": {"message": reason, "code": status}}).encode()
    headers = [(b"content-type", b"application/json"), (b"content-length", str(len(body)).encode())]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def read_body(receive: Receive) -> bytes | None:
    """None if the client has left."""
    parts = []
    while (message := await receive())["type"] == "http.request":
        parts.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(parts)
    return None


async def forward(app: App, scope: Scope, body: bytes, receive: Receive, send: Send) -> bool:
    """Hand on a request whose body was read. Returns whether it succeeded, with its client there until the end."""
    unread = [{"type": "http.request", "body": body}]
    status, answered, left = 0, False, False

    async def replay() -> Message:
        nonlocal left
        message = unread.pop() if unread else await receive()
        left |= message["type"] == "http.disconnect" and not answered
        return message

    async def watch(message: Message) -> None:
        nonlocal status, answered
        status = message.get("status", status)
        answered |= message["type"] == "http.response.body" and not message.get("more_body")
        await send(message)

    headers = [header for header in scope["headers"] if header[0] not in (b"content-length", b"transfer-encoding")]
    await app({**scope, "headers": [*headers, (b"content-length", str(len(body)).encode())]}, replay, watch)
    return status == 200 and answered and not left
