"""Puts any text into Markdown so that it is shown, and never acted on."""

import re

_CONTROLS = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
# Only where it would be markup, so that ordinary text reads the same in the file.
_MARKUP = re.compile(r"[\\`*~]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|\$(?=\$)|^[-+>]|(?<!\S)#|&(?=#?\w+;)")


def one_line(value: object) -> str:
    """With control characters spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], " ".join(str(value).split()))


def text(value: object) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(value)).replace("<", "&lt;")


def code(value: object) -> str:
    line = one_line(value)
    fence = "`" * (max(map(len, re.findall("`+", line)), default=0) + 1)
    return f"{fence} {line} {fence}" if "`" in line or not line else f"{fence}{line}{fence}"
