"""The only owner of chat templates and loss masks, and of parsing a reply."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import zip_longest
from typing import Any, Literal, NamedTuple

from workers.chat import plain_tools
from workers.chat.call_syntax import is_sound
from workers.chat.end_tokens import EndTokens
from workers.chat.markup import ReplyMarkup
from workers.chat.offering import MALFORMED, runs_tools
from workers.chat.quoting import Quoting
from workers.chat.template import QUESTION, REPLIED, REPLY, ChatTemplate, Refusal, calling, tools_of
from workers.data.problem import Message, Problem
from workers.models.sample import Sample
from workers.stage.files import JsonObject

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
_LONGEST_OPENING = 64
_UNREADABLE = "that tool call could not be read. Write it again, whole and in the right form"


class _Form(NamedTuple):
    """One way of writing chats: the template's own, or that with tools in the plain form."""

    template: ChatTemplate
    markup: ReplyMarkup
    ends: EndTokens


class Renderer:
    def __init__(
        self,
        tokenizer: Any,
        template_kwargs: Mapping[str, Any] | None = None,
        stop_ids: Iterable[int] = (),
        untrained: Iterable[int] = (),
    ) -> None:
        """`stop_ids` are the model's own end tokens, and `untrained` the tokens that it cannot learn to write."""
        if not tokenizer.chat_template:
            print("The model has no chat template: using plain 'User:' and 'Assistant:' turns", flush=True)
            tokenizer.chat_template = _PLAIN_TEMPLATE
        self.tokenizer, self._declared, self._untrained = tokenizer, list(stop_ids), frozenset(untrained)
        self._kwargs = template_kwargs or {}
        self._own = self._form_with(ChatTemplate)
        self.end_id, self.stop_ids = self._own.ends.taught, self._own.ends.stops
        self.notes: Counter[str] = Counter()
        """What the template changed or left out, and in how many of the chats that became samples."""
        self._said: set[str] = set()

    def with_kwargs(self, template_kwargs: Mapping[str, Any] | None) -> "Renderer":
        return Renderer(self.tokenizer, template_kwargs, self._declared, self._untrained)

    @cached_property
    def tool_form(self) -> Literal["template", "plain"]:
        """How an agent's chat is written. The template must show all of it, and its calls must be readable."""
        is_read = self._own.markup.calls or getattr(self.tokenizer, "response_template", None)
        return "template" if is_read and self._own.template.answers_calls(1) else "plain"

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens of a chat, ending in the generation prompt."""
        if not messages:
            raise Refusal(
                "a row of plain text has no prompt to reply to. Set task.reward=null training_mode=sft-baseline"
            )
        template = self._form(messages).template
        self._say([*template.losses(messages), *self._form_notes(messages)])
        return self._encode(template.render(self._quoted(messages, messages), as_prompt=True))

    def reply(self, tokens: list[int], prompt: Sequence[int] = (), history: Sequence[Message] = ()) -> Message:
        """Sampled tokens as a message: the content, and apart from it any reasoning and calls."""
        form, tools = self._form(history), tools_of(history)
        reply = self._read(form, tokens, prompt, tools)
        if not (tools and runs_tools(history)):
            return reply
        calls, fault = reply.get("tool_calls", ()), None
        if not all(map(is_sound, calls)):
            fault = _UNREADABLE
        elif len(calls) > 1 and not form.template.answers_calls(2):
            fault = "make one tool call at a time"
        if fault:
            as_text = self._read(form, tokens, prompt, None)
            return {key: value for key, value in as_text.items() if key != "tool_calls"} | {MALFORMED: fault}
        if calls:  # A template may refuse an id that the model made up.
            reply["tool_calls"] = [{"type": "function", "function": call["function"]} for call in calls]
        is_begun = form.markup.calls and form.markup.calls.is_begun_in(reply["content"], tools)
        return reply | ({MALFORMED: _UNREADABLE} if is_begun else {})

    def bridge(self, chat: list[Message], reply_tokens: list[int], after: list[Message]) -> list[int]:
        """The tokens from the end token of the chat's last reply to the start of the next one.

        Appending them avoids tokenizing the reply again. The first is the end token that the template gives a reply
        which is not the last, and may differ from the one that was sampled.
        """
        template, _, ends = self._form(chat)
        chat, after = self._quoted(chat, chat), self._quoted(after, chat)
        # What was sampled is not rendered again, since a template may refuse it.
        *before, placeholder = (_placeholder(template, *pair) for pair in zip_longest(chat, [*chat[1:], *after[:1]]))
        answers_calls = "tool_calls" in placeholder
        self._say(template.losses([*before, placeholder, *after]))
        following = template.render([*before, placeholder, *after], as_prompt=True).rpartition(REPLIED)[2]
        if any(message["role"] == "system" and message["content"].strip() not in following for message in after):
            raise Refusal(
                "the environment sent a system message, which the model's chat template moves to the chat's start. "
                "Send it as the user's, or choose another model."
            )
        if reply_tokens[-1] not in self.stop_ids and not answers_calls:
            return ends.after_mark(following)
        # The model has itself written what comes before the end token.
        as_last = template.render([*before, placeholder], as_prompt=False).rpartition(REPLIED)[2]
        return ends.after_mark(following.removeprefix(ends.without_end(as_last, answers_calls)))

    def samples_of(self, problem: Problem, max_length: int) -> list[Sample]:
        """What SFT trains on. Only plain text is cut to `max_length`, into windows that leave nothing out."""
        if not problem.messages:
            return self._windows(problem.demonstration[0]["content"], max_length)
        try:
            return self.supervised_samples(problem.messages, problem.demonstration)
        except Refusal as refusal:
            asked = next((message["content"] for message in problem.messages if message["role"] == "user"), "")
            raise Refusal(f"in the row that asks {asked[:60]!r}, {refusal}") from None

    def counted_notes(self, rows: int) -> list[str]:
        return [f"In {count:,} of {rows:,} rows, {note}" for note, count in self.notes.items()]

    def supervised_samples(self, prompt: list[Message], demonstration: list[Message]) -> list[Sample]:
        """Samples in which the demonstration's replies and their end tokens, and nothing else, carry loss.

        Each reply follows the prompt that inference would give it, and both are encoded as one text. A chat is one
        sample, unless the template rewrites earlier turns, as those that drop old thinking do.
        """
        samples: list[Sample] = []
        template, markup, ends = self._form(prompt)
        prompt, demonstration = self._quoted(prompt, prompt), self._quoted(demonstration, prompt)
        notes = self._form_notes(prompt)
        if runs_tools(prompt) and not any(message.get("tool_calls") for message in demonstration):
            notes.append("the demonstration calls none of the task's tools, which teaches the model to do without")
        for turn, message in enumerate(demonstration):
            if message["role"] != "assistant" or message.get("loss") is False:
                continue
            history = [*prompt, *demonstration[:turn]]
            notes += template.losses(history) + template.losses([*history, message], last_only=True)
            opening = template.render(history, as_prompt=True)
            reply, changes = markup.write(history, message, opening)
            tokens = self._encode(opening + ends.ended(reply, has_calls=bool(message.get("tool_calls"))))
            prefix = self._encode(opening)
            start = len(os.path.commonprefix([prefix, tokens]))
            notes += changes + ends.notes
            unshown = (m.get("reasoning_content", "").strip() for m in history if m.get("loss") is False or m in prompt)
            if any(reasoning not in opening for reasoning in unshown):
                notes.append("the chat template leaves out the reasoning of a reply that is only context")
            if start < len(prefix):
                notes.append("the prompt's last token joins the reply's first, so inference starts from another token")
            if not self.stop_ids.isdisjoint(tokens[start:-1]):
                notes.append("a reply's text holds an end token, which teaches the model to stop there")
            targets = list(range(start, len(tokens)))
            if samples and tokens[: len(samples[-1].tokens)] == samples[-1].tokens:
                targets = samples.pop().targets + targets
            samples.append(Sample(tokens, targets, [1.0] * len(targets)))
        self.notes.update(dict.fromkeys(notes, 1))
        return samples

    def reply_tokens(self, content: str) -> list[int]:
        """What a model would write that gives this reply, as SFT teaches it."""
        template, markup, ends = self._own
        opening = template.render([QUESTION], as_prompt=True)
        reply, _ = markup.write([QUESTION], {"role": "assistant", "content": content}, opening)
        return self._encode(ends.ended(reply, has_calls=False))

    def _read(self, form: _Form, tokens: list[int], prompt: Sequence[int], tools: list[JsonObject] | None) -> Message:
        ended = tokens[-1] in self.stop_ids
        text = self._decode(tokens[:-1] if ended else tokens)
        bare = text.removesuffix(form.ends.before_end) if ended else text
        learned = form.markup.read(bare, self._decode(prompt[-_LONGEST_OPENING:]), tools, ended)
        only_thinks = not learned["content"] and "tool_calls" not in learned
        if prompt and form is self._own and getattr(self.tokenizer, "response_template", None) and not only_thinks:
            with suppress(Exception):  # A malformed call may fail it in any way, and stays in the content.
                parsed = _as_message(self.tokenizer.parse_response(text, prefix=self._decode(prompt), tools=tools))
                calls = parsed.get("tool_calls", ())
                # It completes a call that was cut off, and takes any JSON for one.
                if (tools and ended and all(map(_is_call, calls))) if calls else "tool_calls" not in learned:
                    return parsed
        return learned

    def _form(self, chat: Sequence[Message]) -> _Form:
        return self._agents_form if runs_tools(chat) else self._own

    @cached_property
    def _agents_form(self) -> _Form:
        return self._own if self.tool_form == "template" else self._form_with(plain_tools.PlainToolsTemplate)

    def _form_with(self, kind: type[ChatTemplate]) -> _Form:
        template = kind(self.tokenizer, self._kwargs)
        markup = ReplyMarkup(template)
        return _Form(template, markup, EndTokens(self.tokenizer, template, markup, self._declared, self._untrained))

    def _form_notes(self, chat: Sequence[Message]) -> list[str]:
        return [] if self._form(chat) is self._own else [plain_tools.NOTE]

    def _quoted(self, messages: list[Message], chat: Sequence[Message]) -> list[Message]:
        return self._quoting(messages) if runs_tools(chat) else messages

    @cached_property
    def _quoting(self) -> Quoting:
        return Quoting(self.tokenizer, self._agents_form.template)

    def _windows(self, text: str, size: int) -> list[Sample]:
        """Plain text gets no template, and all of it carries loss. Windows overlap by one token."""
        first = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]
        tokens = [*first, *self._encode(text), self._own.ends.of_text]
        windows = [tokens[start : start + size] for start in range(0, len(tokens) - 1, max(1, size - 1))]
        return [Sample(window, list(range(1, len(window))), [1.0] * (len(window) - 1)) for window in windows]

    def _say(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self._said:
                self._said.add(note)
                print(f"Note: {note}", flush=True)

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, tokens: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False))


def _placeholder(template: ChatTemplate, message: Message, following: Message | None) -> Message:
    """For a reply, one of the same shape with a mark, so that what the template writes after it can be found."""
    if message["role"] != "assistant":
        return message
    if not (message.get("tool_calls") and following and following["role"] == "tool"):
        return REPLY
    calls = message["tool_calls"][0 if template.takes_several_calls else -1 :]
    named = ((call, (call.get("function") or call)["name"]) for call in calls)
    marked = [call | {"function": {"name": name, "arguments": {REPLIED: 1}}} for call, name in named]
    return calling() | {"tool_calls": marked}


def _is_call(call: Any) -> bool:
    match call:
        case {"function": {"name": str(), "arguments": dict()}}:
            return True
    return False


def _as_message(parsed: Message) -> Message:
    reasoning = parsed.get("reasoning_content") or parsed.get("thinking") or parsed.get("reasoning")
    parts = {"reasoning_content": reasoning, "tool_calls": parsed.get("tool_calls")}
    return {"role": "assistant", "content": parsed.get("content") or ""} | {k: v for k, v in parts.items() if v}
