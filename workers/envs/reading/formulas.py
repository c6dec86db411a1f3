"""The formula that a text gives as its answer, as LaTeX.

math-verify's own search reads "5\\sqrt{7}" outside dollar signs as 5, so it is handed the formula alone.
"""

import re

from workers.envs.reading.markers import BOXED, TAGGED, marked, without_heading_numbers

_SPAN = r"\$\$[^$]++\$\$|\$(?! )[^$\n]++(?<! )\$(?!\d)|\\\((?:(?!\\[()]).)++\\\)|\\\[(?:(?!\\[\[\]])[\s\S])++\\\]"
_FUNCTION = r"(?:sqrt|pi|log|ln|exp|sin|cos|tan)(?![a-zA-Z])"
_TOKEN = (
    rf"{_SPAN}|\\(?:text\w*|mathrm|mbox|begin|end) ?\{{[^{{}}]*\}}|\\[a-zA-Z]+|(?<![a-zA-Z]){_FUNCTION}"
    r"|(?<=[\d{^+/])[a-z]{2,3}(?![a-zA-Z])|(?<![a-zA-Z])[a-z]{2,3}(?=[\^}]| ?[+/] ?\w)"
    r"|(?<![a-zA-Z'])(?![aAI] [a-z]{2})[a-zA-Z](?![a-zA-Z'])|\.(?=[\d\\])|:(?! )|(?<=\d ):"
    r"|[-+*/^_=<>()\[\]{}|!,;&%$\\\d\u00b0-\u00be\u00d7\u00f7\u0391-\u03c9\u2070-\u209f\u2150-\u22ff]"
)
_RUN = re.compile(rf"(?:{_TOKEN})(?: *+(?:(?:or|and) ++)?(?:{_TOKEN}))*+")
_WORD = re.compile(rf"(?<![\\a-zA-Z])(?!{_FUNCTION}|or\b|and\b)[a-zA-Z]{{3,}}")
_LOOKS_MATHEMATICAL = re.compile(
    r"(?<![a-zA-Z:]{2})\\(?:[a-zA-Z]{2}|[{%$!,])|[\w)}]\^[-\w{(]|[π√]|\A\$[^$]+\$\Z"  # LaTeX, but no Windows path
    r"|\A[(\[][-\d./ ]+(?:,[-\d./ ]+)+[)\]]\Z"  # a point or an interval
    r"|\A(?=.*\d)(?=.*[a-z])(?=.*(?:[+=<>]|\d[a-z] ?-|- ?\d+[a-z]))(?!.*[a-z]{3})[-+=<>*/().\da-z ]+\Z"  # 2x - 1
)
_BETWEEN_BOXES = re.compile(r"(?:[\s,;$]|\\[()]|\\quad|\\text\{|\}|\band\b|\bor\b|[a-z]\w?\w? ?=)*")
_UNIT = re.compile(r"(?<=[\d}])(?:\s|\\[,; ])*\\(?:text|mathrm|mbox) ?\{(?! ?[ei]\})[^{}\d]*\}(?:\^\{?[23]\}?)?\Z")
_BARE_UNIT = re.compile(rf"(?<=[\d}}]) +(?!{_FUNCTION})(?:[ckm]m|kg|ft|(?:[a-z]{{3,}} )?[a-z]{{3,}})(?:\^[23])?\Z")
_RESPELLINGS = {
    r"(?<!\\)\\[()\[\]]|\\?\$|\*\*(?!\d)|\A\*\*": "",
    r"\*\*": "^",
    r"(?<![\w.])(\d+(?:\.\d+)?)e([-+]?\d+)\b": r"(\1 \\times 10^{\2})",
    r"(?:\\?sqrt|√) ?\(((?:[^()]|\([^()]*\))*)\)|√(\d+|[a-z])": r"\\sqrt{\1\2}",
    r"(?<!\\)sqrt|√": r"\\sqrt",
    r"π|(?<![\\a-zA-Z])pi\b": r"\\pi ",
    "\u2212": "-",
    "\u00d7": r"\\times ",
    "\u00b2": "^2",
    "\u00b3": "^3",
    "°": r"^\\circ",
    r"(?<=\d)(?:\\,|\{,\}|,\\!)(?=\d{3})": "",
    r"(= *-?\d{1,3}),(\d{3})(?:,(\d{3}))?(?:,(\d{3}))?(?=(?:\.\d+)?\Z)": r"\1\2\3\4",
}


def is_formula(answer: str) -> bool:
    """Whether a gold answer is mathematics, and not a label or a sentence."""
    return bool(_LOOKS_MATHEMATICAL.search(answer)) and gold_formula(answer) is not None


def gold_formula(answer: str) -> str | None:
    """None for prose that marks no answer."""
    if marked(answer):
        return final_formula(answer)
    formula = _cleaned(answer)
    return formula if _is_bare(formula) else None


def final_formula(text: str) -> str | None:
    """The marked formula, or else the last. Boxes that stand side by side are one answer, a list."""
    text = without_heading_numbers(text)
    for marker, answer in marked(text):
        if marker is TAGGED:
            return final_formula(answer)
        if marker is BOXED and answer.strip():
            return ", ".join(map(_cleaned, _last_boxes(text)))
        if marker is not BOXED and (found := _formulas(answer)):
            return found[0]
    return found[-1] if (found := _formulas(text)) else None


def _last_boxes(text: str) -> list[str]:
    *earlier, last = BOXED.finditer(text)
    boxes = [last]
    for box in reversed(earlier):
        between = text[box.end() : boxes[0].start()]
        if len(between) > 40 or not _BETWEEN_BOXES.fullmatch(between):
            break
        boxes.insert(0, box)
    return list(dict.fromkeys(box[1] for box in boxes))


def _formulas(text: str) -> list[str]:
    if re.fullmatch(r"[a-zA-Z]+\.?", text.strip()):  # such as "even"
        return [_cleaned(text)]
    text = re.sub(r"\n *[-*] |(?<=\d) \([-+*/\d. ]+\)", "\n", text)  # a bullet, or the sum in "5 (2 + 3)"
    runs = [run for run in _RUN.findall(text) if re.search(r"[\d\\$π]|[a-z] ?[-+^/=] ?[a-z]", run)]
    return [formula for run in runs if (formula := _cleaned(run.removesuffix("!").lstrip(",;) ").rstrip(",;( ")))]


def _is_bare(formula: str) -> bool:
    words = _WORD.findall(re.sub(r"\\[a-z]+ ?\{[^{}]*\}", "", formula))
    return bool(formula) and (
        not words or (len(words) == 1 and not re.search(r"(?<!\S)[a-zA-Z]{3,}\s|\s\w{4,}", formula))
    )


def _cleaned(formula: str) -> str:
    formula = formula.strip().removesuffix(".")
    for pattern, replacement in _RESPELLINGS.items():
        formula = re.sub(pattern, replacement, formula)
    return _BARE_UNIT.sub("", _UNIT.sub("", formula.strip().removesuffix(".")))
