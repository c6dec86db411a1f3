"""Reads tool calls out of a reply. Their syntax is learned from how the template writes a few."""

import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from workers.chat.template import CALLED, QUESTION_WITH_TOOL, Refusal, calling
from workers.data.problem import Message
from workers.stage.files import JsonObject

_ARGUMENT = re.compile(r"key[12]x7f3a9c|73091[12]")
_TEXTS = {"key1x7f3a9c": "730911", "key2x7f3a9c": "730912"}
_NUMBERS = {key: int(value) for key, value in _TEXTS.items()}
_NAME = r"[\w.-]+"
# gpt-oss puts the recipient after the channel, and its template puts it before.
_RECIPIENT_LAST = re.compile(r"<\|channel\|>commentary (to=[\w.-]+) ?(?:<\|constrain\|>)?json")


def loosely(literal: str) -> str:
    """A pattern for the text, with any amount of white space where it has some."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", literal)))


@dataclass(frozen=True)
class CallSyntax:
    first: re.Pattern[str]
    """From the start of the calls to the first one's name."""
    name: re.Pattern[str]
    pair: re.Pattern[str] | None
    """One argument. None where the arguments are a JSON object."""

    @classmethod
    def learn(cls, written: Callable[[Message, Message], str]) -> Self | None:
        """`written` gives a reply's text. None if calls cannot be read back as they were given."""
        texts, numbers = (written(QUESTION_WITH_TOOL, calling(each)) for each in (_TEXTS, _NUMBERS))
        pieces, raw = _ARGUMENT.split(texts), _ARGUMENT.split(numbers)
        opener, found, to_key = pieces[0].rpartition(CALLED)
        if not found or len(pieces) != 5 or len(raw) != 5:
            return None
        anchor = opener.rpartition(CALLED)[2]
        with suppress(Refusal):  # Some templates take one call at a time.
            before_second = written(QUESTION_WITH_TOOL, calling(_NUMBERS, _NUMBERS)).rpartition(CALLED)[0]
            anchor = re.sub(r"\A[^<]*>", "", _common_suffix(anchor, before_second))
        pair = None
        if to_key.endswith('{"'):
            to_arguments = loosely(to_key.removesuffix('{"').rstrip()) + r"\s*(?=\{)"
        else:
            to_arguments, pair = _pair_patterns(to_key, pieces, raw)
        first = re.compile(r"\s*" + _NAME.join(map(loosely, opener.lstrip().split(CALLED))))
        syntax = cls(first, re.compile(rf"{loosely(anchor.lstrip())}({_NAME}){to_arguments}"), pair)
        return syntax if syntax.read(numbers, []) == ("", calling(_NUMBERS)["tool_calls"]) else None

    def read(self, text: str, tools: Sequence[JsonObject]) -> tuple[str, list[JsonObject]] | None:
        """The text before the calls, and the calls. None if there are none, or one is malformed."""
        text = _RECIPIENT_LAST.sub(r" \1<|channel|>commentary json", text)
        if not (first := self.first.search(text)):
            return None
        calls, at = [], first.start()
        while named := self.name.search(text, at):
            schema: JsonObject = next((tool["function"] for tool in tools if tool["function"]["name"] == named[1]), {})
            try:
                arguments, at = self._arguments(text, named.end(), (schema.get("parameters") or {}).get("properties"))
            except (ValueError, RecursionError):
                return None
            calls.append({"type": "function", "function": {"name": named[1], "arguments": arguments}})
        return (text[: first.start()], calls) if calls else None

    def _arguments(self, text: str, at: int, properties: JsonObject | None) -> tuple[JsonObject, int]:
        if self.pair is None:
            return json.JSONDecoder().raw_decode(text, at)
        arguments = {}
        while not (found := _matched(self.pair, text, at))["end"]:
            is_text = (properties or {}).get(found["key"], {}).get("type") == "string"
            value = found["raw"] if found["text"] is None else found["text"]
            arguments[found["key"]], at = value if is_text or found["text"] is not None else _typed(value), found.end()
        return arguments, found.end()


def _pair_patterns(to_key: str, texts: list[str], numbers: list[str]) -> tuple[str, re.Pattern[str]]:
    """For arguments that are written one by one: what follows the name, and an argument or the end of the call.

    `texts` and `numbers` are what the template writes around two keys and their values, if these are of that kind.
    """
    _, to_value, between, _, last = numbers
    before_key = _common_suffix(to_key, between)
    before_key = before_key[before_key.rfind("<") :] if "<" in before_key else ""
    between = between.removesuffix(before_key)
    after_value = os.path.commonprefix([between, last])
    after_value = after_value[: after_value.rfind(">") + 1]
    closer = re.match(r"<[^<>]*>|\S?", last.removeprefix(after_value).strip())
    assert closer

    end = rf"\s*{re.escape(closer[0])}" if closer[0] else r"\s*\Z"
    separator, opener = re.escape(between.removeprefix(after_value).strip()), re.escape(before_key)
    to_text = "(?!)" if texts[1] == to_value else loosely(texts[1])
    text = rf"{to_text}(?P<text>.*?){re.escape(texts[4].removesuffix(last))}"
    raw = rf"{_exactly_at_the_end(to_value)}(?P<raw>.*?)"
    another = rf"\s*{separator}\s*{opener}{_NAME}{loosely(to_value[:1])}"
    pair = rf"\s*(?:{separator})?\s*{opener}(?P<key>{_NAME})(?:{text}|{raw}){re.escape(after_value)}(?={another}|{end})"
    return loosely(to_key.removesuffix(before_key).strip()), re.compile(rf"(?P<end>{end})|{pair}", re.DOTALL)


def _common_suffix(one: str, other: str) -> str:
    return os.path.commonprefix([one[::-1], other[::-1]])[::-1]


def _exactly_at_the_end(literal: str) -> str:
    """White space after it would be the value's own."""
    return loosely(literal.rstrip()) + re.escape(literal[len(literal.rstrip()) :])


def _matched(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError(text[at:])


def _typed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
