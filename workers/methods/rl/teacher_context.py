"""What the teacher reads and the policy does not: the template `rl.teacher_context`, filled in for an episode."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

from workers.data.cells import FIELD, NAME, Cells, text_of
from workers.data.problem import Message, Problem
from workers.data.records import UnusableRow
from workers.methods.rl.algorithm import Episode, Group
from workers.stage.errors import StageError, near_match

_OF_AN_EPISODE = ("reward", "env_feedback", "right_reply")
_OWN_FIELDS = ("answer", "demonstration", *_OF_AN_EPISODE)


def check_template(template: str, problems: Sequence[Problem]) -> None:
    for name in _fields(template):
        if name not in _OF_AN_EPISODE and not any(_of_problem(name, problem) for problem in problems):
            known = list(dict.fromkeys([*_OWN_FIELDS, *(column for problem in problems for column in problem.info)]))
            hint = "." if name in known else near_match(name, known) or f". It may name {', '.join(known)}."
            raise StageError(f"rl.teacher_context names {{{name}}}, which no training problem has{hint}")


def opening_with_context(template: str, episode: Episode, group: Group) -> list[Message] | None:
    """The episode's prompt, with the context after its last user message. None if a field is empty for it."""
    values = {name: _value(name, episode, group) for name in _fields(template)}
    if not all(values.values()):
        return None
    # As in `task.prompt`, other braces stay, and `{{name}}` is left as `{name}`.
    context = FIELD.sub(lambda m: f"{{{m[1]}}}" if NAME.fullmatch(m[1] or "") else values.get(m[2], m[0]), template)
    opening = list(episode.turns[0].history)
    at = max((at for at, message in enumerate(opening) if message["role"] == "user"), default=len(opening) - 1)
    opening[at] = opening[at] | {"content": f"{opening[at]['content']}\n\n{context}"}
    return opening


def _fields(template: str) -> list[str]:
    return [name for _, name in FIELD.findall(template) if NAME.fullmatch(name)]


def _value(name: str, episode: Episode, group: Group) -> str:
    match name:
        case "reward":
            return f"{episode.reward.value:g}"
        case "env_feedback":
            return _text(message for turn in episode.turns for message in turn.feedback)
        case "right_reply":
            right = (other for other in group.episodes if other is not episode and other.reward.is_right)
            best = max(right, key=lambda other: other.reward.value or 0.0, default=None)
            return _text(turn.reply for turn in best.turns) if best else ""
    return _of_problem(name, episode.problem)


def _of_problem(name: str, problem: Problem) -> str:
    if name == "answer":
        return problem.answer or ""
    if name == "demonstration":
        return _text(message for message in problem.demonstration if message["role"] == "assistant")
    with suppress(UnusableRow):  # Another environment's problems may have the column.
        return text_of(Cells(problem.info).value(name, "rl.teacher_context"))
    return ""


def _text(messages: Iterable[Message]) -> str:
    parts: list[str] = []
    for message in messages:
        parts += [message.get("reasoning_content", ""), message["content"]]
        parts += [json.dumps(call.get("function", call), ensure_ascii=False) for call in message.get("tool_calls", ())]
    return "\n".join(part.strip() for part in parts if part and part.strip())
