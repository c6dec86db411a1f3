"""Decides what each parameter of a user's reward function gets: by its name first, and then by its position."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any

from workers.data.cells import parsed
from workers.data.problem import Message, Problem
from workers.data.records import Row, plain_name
from workers.stage.errors import StageError

REPLY_NAMES = ("reply", "completion", "response", "solution_str")
REPLY_FIELDS = ("reasoning", "tool_calls")
# Either may also be a column, such as the `text` of a classifier's prompt or the `output` of an instruction.
_LIKE_A_REPLY = re.compile(r"text|content|message|result|solution|output|generat\w+|pred(?:ict\w*)?|model_\w+")
_LIKE_AN_ANSWER = re.compile(r"(?:^|_)(?:answer|gold|expect|target|label|ref|correct|tru|gt|want|solution)")
_SURELY_AN_ANSWER = re.compile(
    r"(?:y_)?(?:gold|expected|reference|ref|correct|true|truth|gt|target|label)(?:_(?:answer|output|text|label))?"
)
_BY_NAME_ONLY = ("problem", "conversation", *REPLY_FIELDS, *(f"reply_{name}" for name in REPLY_FIELDS))


def offered_for(problem: Problem, conversation: list[Message]) -> dict[str, Any]:
    """What a function of one reply may ask for."""
    return {
        **reply_fields(conversation[-1]),
        **verl_fields(problem),
        **problem.info,
        **dict.fromkeys(REPLY_NAMES, conversation[-1]["content"]),
        "answer": problem.answer,
        "prompt": problem.messages[-1]["content"] if problem.messages else "",
        "problem": problem,
        "conversation": conversation,
    }


def reply_fields(reply: Message) -> dict[str, Any]:
    """The reply's `reasoning` and `tool_calls`. Each is also `reply_NAME`, in case a column has its name."""
    before, closed, _ = reply["content"].rpartition("</think>")
    inline = before.replace("<think>", "") if closed else reply["content"].partition("<think>")[2]
    fields = {"reasoning": reply.get("reasoning_content") or inline.strip(), "tool_calls": reply.get("tool_calls", [])}
    return fields | {f"reply_{name}": value for name, value in fields.items()}


def verl_fields(problem: Problem) -> dict[str, Any]:
    """What verl passes beside the reply."""
    row = problem.info
    truth = ground_truth(row)
    return {
        "data_source": row.get("data_source") or "",
        "ground_truth": problem.answer if truth is None else truth,
        "extra_info": parsed(row.get("extra_info")) or {},
    }


def ground_truth(row: Row) -> Any:
    """As the file has it: verl's functions also take lists and objects."""
    nested = parsed(row.get("reward_model"))
    return row.get("ground_truth", nested.get("ground_truth") if isinstance(nested, dict) else None)


class Binder:
    def __init__(self, name: str, function: Callable[..., Any], args: Mapping[str, Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._name, self._args = name, args
        self._named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self._said: set[str] = set()
        self.takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.names = [p.name for p in self._named]
        if not self.takes_any and (unknown := [arg for arg in args if arg not in self.names]):
            raise StageError(f"{name} has no parameter {unknown[0]!r}, which the reward's args give it")

    def bind_one(self, problem: Problem, conversation: list[Message]) -> tuple[list[Any], dict[str, Any]]:
        offered = offered_for(problem, conversation)
        offered["extra_info"] = verl_fields(problem)["extra_info"]
        for parameter in self._named:  # A default is better than our blank.
            if parameter.name in ("data_source", "extra_info") and parameter.default not in (None, parameter.empty):
                offered[parameter.name] = offered[parameter.name] or parameter.default
        known = {*map(plain_name, offered), *map(plain_name, self._args)}
        free = [p.name for p in self._named if plain_name(p.name) not in known and p.default is p.empty]

        reply = self._reply_parameter(known, free)
        if reply is not None:
            if reply not in REPLY_NAMES and not _LIKE_A_REPLY.fullmatch(reply) and reply in problem.info:
                self._say(f"gets the reply as {reply!r}. For the column of that name, add a parameter `reply`")
            offered[reply] = conversation[-1]["content"]
        for name in {*REPLY_FIELDS}.intersection(self.names, problem.info):
            if reply is None and "conversation" not in self.names:
                offered[name] = offered[f"reply_{name}"]  # Or it would see nothing of the reply.
            else:
                self._say(f"gets the column {name!r}. For the reply's own, name the parameter reply_{name}")
        # In `score(text, expected)` the names mean nothing to us, and the order does.
        rest = [name for name in free if name != reply]
        second = self.names[self._first_place() + 1 :][:1]
        if rest and problem.answer is not None and (rest[:1] == second or _LIKE_AN_ANSWER.search(rest[0])):
            offered[rest[0]] = problem.answer
        elif problem.answer is not None and not {"answer", "ground_truth"}.intersection(self.names):
            # In `score(reply, expected="")` the default only stands in for a missing answer.
            blank = [p.name for p in self._named if p.default is None or (isinstance(p.default, str) and not p.default)]
            for name in {*second}.intersection(blank) - known - {reply}:
                offered |= {name: problem.answer} if _SURELY_AN_ANSWER.fullmatch(name) else {}
        return self.bind(offered)

    def bind(self, offered: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        offered = offered | dict(self._args)
        by_plain_name = {plain_name(name): value for name, value in offered.items()}
        positional, named = [], dict(offered) if self.takes_any else {}
        for parameter in self._named:
            if plain_name(parameter.name) in by_plain_name:
                value = offered.get(parameter.name, by_plain_name[plain_name(parameter.name)])
            elif parameter.default is not parameter.empty:
                value = parameter.default
            else:
                raise StageError(
                    f"{self._name} asks for {parameter.name!r}, which is neither a column of the data nor in its args. "
                    f"It can have: {', '.join(offered)}. To rehearse on your own columns, set task.rehearsal=null."
                )
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                named[parameter.name] = value
        return positional, named

    def _first_place(self) -> int:
        """Where the reply and the answer begin. In `score(prompt, output)`, that is after the prompt."""
        is_named = {*REPLY_NAMES, "conversation"}.intersection(self.names)
        return int(self.names[:1] in (["prompt"], ["problem"]) and not is_named)

    def _reply_parameter(self, known: set[str], free: list[str]) -> str | None:
        if named := [name for name in self.names if name in REPLY_NAMES]:
            return named[0]
        first = next(iter(self.names[self._first_place() :]), None)
        if first is None:
            return None
        is_known, spare = plain_name(first) in known, [name for name in free if name != first]
        like_a_reply = [name for name in spare if _LIKE_A_REPLY.fullmatch(name) and name != "solution"]
        if _LIKE_A_REPLY.fullmatch(first):
            return like_a_reply[0] if is_known and like_a_reply else first
        if not is_known:
            # As in `score(reference, hypothesis)`. A classifier's reply may well be called `label`.
            if _SURELY_AN_ANSWER.fullmatch(first) and first != "label":
                like_a_reply += [name for name in spare if not _LIKE_AN_ANSWER.search(name.removesuffix("_answer"))]
            return like_a_reply[0] if _LIKE_AN_ANSWER.search(first) and like_a_reply else first
        has_answer = {"answer", "ground_truth"}.intersection(self.names) - {first}
        unclaimed = like_a_reply or [name for name in spare if has_answer or not _LIKE_AN_ANSWER.search(name)]
        if first in ("data_source", "ground_truth", "extra_info"):
            columns = [name for name in self.names if _LIKE_A_REPLY.fullmatch(name) or name == "answer"]
            return next(iter(unclaimed or spare or columns), None)
        if first in _BY_NAME_ONLY or "conversation" in self.names:
            return like_a_reply[0] if like_a_reply else None
        if unclaimed:
            return unclaimed[0]
        # Every parameter has a name that we know. One must still see the reply.
        return None if {*_BY_NAME_ONLY[2:]}.intersection(self.names) and first != "answer" else first

    def _say(self, words: str) -> None:
        if words not in self._said:
            self._said.add(words)
            print(f"{self._name} {words}", file=sys.stderr, flush=True)
