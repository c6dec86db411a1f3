"""Reads tool calls out of a reply. Their syntax is learned from how the template writes a few."""

import ast
import json
import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from workers.chat.template import CALLED, QUESTION_WITH_TOOL, Refusal, calling
from workers.data.problem import Message
from workers.stage.files import JsonObject

_ARGUMENT = re.compile(r"key[12]x7f3a9c|73091[12]")
_TEXTS = {"key1x7f3a9c": "730911", "key2x7f3a9c": "730912"}
_NUMBERS = {key: int(value) for key, value in _TEXTS.items()}
_NAME = r"[\w.-]+"
_DEEPEST = 32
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
    quote: str
    """What ends a text, where arguments are written one by one and other values have no such mark."""
    tag: str
    """The one that opens the calls. Empty where they begin as an answer might, such as with a brace."""
    closings: Sequence[re.Pattern[str]] = ()
    """What may follow a call's arguments."""

    @classmethod
    def learn(cls, written: Callable[[Message, Message], str]) -> Self | None:
        """`written` gives a reply's text. None if calls cannot be read back as they were given."""
        texts, numbers = (written(QUESTION_WITH_TOOL, calling(each)) for each in (_TEXTS, _NUMBERS))
        pieces, raw = _ARGUMENT.split(texts), _ARGUMENT.split(numbers)
        opener, found, to_key = pieces[0].rpartition(CALLED)
        if not found or len(pieces) != 5 or len(raw) != 5:
            return None
        anchor, two = opener.rpartition(CALLED)[2], ""
        with suppress(Refusal):  # Some templates take one call at a time.
            two = written(QUESTION_WITH_TOOL, calling(_NUMBERS, _NUMBERS))
            anchor = re.sub(r"\A[^<]*>", "", _common_suffix(anchor, two.rpartition(CALLED)[0]))
        pair = None
        if to_key.endswith('{"'):
            to_arguments = loosely(to_key.removesuffix('{"').rstrip()) + r"\s*(?=\{)"
        else:
            to_arguments, pair = _pair_patterns(to_key, pieces, raw)
        first = re.compile(r"\s*" + _NAME.join(map(loosely, opener.lstrip().split(CALLED))))
        name = re.compile(rf"{loosely(anchor.lstrip())}({_NAME}){to_arguments}")
        tag = "".join(re.findall(r"\A\s*(<[^<>]+>|<\w+=|\[[A-Z_]+\])", opener))
        syntax = cls(first, name, pair, quote=pieces[4].removesuffix(raw[4]), tag=tag)
        gaps = [gap for text in (numbers, two) for gap in (syntax._split(text, []) or ("", [], []))[2]]
        syntax = replace(syntax, closings=list(map(_any_start_of, gaps)))
        return syntax if syntax.read(numbers, []) == ("", calling(_NUMBERS)["tool_calls"]) else None

    def read(self, text: str, tools: Sequence[JsonObject]) -> tuple[str, list[JsonObject]] | None:
        """The text beside the calls, and the calls. None if there are none, or one's arguments are malformed."""
        # Llama 3 opens a call with a tag that its template does not write.
        text = _RECIPIENT_LAST.sub(r" \1<|channel|>commentary json", text).removeprefix("<|python_tag|>")
        if not (found := self._split(text, tools)):
            return None
        before, calls, gaps = found
        beside = (min((each.sub("", gap, count=1).strip() for each in self.closings), key=len) for gap in gaps)
        return "\n".join(filter(None, (before, *beside))), calls

    def is_begun_in(self, text: str, tools: Sequence[JsonObject]) -> bool:
        """Whether text from which no call could be read was meant to hold one."""
        if self.tag:
            return self.tag in text
        names = "|".join(re.escape(tool["function"]["name"]) for tool in tools)
        is_bare = self.first.match("")  # With nothing before a name, an answer that names a tool would count.
        return bool(self.name.search(text) or (not is_bare and re.search(rf"{self.first.pattern}(?:{names})\b", text)))

    def _split(self, text: str, tools: Sequence[JsonObject]) -> tuple[str, list[JsonObject], list[str]] | None:
        """What comes before the calls, the calls, and what comes after each."""
        if not (first := self.first.search(text)):
            return None
        calls, gaps, at = [], [], first.start()
        while named := self.name.search(text, at):
            gaps.append(text[at : named.start()])
            schema: JsonObject = next((tool["function"] for tool in tools if tool["function"]["name"] == named[1]), {})
            try:
                arguments, at = self._arguments(text, named.end(), (schema.get("parameters") or {}).get("properties"))
            except (ValueError, RecursionError):
                return None
            calls.append({"type": "function", "function": {"name": named[1], "arguments": arguments}})
        return (text[: first.start()], calls, [*gaps[1:], text[at:]]) if calls else None

    def _arguments(self, text: str, at: int, properties: JsonObject | None) -> tuple[JsonObject, int]:
        if self.pair is None:
            return json.JSONDecoder().raw_decode(text, at)
        arguments = {}
        while not (found := _matched(self.pair, text, at))["end"]:
            key, raw, at = found["key"], found["raw"], found.end()
            if raw is None:
                arguments[key] = found["text"]
            elif not self.quote:
                arguments[key] = _as_declared(raw, (properties or {}).get(key))
            elif raw.startswith(("[", "{")) and found.end("raw") == at:  # Only its own bracket ends it.
                arguments[key], at = _nested(text, found.start("raw"), self.quote)
            else:
                arguments[key] = _typed(raw)
        return arguments, found.end()


def is_sound(call: JsonObject) -> bool:
    """Whether a sampled call can be rendered and saved. Python also reads NaN, half a character and any depth."""
    name, level = call["function"]["name"], [call["function"]["arguments"]]
    for _ in range(_DEEPEST):
        held = (each.values() if isinstance(each, dict) else each for each in level if isinstance(each, dict | list))
        level = [item for items in held for item in items]
    if level or not re.fullmatch(_NAME, name):
        return False
    try:
        json.dumps(call, allow_nan=False, ensure_ascii=False).encode()
    except ValueError:
        return False
    return True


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


def _any_start_of(markup: str) -> re.Pattern[str]:
    """The markup up to any of its tags, as in a reply that was cut off."""
    tags = [re.escape(tag).replace(CALLED, _NAME) for tag in re.findall(rf"<[^<>]*>|{CALLED}|\S", markup)]
    return re.compile("".join(rf"(?:\s*{tag}" for tag in tags) + ")?" * len(tags))


def _common_suffix(one: str, other: str) -> str:
    return os.path.commonprefix([one[::-1], other[::-1]])[::-1]


def _exactly_at_the_end(literal: str) -> str:
    """White space after it would be the value's own."""
    return loosely(literal.rstrip()) + re.escape(literal[len(literal.rstrip()) :])


def _matched(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if found := pattern.match(text, at):
        return found
    raise ValueError(text[at:])


def _nested(text: str, start: int, quote: str) -> tuple[Any, int]:
    """A list or an object, as JSON, as Python or with bare keys and the template's own quotes, and where it ends."""
    own = rf"{re.escape(quote)}(?P<text>.*?){re.escape(quote)}|" if len(quote) > 1 else ""
    quoted = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
    parts, depth = [], 0
    for token in re.compile(rf"{own}{quoted}|(?P<word>[\w.+-]+)|.", re.DOTALL).finditer(text, start):
        if token.lastgroup:
            parts.append(repr(token["text"] if token.lastgroup == "text" else _typed(token[0])))
        else:
            parts.append(token[0])
            depth += (token[0] in "[{") - (token[0] in "]}")
        if not depth:
            with suppress(SyntaxError, TypeError):
                return json.loads(json.dumps(ast.literal_eval("".join(parts)))), token.end()
            break
    raise ValueError(text[start:])


def _as_declared(text: str, schema: Any) -> Any:
    """Where texts have no quotes, only the tool's schema tells the text 7 from the number."""
    declared = [each.get("type") for each in (schema, *schema.get("anyOf", ()))] if isinstance(schema, dict) else []
    types = [name for each in declared for name in (each if isinstance(each, list) else [each])]
    value = _typed(text)
    return text if "string" in types and not (value is None and "null" in types) else value


def _typed(text: str) -> Any:
    with suppress(ValueError):
        return json.loads({"True": "true", "False": "false", "None": "null"}.get(text, text))
    return text
