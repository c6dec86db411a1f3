"""The ways in which a reply points at its answer."""

import re

_FLAGS = re.IGNORECASE | re.MULTILINE
TAGGED = re.compile(r"<answer>((?:(?!</?answer>)[\s\S])*)</answer>", _FLAGS)
BOXED = re.compile(r"\\boxed ?\{((?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\})*)\}", _FLAGS)
HASHED = re.compile(r"####[ \t]*([-\u2212$€£\\ ]{0,4}(?:\.?\d|(?<=\\)(?:[dt]?frac|sqrt|pi)).*)", _FLAGS)
# Not in "is not 5", nor before a numbered list: a "1." that opens the next line, or that has a "2." below it.
WORDED = re.compile(
    r"(?:^A:|\banswer(?: is\b(?! not [-$*]*\d):?|\**:))"
    r"(?![ \t]*\n\s*1[.)][ \t]+\S|[ \t*]*1[.)][ \t](?:.*\n){1,20}?[ \t]*2[.)][ \t])\s*(.+)",
    _FLAGS,
)
MARKERS = (TAGGED, BOXED, HASHED, WORDED)
"""Strongest first. The last use of the strongest marker in a reply points at its answer."""

_HEADING_NUMBER = re.compile(
    r"(?:####|^##)#{0,4}[ \t]*(?P<number>\d{1,2}(?:\.\d{1,2}){0,3})(?!\d)(?="
    r":[ \t]*[^\d\s]"  # "#### 1: Find the eggs"
    r"|(?:[.):]|[ \t]+[-\u2013\u2014|:])[ \t]+\S.*\n\s*\S"  # "#### 2. Add the costs", with text below it
    r"|(?:st|nd|rd|th|[.)]|\ufe0f?\u20e3)?[ \t*]*[A-Z][a-z]+ .*\n\s*\S"  # "#### 1.1 Find the eggs"
    r"|[ \t]*[A-Za-z].*\n(?s:.){0,2000}?(?i:\banswer(?: is\b|\**:))"  # "#### 3 eggs a day", and the answer later
    r")",
    re.MULTILINE,
)
_WRAPPED = re.compile(r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox|boxed|fbox) ?\{((?:[^{}]|\{[^{}]*\})*)\}")


def without_heading_numbers(text: str) -> str:
    """`####` marks an answer in GSM8K, and a heading in Markdown."""
    return _HEADING_NUMBER.sub("§", text)


def marked(text: str) -> list[tuple[re.Pattern[str], str]]:
    """Each marker that the text uses, strongest first, with what its last use points at."""
    text = without_heading_numbers(text)
    return [(marker, found[-1]) for marker in MARKERS if (found := marker.findall(text))]


def marked_answers(text: str) -> list[str]:
    return [answer for _, answer in marked(text)]


def unwrapped(text: str) -> str:
    """Without the LaTeX commands that only style their argument."""
    for _ in range(3):
        text = _WRAPPED.sub(r" \1 ", text)
    return text
