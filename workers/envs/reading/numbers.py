"""The number that a text ends on. One that is part of a larger expression, such as the 7 of 5√7, is not an answer."""

import re
import unicodedata
from collections.abc import Sequence
from fractions import Fraction

from workers.envs.reading.markers import BOXED, TAGGED, marked, unwrapped, without_heading_numbers

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3}){1,33}(?!\d)|\d{1,99})(?:\.\d{1,99})?|(?<![\w.])\.\d{1,99})"
NUMBER = re.compile(
    r"(?P<sign>(?<![\w)}])[-\u2212]\\?[$€£]?)?"
    rf"(?:(?:(?P<whole>\d{{1,99}}) ?)?\\frac\{{(?P<over>{_DECIMAL})\}}\{{(?P<under>{_DECIMAL})\}}"
    rf"|(?P<digits>{_DECIMAL})"
    r"(?:[eE](?P<e>[-+]?\d{1,2})\b"
    r"| ?(?:\\times|\\cdot|[x*\u00d7\u00b7]) ?10\^\{(?P<tens>[-+]?\d{1,2})\}"
    r"|\^\{(?P<power>[-+]?\d{1,2})\})?"
    rf"(?:/(?P<divisor>{_DECIMAL}))?)"
)

_SUPERSCRIPTS = "\u2070\u00b9\u00b2\u00b3\u2074-\u2079\u207b"
_UNIT = r"(?:\\(?:text|mathrm|mbox) ?\{[^{}]*\}|(?<![a-z\\])(?:[cdkm]?m|s|ft|in|yd|mi|[a-z]{4,12}))"
# Other spellings of a number, and what may stand beside one without changing it.
_RESPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"(?<=\d)(?:\{,\}|,\\!|\\,|[\u2009\u202f])(?=\d{3})", ","),
        (r"\\(?:[,;:! ]|q?quad\b|left\b|right\b|displaystyle\b)|~", " "),
        (rf"({_UNIT})(?:\^(?:\{{-?[123]\}}|-?[123](?!\d))|[{_SUPERSCRIPTS}]+)", r"\1"),
        (r"\^\{?\\circ\}?|\^\{(?:\\text\{)?(?:st|nd|rd|th)\}\}?", "°"),
        (rf"[{_SUPERSCRIPTS}]+", lambda m: f"^{{{unicodedata.normalize('NFKC', m[0]).replace(chr(0x2212), '-')}}}"),
        (r"(?:\^|(?<=\d)\*\*(?=\d))(-?\d+)", r"^{\1}"),
        (r"[\u00bc-\u00be\u2150-\u215e]", lambda m: " " + unicodedata.normalize("NFKC", m[0]).replace("\u2044", "/")),
        (r"\\[cdt]?frac ?(?:\{ ?(-?[\d.,]+) ?\}|(\d)) ?(?:\{ ?([\d.,]+) ?\}|(\d))", r"\\frac{\1\2}{\3\4}"),
        (r"(?<=\d) ?x(?= (?:more|less|fewer|as m(?:any|uch)|(?:fast|slow|larg|bigg|small|high|long)er)\b)", " times"),
        (r"\\frac\{-", r"-\\frac{"),
        (r"(?<![\d.,/])(\d{1,99}) +(\d{1,2})/(\d{1,2})(?![\d/]|\.\d)", r"\1\\frac{\2}{\3}"),
    )
]

_LETTER = r"(?<![\w\\'\u2019</])[a-zA-Z](?![a-zA-Z'\u2019]|(?<=[aAI]) [a-z]{2})"
_COMMAND = (
    r"\\(?!(?:approx|sim|to|[Rr]ightarrow|implies|therefore|checkmark|(?:black)?square|begin|end|newline|boxed"
    r"|degree|euro|pounds|mu|Omega|text\w*|n)(?![a-zA-Z]))[a-zA-Z]+"
)
_FUNCTION = r"(?<![a-zA-Z])(?:sqrt|log|ln|exp|sin|cos|tan)(?![a-zA-Z])"
_SYMBOL = rf"(?:{_COMMAND}|{_FUNCTION}|(?<![a-zA-Z])pi\b|[π√∞±])"
_OPERATOR = r"(?:[-+*/<>\u2212\u00d7\u00f7\u00b7\u2264\u2265\u2260]|[<>!]=)"
_JOINED_AFTER = re.compile(
    rf"\)? *(?:\^|{_SYMBOL}|(?:{_OPERATOR}|x(?= ?\d)) *(?:[-$]?\.?\d|\(|{_SYMBOL}|(?![smhdgLl]\b){_LETTER}))"
    rf"|[(|]\S|_\{{?\d|:(?!00\b)\d|\.\d|\.{_COMMAND}|, *(?:-?\\[a-z]+|[a-z]) *[)\]]| [a-z]\^"
    r"|(?:[abd-fijknoq-ru-z]|[abxyz]{2,3}|[a-z](?=\^| ?[+*] ?\w))(?![a-zA-Z])| [inxyz](?![\w.'-]\w|\w)"
)
_JOINED_BEFORE = re.compile(
    rf"(?:\^|[^\W_]_|\}}\{{|\]\{{|sqrt\[|\\\{{|{_SYMBOL}(?:\}}|_\w)?|(?<![a-zA-Z])[fgh]\(|\d[:.](?! )|\d x|[a-z]\+"
    rf"|(?:[\d)}}]|{_LETTER}|\d[a-z]{{1,2}}|{_SYMBOL}) *{_OPERATOR}"
    r"|[(\[] *(?:(?:[-+\d./ ]+|-?\\[a-z]+ *|[a-z]),)+)[ {($]*\Z"
)
_RANGE = re.compile(r"\d[-\u2013]\Z")
_ALTERNATIVE = re.compile(r"[ $*]*(?:(?:[,;] *)?(?:or|and)\b|[,;])[ $*]*")
_SEVERAL_UNKNOWNS = re.compile(r"=[^=]{1,40}(?:[,;]|\bor|\band)[ $]*[a-z]\w?\w? *=[^=]*\Z")
_NO_UNIT = re.compile(
    rf"{_SYMBOL}|[|^]|0 ?!|0 *[-+*/] *(?:[a-z]\b|\Z)"
    r"|(?<![a-zA-Z\\'.°])(?:(?![mgshlLCFKNJWV]|[aAI] [a-z]{2}|[ap]\.m)[a-zA-Z]|(?!by)[abxyz]{2,3})(?![a-zA-Z])"
)
_WORD = re.compile(r"(?<![\\a-zA-Z])[^\W\d_]{2,}")
_TEXT = re.compile(r"\\text\w* ?\{[^{}]*\}")
_DECIMAL_COMMA = re.compile(r"[-+]?(?:0,\d+|[\d.]*\d,(?:\d{1,2}|\d{4,}))")
_CONTEXT = 60


def final_number(text: str, *, gold: bool = False) -> Fraction | None:
    """The first number after an answer marker (and after any `=` there), or else the last number of all.

    A `gold` answer of a few words is no worked solution, so all of it must be one number.
    """
    text = without_heading_numbers(text)
    for pattern, replacement in _RESPELLINGS:
        text = pattern.sub(replacement, text)
    for marker, answer in marked(text):
        claim = unwrapped(answer if marker is BOXED else re.split(r"\.\s", answer)[0])
        if NUMBER.search(claim.rpartition("=")[2]):
            return None if marker is BOXED and _is_compound(answer, gold) else _first_number(claim)
        if re.search(_SYMBOL, claim) or (marker in (TAGGED, BOXED) and re.fullmatch(r"[-+^/{} ]*[a-z]\W*", claim)):
            return None  # Such as π. The numbers of the working are not the answer.
    if gold and len(_WORD.findall(unwrapped(text))) < 4:
        return None if _is_compound(text, gold) else _first_number(unwrapped(text))
    text = unwrapped(text)
    if not (matches := list(NUMBER.finditer(text))):
        return None
    last = matches[-1]
    ends_a_range = not gold and _RANGE.search(_before(last))  # "pages 3-5"
    return _value(last) if not _JOINED_AFTER.match(_after(last)) and (ends_a_range or _stands_alone(last)) else None


def use_decimal_commas(answers: Sequence[str]) -> bool:
    """One such as 1,250 does not tell, and a stray 1,2 among hundreds is a list."""
    return sum(bool(_DECIMAL_COMMA.fullmatch(answer.strip())) for answer in answers) > len(answers) / 100


def _first_number(claim: str) -> Fraction | None:
    result = re.sub(r"(?<![\d.,])(\d{1,3}) (?=\d{3}\b(?! \d{1,2}\b))", r"\1,", re.split(r"(?<![<>!])=", claim)[-1])
    match = NUMBER.search(result)
    if match is None or _SEVERAL_UNKNOWNS.search(claim) or not _stands_alone(match):
        return None
    value, rest = _value(match), _after(match)
    if (joint := _ALTERNATIVE.match(rest)) and (other := NUMBER.match(rest, joint.end())):
        # "18 or 19" and "2, 3" are not one number, while "0.5 or 50%" and "18, 3 more than before" are.
        tail = rest[other.end() :]
        explains = re.match(r"\\?%", tail) or ("or" not in joint[0] and re.match(r" (?!or\b|and\b)[a-z]{2}", tail))
        if _value(other) != value and not explains:
            return None
    return value


def _is_compound(formula: str, gold: bool) -> bool:
    """Whether a text that is all answer, such as a box, is more than a number with its unit."""
    left, _, right = formula.rpartition("=")
    is_equation = re.search(_LETTER, left := _TEXT.sub("", left)) and re.search(r"[-+^]|\d[a-z]", left)
    right = re.sub(r"(?<=\d) (?=\d{3}\b)", ",", _TEXT.sub(" unit ", right).partition("\\approx")[0])
    rest, numbers = NUMBER.subn("0", re.sub(r"\([A-J]\) ", "", unwrapped(right)))
    return bool((gold and is_equation) or numbers > 1 or _NO_UNIT.search(rest))


def _stands_alone(match: re.Match[str]) -> bool:
    before = _before(match)
    # The sign of "8 -5" is an operator.
    subtracts = match["sign"] and re.search(r"(?:\d|(?<![a-zA-Z])[xyzn]) \Z", before)
    return not (subtracts or _JOINED_BEFORE.search(before) or _JOINED_AFTER.match(_after(match)))


def _before(match: re.Match[str]) -> str:
    return match.string[max(0, match.start() - _CONTEXT) : match.start()]


def _after(match: re.Match[str]) -> str:
    return match.string[match.end() : match.end() + _CONTEXT]


def _value(match: re.Match[str]) -> Fraction | None:
    def part(*names: str, default: int = 0) -> Fraction:
        return next((Fraction(match[name].replace(",", "")) for name in names if match[name]), Fraction(default))

    try:
        size = part("over", "digits") ** int(part("power", default=1)) * Fraction(10) ** int(part("e", "tens"))
        size = part("whole") + size / part("under", "divisor", default=1)
    except ZeroDivisionError:
        return None
    return -size if match["sign"] else size
