"""Reads a server's error: what it says, and whether a later call could fare better."""

import json
import re
from typing import Any
from urllib.parse import quote

from workers.envs.router.settings import Worker

SHORTEST_SECRET = 6
_LONGEST_MESSAGE = 400


def server_message(body: Any, key: str) -> str:
    """On one line, and with the key blanked: servers quote it, whole or in part."""
    while isinstance(body, dict | list) and body:
        inner = body[0] if isinstance(body, list) else body.get("message") or body.get("error") or body.get("detail")
        if not inner:
            break
        body = inner
    text = "" if not body else body if isinstance(body, str) else json.dumps(body, ensure_ascii=False)
    if len(key) >= SHORTEST_SECRET:
        for spelling in (key, quote(key, safe=""), json.dumps(key)[1:-1]):
            text = text.replace(spelling, "[key]")
        text = re.sub(rf"{re.escape(key[:8])}\S*", "[key]", text)
    elif key:
        text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "[key]", text)
    if re.match(r"\s*<", text):  # a proxy's page
        text = re.sub(r"<[^<>]*>", " ", text)
    printable = "".join(character if character.isprintable() else " " for character in text[:10_000])
    return " ".join(printable.split())[:_LONGEST_MESSAGE]


def refuses_max_tokens(body: Any) -> bool:
    """As OpenAI's reasoning models do. A limit that is merely too large is another matter."""
    text = str(body)
    refused = re.search(r"(?i)unsupported|not supported|deprecated|instead|not permitted|unrecognized", text)
    return bool(refused) and "max_tokens" in text


def fatal_error(tag: str, worker: Worker, status: int, body: str, has_answered: bool) -> str | None:
    """The advice, if no later call can succeed."""
    who, name = f"{tag} ({worker.base_url})", worker.api_key_env
    whose = "the worker's" if tag.startswith("@") else "the judge's"
    # Once it has answered, a 400, 403 or 404 is about one request.
    first = not has_answered
    if status == 401 or (first and (status == 403 or (status == 400 and re.search(r"(?i)api.key", body)))):
        advice = f"Export the right one as {name}." if name else f"Name its variable in {whose} api_key_env."
        return f"{who} refused the key (HTTP {status}). {advice}"
    if status == 402 or (status == 429 and "insufficient_quota" in body):
        return f"{who} says that the account has no credit left (HTTP {status}). Add some, and run it again."
    # Together's codes for a model that it does not serve. It may withdraw one in the middle of a run.
    if status == 400 and (code := re.search("model_not_available|dedicated_endpoint_not_running", body)):
        return (
            f"{who} does not serve the model {worker.model} (HTTP 400, {code[0]}). It may have been "
            f"withdrawn, or need a dedicated endpoint. Set {whose} model and prices from the provider's list."
        )
    if status == 404 and first:
        return f"{who} has no model {worker.model} (HTTP 404). Check {whose} model and base_url."
    if status == 400 and first and re.search("unsupported_(?:parameter|value)", body):
        return f"{who} does not take a field of the request (HTTP 400). Change or remove it in {whose} `request`."
    return None
