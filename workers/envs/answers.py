"""Rules that compare a reply with the problem's answer."""

import json
import re
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from typing import Any

from pydantic import Field

from workers.data.generators.gym import library
from workers.data.problem import Problem
from workers.data.settings import Pattern
from workers.envs.env import Reward, Turn
from workers.envs.user_code import explain
from workers.stage.errors import StageError
from workers.stage.settings import Options

NUMBER = re.compile(
    r"(?P<sign>(?<![\w)])[-\u2212]\\?[$€£]?)?"
    r"(?:\\[dt]?frac\{(?P<over>\d{1,99})\}\{(?P<under>\d{1,99})\}"
    r"|(?P<digits>(?:\d{1,3}(?:,\d{3}){1,33}(?!\d)|\d{1,99})(?:\.\d{1,99})?|(?<![\w.])\.\d{1,99})"
    r"(?:[eE](?P<power>[-+]?\d{1,2})\b)?(?:/(?P<divisor>\d{1,99}))?)"
)
LATEX_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!|\\,)(?=\d{3})")
# Strongest first. The last use of the strongest marker in a reply points at its answer.
ANSWER_MARKERS = [
    re.compile(marker, re.IGNORECASE | re.MULTILINE)
    for marker in (
        r"<answer>([^<]*)</answer>",
        r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}",
        # Not a Markdown heading, such as "#### 2. Add the costs", with text below it.
        r"####(?![ \t]*\d+[.)][ \t]+\S.*\n\s*\S)[ \t]*([-\u2212$€£\\ ]{0,4}\.?\d.*)",
        # Not before a numbered list: a "1." that opens the next line, or that has a "2." below it.
        r"(?:^A:|\banswer(?: is\b:?|\**:))"
        r"(?![ \t]*\n\s*1[.)][ \t]+\S|[ \t*]*1[.)][ \t](?:.*\n){1,20}?[ \t]*2[.)][ \t])\s*(.+)",
    )
]


class Rule(Options):
    """A built-in part of a reward. Its fields are the part's `args`."""

    @property
    def judges(self) -> bool:
        """Whether it tells right from wrong, and so can serve as the task's check."""
        return True

    def score(self, problem: Problem, reply: str) -> Reward:
        raise NotImplementedError

    def __call__(self, turns: Sequence[Turn]) -> list[Reward]:
        rewards = []
        for problem, conversation in turns:
            try:
                rewards.append(self.score(problem, conversation[-1]["content"]))
            except StageError:
                raise
            except Exception as error:
                rewards.append(Reward(None, error=explain(error)))
        return rewards


class Exact(Rule):
    ignore_case: bool = False

    def score(self, problem: Problem, reply: str) -> Reward:
        given, wanted = visible(reply), reference(problem)
        same = given.casefold() == wanted.casefold() if self.ignore_case else given == wanted
        return _verdict(same, valid=bool(given) and given.count("\n") <= wanted.count("\n"))


class Numeric(Rule):
    tolerance: float = 1e-6
    """Absolute."""

    def score(self, problem: Problem, reply: str) -> Reward:
        given, wanted = final_number(visible(reply)), final_number(reference(problem))
        if wanted is None:
            raise ValueError(f"the answer {reference(problem)[-60:]!r} holds no number")
        return _verdict(given is not None and abs(given - wanted) <= self.tolerance, valid=given is not None)


class Regex(Rule):
    """With a group, its text in the last match must be the answer. Without one, any match scores."""

    pattern: Pattern

    @property
    def judges(self) -> bool:
        return re.compile(self.pattern).groups > 0

    def score(self, problem: Problem, reply: str) -> Reward:
        matches = list(re.finditer(self.pattern, reply.strip()))
        if not self.judges:
            return Reward(float(bool(matches)), valid=bool(matches))
        return _verdict(bool(matches) and (matches[-1][1] or "").strip() == reference(problem), valid=bool(matches))


class JsonFields(Rule):
    """The share of fields that are right. Fields that the answer lacks count as wrong, unless `fields` is given."""

    fields: list[str] = Field(default_factory=list)

    def score(self, problem: Problem, reply: str) -> Reward:
        given, wanted = json_object(visible(reply)), json_object(reference(problem))
        if wanted is None:
            raise ValueError(f"the answer {reference(problem)[:60]!r} is not a JSON object")
        if given is None:
            return _verdict(False, valid=False)
        if missing := [name for name in self.fields if name not in wanted]:
            raise ValueError(f"the answer has no field {missing[0]!r}")
        names = self.fields or list(wanted.keys() | given.keys())
        right = sum(name in given and name in wanted and _same(given[name], wanted[name]) for name in names)
        return Reward(right / len(names) if names else 1.0, correct=right == len(names))


class ByAnswerKind(Rule):
    """The check behind a reward of the user's own: the answer's form decides how it is compared."""

    def score(self, problem: Problem, reply: str) -> Reward:
        answer = reference(problem)
        if answer.startswith("{") and json_object(answer) is not None:
            return JsonFields().score(problem, reply)
        is_code = re.match(r"0\d", answer)  # 007 is a label, not seven
        if (NUMBER.fullmatch(answer) and not is_code) or ANSWER_MARKERS[2].search(answer):
            return Numeric().score(problem, reply)
        candidates = [visible(reply), *marked_answers(visible(reply))[:1]]
        return _verdict(_loose(answer) in map(_loose, candidates), valid=bool(visible(reply)))


class ReasoningGym(Rule):
    """Scores the tasks of the optional `reasoning-gym` package with their own verifiers."""

    def score(self, problem: Problem, reply: str) -> Reward:
        if "reasoning_gym" not in problem.info:  # a row of another source in the mix
            return ByAnswerKind().score(problem, reply)
        text = visible(reply)
        given = (marked_answers(text)[0] if "</answer>" in text and marked_answers(text) else text).strip()
        entry = {
            "question": problem.messages[-1]["content"],
            "answer": problem.answer,
            "metadata": problem.info["metadata"],
        }
        value = float(_verifier(problem.info["reasoning_gym"])(given, entry))
        return Reward(value, correct=value >= 1, valid=bool(given))


@cache
def _verifier(task: str) -> Any:
    return library().get_score_answer_fn(task)


def reference(problem: Problem) -> str:
    """The answer, or in a chat the first demonstrated reply."""
    if problem.answer is not None:
        return problem.answer.strip()
    if not problem.demonstration:
        raise ValueError("the row has no answer to compare with. Name its column: task.answer=COLUMN")
    return visible(problem.demonstration[0]["content"])


def visible(reply: str) -> str:
    """A reply without its thinking. One that never stops thinking has said nothing."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


def marked_answers(text: str) -> list[str]:
    return [found[-1] for marker in ANSWER_MARKERS if (found := marker.findall(text))]


def final_number(text: str) -> Fraction | None:
    """The first number after an answer marker (and after any `=` there), or else the last number of all."""
    text = re.sub(r"\\[dt]?frac\{-", r"-\\frac{", LATEX_THOUSANDS.sub(",", text))
    for marked in marked_answers(text):
        if match := NUMBER.search(re.split(r"\.\s", marked)[0].rpartition("=")[2]):
            return _number(match)
    matches = list(NUMBER.finditer(text))
    return _number(matches[-1]) if matches else None


def json_object(text: str) -> dict[str, Any] | None:
    """The object that starts at the first brace. Prose or a code fence may surround it."""
    try:
        found: dict[str, Any] = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        return None
    return found


def _number(match: re.Match[str]) -> Fraction | None:
    divisor = int(match["under"] or match["divisor"] or 1)
    if divisor == 0:
        return None
    size = Fraction(match["over"] or match["digits"].replace(",", "")) * Fraction(10) ** int(match["power"] or 0)
    return (-size if match["sign"] else size) / divisor


def _same(given: Any, wanted: Any) -> bool:
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


def _loose(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .\"'`*")


def _verdict(correct: bool, valid: bool) -> Reward:
    return Reward(float(correct), correct=correct, valid=valid)
