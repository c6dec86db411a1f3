"""Hands a chat to a template in the form that this template reads, and finds what it leaves out.

Templates do not say what they can express, so each question is put to them as a small chat with marks in it.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

from workers.data.problem import Message
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

ASKED, REPLIED, THOUGHT, CALLED = "asked7f3a9c", "replied7f3a9c", "thought7f3a9c", "called7f3a9c"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": REPLIED}
_TOOL = {
    "type": "function",
    "function": {"name": CALLED, "description": CALLED, "parameters": {"type": "object", "properties": {}}},
}
QUESTION_WITH_TOOL: Message = QUESTION | {"tools": [_TOOL]}
# A template that reads the clock would give other tokens on another day. Llama 3's own fallback is this date.
_TODAY = datetime(2024, 7, 26)
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class Refusal(StageError):
    """The template cannot write this chat."""


def calling(*arguments: JsonObject) -> Message:
    """A reply that calls the tool of `QUESTION_WITH_TOOL`, once for each mapping."""
    calls = [{"type": "function", "function": {"name": CALLED, "arguments": each}} for each in arguments]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def tool_rounds(calls: int) -> list[Message]:
    """An agent's chat of every shape: calls that are answered, twice over, and a reply that the user answers."""
    answered = [calling(*[{THOUGHT: 1}] * calls), *[{"role": "tool", "content": ASKED}] * calls]
    return [QUESTION_WITH_TOOL, *answered, *answered, REPLY, QUESTION]


def tools_of(messages: Sequence[Message]) -> list[JsonObject] | None:
    return next((message["tools"] for message in messages if message.get("tools")), None)


class ChatTemplate:
    def __init__(self, tokenizer: Any, kwargs: Mapping[str, Any]) -> None:
        self._tokenizer, self._kwargs = tokenizer, {"strftime_now": _TODAY.strftime, **kwargs}
        self._losses: dict[object, list[str]] = {}
        self._wants_parts = False
        if not self._shows(ASKED, [QUESTION], as_prompt=True):
            self._wants_parts = self._shows(ASKED, [_in_parts(QUESTION)], as_prompt=True)
            if ASKED not in self.render([QUESTION], as_prompt=True):
                raise Refusal("the model's chat template does not write the user's message. Choose another model.")

    def render(self, messages: Sequence[Message], *, as_prompt: bool) -> str:
        return self._apply(self._in_dialect(messages), as_prompt)

    def losses(self, messages: Sequence[Message], *, last_only: bool = False) -> list[str]:
        """What the template changes or leaves out of a prompt, or of a chat's last reply.

        It refuses where the chat would no longer make sense. Chats of one shape share the answer.
        """
        shape = (
            last_only,
            *((m["role"], bool(m.get("content")), len(m.get("tool_calls", ())), "tools" in m) for m in messages),
        )
        if shape not in self._losses:
            self._losses[shape] = list(dict.fromkeys(self._find_losses(messages, last_only)))
        return self._losses[shape]

    def answers_calls(self, at_once: int) -> bool:
        """Whether it shows all of an agent's chat: the tools, so many calls in a reply, and their results."""
        try:
            return not self.losses(tool_rounds(at_once))
        except Refusal:
            return False

    @cached_property
    def reasoning_key(self) -> str | None:
        """The field in which the template looks for a reply's reasoning."""
        return next((key for key in _REASONING_KEYS if self._shows(THOUGHT, [QUESTION, REPLY | {key: THOUGHT}])), None)

    @cached_property
    def takes_several_calls(self) -> bool:
        return self._shows(THOUGHT, self._in_dialect([QUESTION_WITH_TOOL, calling({CALLED: 1}, {THOUGHT: 1})]))

    @cached_property
    def _has_system_role(self) -> bool:
        return self._shows(THOUGHT, [{"role": "system", "content": THOUGHT}, QUESTION], as_prompt=True)

    @cached_property
    def _call_form(self) -> Callable[[Message], Message]:
        """The first way of writing calls in which the template shows the arguments, and not as Python would."""
        for form in (dict, _arguments_as_text, lambda reply: _no_content(_arguments_as_text(reply)), _flattened):
            chat = [QUESTION_WITH_TOOL, form(_with_ids(calling({THOUGHT: 1}), 0))]
            if self._shows(THOUGHT, chat) and not self._shows(f"{{'{THOUGHT}'", chat):
                return form
        return dict if self._shows(CALLED, [QUESTION, calling({})]) else _flattened

    @cached_property
    def _needs_call_ids(self) -> bool:
        reply = calling({THOUGHT: 1})
        bare, with_ids = ([QUESTION_WITH_TOOL, self._call_form(each)] for each in (reply, _with_ids(reply, 0)))
        return self._shows(THOUGHT, with_ids) and not self._shows(THOUGHT, bare)

    def _in_dialect(self, messages: Sequence[Message]) -> list[Message]:
        if any(message["role"] == "system" for message in messages) and not self._has_system_role:
            messages = list(_system_into_user(messages))
        chat: list[Message] = []
        unanswered: list[JsonObject] = []
        for message in messages:
            if message.get("reasoning_content") and self.reasoning_key:
                message = dict(message)
                message[self.reasoning_key] = message.pop("reasoning_content")
            if message.get("tool_calls"):
                message = message | {"tool_calls": list(map(typed_call, message["tool_calls"]))}
                message = _with_ids(message, len(chat)) if self._needs_call_ids else message
                unanswered, message = list(message["tool_calls"]), self._call_form(message)
            elif message["role"] == "tool" and unanswered:
                # Results follow in the order of the calls, unless they say otherwise.
                ids, answered = [call.get("id") for call in unanswered], message.get("tool_call_id", "")
                call = unanswered.pop(ids.index(answered) if answered in ids else 0)
                known = {"name": call["function"]["name"]} | ({"tool_call_id": call["id"]} if "id" in call else {})
                message = known | message
            chat.append(message)
        return chat

    def _apply(self, chat: Sequence[Message], as_prompt: bool) -> str:
        plain = [{name: value for name, value in message.items() if name != "tools"} for message in chat]
        kwargs = self._kwargs | ({"tools": tools} if (tools := tools_of(chat)) else {})
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(_in_parts, plain)) if self._wants_parts else plain,
                tokenize=False,
                add_generation_prompt=as_prompt,
                **kwargs,
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            roles = ", ".join(message["role"] for message in chat)
            raise Refusal(
                f"the model's chat template refuses a chat with the roles {roles}: {error}. "
                "Change the task's messages, or choose another model."
            ) from None
        return text

    def _shows(self, mark: str, chat: Sequence[Message], as_prompt: bool = False) -> bool:
        try:
            return mark in self._apply(chat, as_prompt)
        except Refusal:
            return False

    def _find_losses(self, messages: Sequence[Message], last_only: bool) -> Iterator[str]:
        marked = [_marked(message, at) for at, message in enumerate(messages)]
        text = self.render(marked, as_prompt=not last_only)
        for message in marked[-1:] if last_only else marked:
            calls = [call["function"] for call in message.get("tool_calls", ())]
            if missing := sum(call["name"] not in text for call in calls):
                raise Refusal(
                    f"a reply has tool_calls, and the model's chat template leaves out {missing} of the {len(calls)}. "
                    "Choose a model whose template shows them. Or write the calls into the text, and give the source "
                    "'tool_markup: keep'."
                )
            if message["content"] not in text and not calls:
                raise Refusal(
                    f"the model's chat template leaves out a {message['role']} message, in a chat with the roles "
                    f"{', '.join(m['role'] for m in marked)}. Change the task's messages, or choose another model."
                )
            if any(key not in text for call in calls for key in call["arguments"]):
                yield "the chat template leaves out the arguments of tool calls"
            if message["content"] not in text:
                yield "the chat template leaves out the text beside a reply's tool calls"
            if message["role"] == "system" and not self._has_system_role:
                yield "the chat template has no system role, so the system text opens the user's turn"
            if "tools" in message and CALLED not in self.render([QUESTION_WITH_TOOL], as_prompt=True):
                yield "the chat template does not show the tools. Describe them in the system message"


def _marked(message: Message, at: int) -> Message:
    """A message of the same shape, each of whose texts can be found in what the template writes."""
    marked: Message = {"role": message["role"], "content": f"{REPLIED}_{at}_" if message.get("content") else ""}
    if calls := message.get("tool_calls"):
        marks = [f"_{at}_{number}_" for number in range(len(calls))]
        marked["tool_calls"] = [{"name": CALLED + mark, "arguments": {THOUGHT + mark: 1}} for mark in marks]
        marked["tool_calls"] = list(map(typed_call, marked["tool_calls"]))
    return marked | ({"tools": [_TOOL]} if "tools" in message else {})


def _system_into_user(messages: Sequence[Message]) -> Iterator[Message]:
    waiting: list[Message] = []
    for message in messages:
        if message["role"] == "system":
            waiting.append(message)
        elif message["role"] == "user":
            yield message | {"content": "\n\n".join(each["content"] for each in (*waiting, message))}
            waiting = []
        else:
            yield message
    yield from waiting


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"] or ""}]}


def typed_call(call: JsonObject) -> JsonObject:
    """A corpus of an earlier release has calls as the file had them, and an environment may write its own."""
    function = dict(call.get("function") or call)
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        raise Refusal(f"the arguments of a tool call are not JSON: {arguments[:60]!r}") from None
    typed = {"type": "function", "function": {"name": function.get("name"), "arguments": arguments}}
    return ({"id": call["id"]} if call.get("id") else {}) | typed


def _flattened(reply: Message) -> Message:
    return reply | {"tool_calls": [call | call["function"] for call in reply["tool_calls"]]}


def _with_ids(reply: Message, at: int) -> Message:
    # Mistral's templates want nine letters or digits.
    return reply | {"tool_calls": [{"id": f"c{at:04}n{n:03}"} | call for n, call in enumerate(reply["tool_calls"])]}


def _arguments_as_text(reply: Message) -> Message:
    def as_text(function: JsonObject) -> JsonObject:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    return reply | {"tool_calls": [call | {"function": as_text(call["function"])} for call in reply["tool_calls"]]}


def _no_content(reply: Message) -> Message:
    return reply | {"content": None}
