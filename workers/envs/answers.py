"""Rules that compare a reply with the problem's answer."""

import json
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import Field, PositiveFloat

from workers.chat.offering import is_final, runs_tools
from workers.data.generators.gym import library
from workers.data.problem import Message, Problem
from workers.data.settings import Pattern
from workers.envs.env import Reward, Turn
from workers.envs.math_client import compare_formulas
from workers.envs.reading.choices import as_choice, chosen_letter
from workers.envs.reading.formulas import final_formula, gold_formula, is_formula
from workers.envs.reading.markers import HASHED, marked, marked_answers, unwrapped
from workers.envs.reading.numbers import NUMBER, final_number
from workers.envs.user_code import explain
from workers.stage.errors import StageError
from workers.stage.settings import Options


class Rule(Options):
    """A built-in part of a reward. Its fields are the part's `args`."""

    @property
    def judges(self) -> bool:
        """Whether it tells right from wrong, and so can serve as the task's check."""
        return True

    def score(self, problem: Problem, reply: str) -> Reward:
        raise NotImplementedError

    def score_message(self, problem: Problem, reply: Message) -> Reward:
        return self.score(problem, reply["content"])

    def __call__(self, turns: Sequence[Turn]) -> list[Reward]:
        rewards = []
        for problem, conversation in turns:
            reply = conversation[-1]
            if runs_tools(problem.messages) and not is_final(reply):
                reply = {"role": "assistant", "content": ""}  # It was cut off, and a call's arguments are no answer.
            try:
                rewards.append(self.score_message(problem, reply))
            except StageError:
                raise
            except Exception as error:
                rewards.append(Reward(None, error=explain(error)))
        return rewards


class Exact(Rule):
    ignore_case: bool = False

    def score_message(self, problem: Problem, reply: Message) -> Reward:
        return _by_calls(problem, reply) or self.score(problem, reply["content"])

    def score(self, problem: Problem, reply: str) -> Reward:
        given, wanted = visible(reply), reference(problem)
        if (letter := as_choice(wanted)) and (chosen := chosen_letter(given)):
            given, wanted = chosen, letter
        same = given.casefold() == wanted.casefold() if self.ignore_case else given == wanted
        return _verdict(same, valid=bool(given) and given.count("\n") <= wanted.count("\n"))


class Numeric(Rule):
    tolerance: float = 1e-6
    """Absolute."""

    def score(self, problem: Problem, reply: str) -> Reward:
        given, wanted = final_number(visible(reply)), final_number(reference(problem), gold=True)
        if wanted is None:
            raise ValueError(
                f"the answer {reference(problem)[-60:]!r} is not one number. For formulas, set task.reward=math"
            )
        return _verdict(given is not None and abs(given - wanted) <= self.tolerance, valid=given is not None)


class Math(Rule):
    timeout: PositiveFloat = 5
    """Seconds of processor time for one reply. One that takes longer is wrong."""

    def score(self, problem: Problem, reply: str) -> Reward:
        answer, given = reference(problem), final_formula(visible(reply))
        wanted = gold_formula(answer)
        verdict = compare_formulas(wanted, given, self.timeout) if wanted else "bad_gold"
        if verdict == "timeout":
            if wanted is None or compare_formulas(wanted, "0", self.timeout) == "timeout":
                raise ValueError(f"the answer {answer[-60:]!r} takes over {self.timeout:g} s to work out")
            print(f"math: {given!r:.60} counts as wrong after {self.timeout:g} s", file=sys.stderr, flush=True)
        if verdict == "bad_gold":
            raise ValueError(f"the answer {answer[-60:]!r} cannot be read as mathematics. Write it as LaTeX")
        return _verdict(verdict == "equal", valid=verdict in ("equal", "different"))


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

    def score_message(self, problem: Problem, reply: Message) -> Reward:
        return _by_calls(problem, reply) or self.score(problem, reply["content"])

    def score(self, problem: Problem, reply: str) -> Reward:
        answer, text = reference(problem), visible(reply)
        if answer.startswith("{") and json_object(answer) is not None:
            return JsonFields().score(problem, reply)
        is_code = re.match(r"0\d", answer)  # 007 is a label, not seven
        is_number = (NUMBER.fullmatch(answer) and not is_code) or HASHED in dict(marked(answer))
        if is_number and final_number(answer, gold=True) is not None:
            verdict = Numeric().score(problem, reply)
            return verdict if verdict.valid or "\\boxed" not in text else Math().score(problem, reply)
        if (letter := as_choice(answer)) and (chosen := chosen_letter(text)):
            return _verdict(chosen.casefold() == letter.casefold(), valid=True)
        if not letter and _loose(answer) != _loose(text) and is_formula(answer):
            with suppress(ValueError):  # It only looked like mathematics.
                return _verdict(bool(Math().score(problem, reply).correct), valid=bool(text))
        claims = [] if letter else marked_answers(text)[:1]
        return _verdict(_loose(answer) in map(_loose, [text, *claims, *map(unwrapped, claims)]), valid=bool(text))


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
    """The answer, or in a chat the demonstrated one."""
    if problem.answer is not None:
        return problem.answer.strip()
    if not problem.demonstration:
        raise ValueError("the row has no answer to compare with. Name its column: task.answer=COLUMN")
    if (reply := demonstrated_answer(problem)) is None or not (shown := visible(reply["content"])):
        raise ValueError("the demonstrated reply has no text, so there is no answer to compare with")
    return shown


def demonstrated_answer(problem: Problem) -> Message | None:
    """The first demonstrated reply. For an agent, the first that calls nothing, since its episode ends there."""
    is_agent = runs_tools(problem.messages)
    return next((turn for turn in problem.demonstration if not is_agent or is_final(turn)), None)


def visible(reply: str) -> str:
    """A reply without its thinking. One that never stops thinking has said nothing."""
    return reply.rpartition("</think>")[2].partition("<think>")[0].strip()


def is_empty(reply: Message) -> bool:
    return not (visible(reply["content"]) or reply.get("tool_calls"))


def _by_calls(problem: Problem, reply: Message) -> Reward | None:
    """The verdict where the right reply calls tools, or this one does nothing else. None leaves it to the text."""
    if runs_tools(problem.messages):  # An agent's calls are only its way to the answer.
        return None
    given = [call["function"] for call in reply.get("tool_calls", ())]
    if problem.answer is None and problem.demonstration and "tool_calls" in problem.demonstration[0]:
        wanted = [call["function"] for call in problem.demonstration[0]["tool_calls"]]
    elif given and not visible(reply["content"]):
        try:
            wanted = json.loads(reference(problem))
        except json.JSONDecodeError:
            return _verdict(False, valid=True)
    else:
        return None
    wanted = wanted if isinstance(wanted, list) else [wanted]
    return _verdict(len(given) == len(wanted) and all(call in given for call in wanted), valid=not is_empty(reply))


def json_object(text: str) -> dict[str, Any] | None:
    """The object that starts at the first brace. Prose or a code fence may surround it."""
    try:
        found: dict[str, Any] = json.JSONDecoder().raw_decode(text, text.index("{"))[0]
    except (ValueError, RecursionError):
        return None
    return found


def _same(given: Any, wanted: Any) -> bool:
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


def _loose(text: str) -> str:
    return " ".join(text.casefold().split()).strip(" .\"'`*")


def _verdict(correct: bool, valid: bool) -> Reward:
    return Reward(float(correct), correct=correct, valid=valid)
