"""Keeps what an environment says to an agent from being read as the template's markup."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from workers.chat.template import ASKED, REPLIED, ChatTemplate, tool_rounds
from workers.data.problem import Message

_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_BREAK = "\u200b"  # A zero-width space.


class Quoting:
    def __init__(self, tokenizer: Any, template: ChatTemplate) -> None:
        # The renderer finds its place in a chat by the two marks.
        special = {ASKED, REPLIED, *(str(token) for token in tokenizer.added_tokens_decoder.values() if token.special)}
        tags = _TAG.findall(template.render(tool_rounds(1), as_prompt=True))
        # A prompt may well name tags such as <think>, so only results lose those.
        self._patterns = {"user": _inside(special), "tool": _inside({*special, *tags})}

    def __call__(self, messages: Sequence[Message]) -> list[Message]:
        return [
            message | {"content": pattern.sub(_BREAK, message["content"])}
            if (pattern := self._patterns.get(message["role"]))
            else message
            for message in messages
        ]


def _inside(marks: Iterable[str]) -> re.Pattern[str]:
    """The place after the first character of each mark, even where marks overlap."""
    rests: dict[str, list[str]] = {}
    for mark in sorted(marks):
        if len(mark.strip()) > 1:
            rests.setdefault(mark[0], []).append(re.escape(mark[1:]))
    return re.compile("|".join(f"(?<={re.escape(first)})(?={'|'.join(own)})" for first, own in rests.items()))
