"""The letter that a reply to a multiple-choice question picks."""

import re

from workers.envs.reading.markers import unwrapped

_OPTION = r"(?:(?i:option|choice|letter) +)?"
_PICK = re.compile(
    rf"[\s:]*{_OPTION}(?:[(\[] *(?P<enclosed>[A-Ja-j]) *[)\]]"
    r"|(?P<bare>[A-Ja-j])(?![\w+#'\u2019]|[-.]\w| ?[\^/\\]| [-+] \w\b))"
)
# Strongest first, as with any answer. Each ends where the letter begins.
_MARKERS = [
    re.compile(marker, re.IGNORECASE)
    for marker in (
        r"<answer>",
        "\u25a1",  # stands for \boxed
        r"\b(?:answer|(?:correct|best|right) (?:option|choice))(?: (?:is|would be|must be)\b| ?:)"
        r"|(?:####|(?<!.)A:)(?= *\(?[A-J][.)]?\Z)",
    )
]
_LABEL = r"[(\[]?([A-J])(?:[)\]]|[.:] )"
_OTHER = rf"{_OPTION}[(\[]?\b([A-J])\b(?!['\u2019]|(?<=[AI]) (?!or\b|and\b)[a-z])"
_HEDGE_AFTER = re.compile(
    rf"\A[ ).\]]*(?:[,/&;+]|and\b)?[ \u25a1]*{_OTHER}(?! +(?:is|are|was|does|and [A-J] are)\b)"
    rf"|\b(?i:or|maybe|perhaps|possibly|(?:could|might|may)(?: also)? be)\b[^.]{{0,25}}?{_OTHER}|\s\(?([A-J])\) "
)
_HEDGE_BEFORE = re.compile(r"\b([A-J])\b[ ).\],]*(?:or|and|/)\b[^.,]{0,15}\Z|\u25a1 *\(?([A-J])\)?[ ,/]*\u25a1\Z")
# What follows these explains the pick, and may name the other options.
_EXPLANATION = re.compile(
    r"\b(?:not|neither|because|since|as|than|unlike|while|whereas)\b|(?<=.)[.!](?= +(?!Or\b|Maybe|Perhaps|It (?:c|m)))"
)
_NAMED = re.compile(
    r"(?<!\w)\(([A-J])\)|\b(?i:option|choice|choose|pick|select) ([A-J])\b|\b([A-J]) is (?:the )?(?:correct|right|best)"
)
_DENIAL = re.compile(r"(?i)\b(?:not|no|cannot|wrong|incorrect|false|except|out|eliminat\w+|or)\b|n['\u2019]t\b|\?")
# A reply may open with an option only to rule it out: "(A) is wrong", or "A) tin melts, so it must be (C)."
_RULED_OUT = re.compile(r"[) ]*(?:is (?:wrong|incorrect|false|not (?:the )?(?:correct|right|answer))|cannot be)\b")
_CONCLUSION = re.compile(
    r"\b(?i:so|therefore|thus|hence|must be|leaves)\b([^.\n]{0,60}?)(?:\(([A-J])\)|(?:be|is|option) ([A-J]))[. ]*\Z"
)
_AFTER_AN_ARTICLE = re.compile(r" +(?!(?:because|since|as|is|or|and)\b)\w")


def as_choice(answer: str) -> str | None:
    """The letter of a gold answer such as `C` or `(C)`."""
    match = re.fullmatch(r"\(?([A-Ja-j])[.)]?", _plain(answer).strip("\u25a1 "))
    return match[1] if match else None


def chosen_letter(reply: str) -> str | None:
    """None if the reply picks no option, or several."""
    text = _plain(reply)
    for marker in _MARKERS:
        if uses := list(marker.finditer(text)):
            if pick := _pick_at(text, uses[-1].end()):
                # "Answer:" above a list of all the options picks none.
                is_list = re.match(rf"[.)]? \S.*\n *{_LABEL}", text[pick.end() :]) and _letter(pick) == "A"
                return None if is_list else _unhedged(pick)
            if marker is _MARKERS[1]:
                return None
    if len(set(re.findall(rf"(?m)^[ -]*{_LABEL}", text))) > 1:
        return None
    for start in (0, text.rfind("\n") + 1):
        pick = _pick_at(text, start)
        ending = r" *(?:\n|\Z|[.):,(] ?|[-\u2013\u2014] |is (?:the )?(?:correct|right|best|answer)|because\b)"
        if pick and (pick["enclosed"] or re.match(ending, text[pick.end() :])):
            if _is_taken_back(pick):
                return None
            # A small letter alone is as likely a word or a variable.
            return _unhedged(pick) if _letter(pick).isupper() or ")" in text[start : pick.end() + 1] else None
    return _named_in(re.split(r"\n|(?<=[.!?]) ", text)[-1])


def _is_taken_back(pick: re.Match[str]) -> bool:
    end = _CONCLUSION.search(pick.string[pick.end() :][-100:])
    ends_on_another = end and (end[2] or end[3]) != _letter(pick).upper() and not _DENIAL.search(end[1])
    return bool(ends_on_another or _RULED_OUT.match(pick.string, pick.end()))


def _named_in(sentence: str) -> str | None:
    """The letter in a closing sentence such as "It is tin (C).", if it has no other and denies nothing."""
    named = _NAMED.search(sentence)
    if not named or len(set(re.findall(_OTHER, sentence))) > 1 or _DENIAL.search(sentence):
        return None
    return "".join(named.groups(""))


def _plain(text: str) -> str:
    text = unwrapped(re.sub(r"\\boxed(?= ?\{)", "\u25a1\\\\boxed", text))
    return re.sub(r"[ \t]+", " ", re.sub(r"[*$`\"]|\\[()\[\]]|</answer>|(?<!\w)'|'(?!\w)", "", text)).strip()


def _pick_at(text: str, start: int) -> re.Match[str] | None:
    pick = _PICK.match(text, start)
    return None if pick and pick["bare"] in ("A", "a", "I", "i") and _AFTER_AN_ARTICLE.match(text, pick.end()) else pick


def _letter(pick: re.Match[str]) -> str:
    return pick["enclosed"] or pick["bare"]


def _unhedged(pick: re.Match[str]) -> str | None:
    before = pick.string[: pick.start()].rpartition("\n")[2][-80:]
    after = _EXPLANATION.split(re.split(r"\n(?!\s*[Oo]r\b)", pick.string[pick.end() :][:400])[0])[0]
    if _letter(pick).islower():
        after = re.sub(r"\b[a-j]\b(?! [a-z]{3})", lambda letter: letter[0].upper(), after)
    hedges = [*_HEDGE_BEFORE.findall(before), *_HEDGE_AFTER.findall(after)]
    return None if {*"".join(map("".join, hedges))} - {_letter(pick).upper()} else _letter(pick)
