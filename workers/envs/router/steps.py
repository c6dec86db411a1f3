"""The steps of an episode: what the policy's reply asks for, and what came of it."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from workers.data.problem import Message
from workers.envs.answers import visible
from workers.envs.router.settings import TAG

_ACTION = re.compile(
    rf"(?:(?P<word>plan|finish)\b|(?:(?P<verify>verify):?\s*|call:?\s*)?(?P<tag>@{TAG}))[:.,]?(?=\s|$|(?<=:))(?P<text>.*)",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Step:
    action: Literal["plan", "call", "verify", "finish", "invalid"]
    tag: str | None = None
    text: str = ""
    """What the policy wrote after the action."""
    answer: str | None = None
    """Of a call, the worker's. Of a verification, the one that was checked. Of a finish, the final one."""
    confidence: str | None = None
    verdict: bool | None = None
    error: str | None = None
    """Why the call to the worker failed."""


def read_action(reply: str, tags: Collection[str], earlier: Sequence[Step]) -> Step:
    if not (match := _ACTION.match(visible(reply))):
        return Step("invalid")
    word, tag, text = (match["word"] or "").lower(), (match["tag"] or "").lower(), match["text"].strip()
    latest = next((step.answer for step in reversed(earlier) if step.action == "call" and step.answer), None)
    if word == "plan":
        return Step("plan", text=text)
    if word == "finish":
        return Step("finish", answer=text or latest)
    if tag not in tags:
        return Step("invalid")
    if match["verify"]:
        return Step("verify", tag, text, latest) if latest else Step("invalid")
    return Step("call", tag, text)


def steps_of(conversation: Sequence[Message]) -> list[Step]:
    """The router keeps no state: each of its messages carries the step that it answers."""
    return [Step(**message["step"]) for message in conversation if message["role"] == "user" and "step" in message]
