"""What a template writes around a reply and its reasoning. It is used both to write a reply and to read one."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from workers.chat.call_syntax import CallSyntax, loosely
from workers.chat.template import ASKED, QUESTION, REPLIED, REPLY, THOUGHT, ChatTemplate, Refusal, calling, tools_of
from workers.data.problem import Message
from workers.stage.files import JsonObject

_THINK, _END_THINK = "<think>\n", "\n</think>\n\n"
_INLINE_THINKING = re.compile(r"\s*(?:<think>|(?!.*<think>))(.*?)</think>\s*(.*)", re.DOTALL)
_TAG, _HIDDEN_TAG = re.compile(r"(</?)think>"), re.compile(r"(</?)hidden7f3a9c>")
# gpt-oss may name its answer's format, and writes the text before a call in a channel that its template lacks.
_OTHER_CHANNEL = re.compile(r"\A<\|channel\|>(?:final|commentary) ?(?:<\|constrain\|>\w+)?<\|message\|>")
# What a prompt and a finished reply have in common may end inside a tag, or with one that belongs to the reply.
_NOT_HEADER = re.compile(r"(?:</?think>\s*)*(?:<[^<>]*|\[[^\[\]]*)?\Z")


class ReplyMarkup:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        prompt, plain = self._after_question([], as_prompt=True), self._after_question([REPLY])
        if REPLIED not in plain:
            raise Refusal("the model's chat template does not write the assistant's replies. Choose another model.")
        thinking = self._after_question([REPLY | {"reasoning_content": THOUGHT}])
        if THOUGHT not in thinking:
            thinking = self._with_thinking_of_calls(plain)
        self._header = _NOT_HEADER.sub("", os.path.commonprefix([prompt, plain, thinking]), count=1)
        if thinking.startswith(self._header + THOUGHT):  # Every reply opens its thinking, with the header's last tag.
            self._header = self._header.rpartition("<")[0]
        self.opening = prompt.removeprefix(self._header)
        """How a prompt begins the reply, such as with `<think>`."""
        before, _, self.after_last = plain.removeprefix(self._header).partition(REPLIED)

        self._think, self.end_think = _THINK, _END_THINK
        if THOUGHT in thinking:
            self._think, _, rest = thinking.removeprefix(self._header).partition(THOUGHT)
            rest = rest.partition(REPLIED)[0]
            self.end_think = rest.removesuffix(before) if rest.removesuffix(before).strip() else rest
        inline = self._after_question([REPLY | {"content": f"{_THINK}{THOUGHT}{_END_THINK}{REPLIED}"}])
        self.thinks = THOUGHT in thinking or THOUGHT not in inline or "think>" in self.opening
        """Whether the template knows reasoning at all. If not, `<think>` is text like any other."""
        self._opened = re.compile(rf"\s*{loosely(self._think.strip())}")
        self._closed = re.compile(rf"{loosely(self.end_think.strip())}\s*")
        self._prompt_closes = bool(self._closed.search(self.opening))
        self._prompt_opens = self.thinks and bool(self._opened.match(self.opening)) and not self._prompt_closes
        self._never_closes = not self._closed.search(before)
        self._before = self._closed.split(before)[-1] if self.thinks else before

    def write(self, history: Sequence[Message], reply: Message, prompt: str) -> tuple[str, list[str]]:
        """The reply as it follows the prompt, and what was lost or changed on the way.

        That is the rest of the whole chat, unless the template writes a prompt otherwise. Then the prompt wins, since
        it is what the model will be given.
        """
        reply, notes = dict(reply), []
        # A lone closing tag is that of a prompt's thinking only in a template that has such tags.
        tagged = "</think>" in self.end_think or reply["content"].lstrip().startswith("<think>")
        if self.thinks and tagged and (inline := _INLINE_THINKING.fullmatch(reply["content"])):
            reasoning = "\n\n".join(filter(None, (reply.get("reasoning_content"), inline[1].strip())))
            reply |= {"content": inline[2], "reasoning_content": reasoning}
        if self.thinks and "</think>" in self.end_think and _TAG.search(reply["content"]):
            notes.append("a reply has a <think> or </think> that is not of a block at its start. It is trained as text")
            # The template would cut the reply at such a tag.
            reply["content"] = _TAG.sub(r"\1hidden7f3a9c>", reply["content"])
        reasoning = reply.pop("reasoning_content", "")
        has_opening = prompt.endswith(self.opening)
        if reasoning and not self.thinks:
            notes.append("reasoning is not trained: the chat template has no place for it. Put it into the content")
        elif reasoning and self._prompt_closes and has_opening:
            notes.append("reasoning is not trained: the prompt closes the thinking. Turn it on in chat_template_kwargs")
        elif reasoning:
            reply["reasoning_content"] = reasoning

        whole = self._template.render([*history, reply], as_prompt=False)
        text = whole.removeprefix(prompt)
        if not whole.startswith(prompt):
            question = QUESTION | ({"tools": tools} if (tools := tools_of(history)) else {})
            alone = self._template.render([question, reply], as_prompt=False).rpartition(ASKED)[2]
            text = (
                self._after_opening(alone.removeprefix(self._header))
                if has_opening
                else alone.removeprefix(self._header)
            )

        is_open = self._prompt_opens and has_opening
        if reply.get("reasoning_content") and reasoning.strip() not in text:
            # Such a template strips the thinking from every reply, although its model writes some.
            rest = self._closed.split(text, maxsplit=1)[-1]
            text = ("" if is_open else self._think) + reasoning + self.end_think + rest
        elif is_open and not self._closed.search(text):
            notes.append("the prompt opens the thinking and the reply has none, so it is taught to close it at once")
            # A second line end would join the prompt's in one token, which no prompt ends with.
            text = (self.end_think.lstrip() if prompt[-1].isspace() else self.end_think) + text
        return _HIDDEN_TAG.sub(r"\1think>", text), notes

    def read(self, text: str, prompt: str, tools: list[JsonObject] | None, ended: bool) -> Message:
        """A sampled reply, without its end token, as a message. `prompt` need only be the prompt's end."""
        message: Message = {"role": "assistant"}
        # After a tool's result, some templates leave it to the model to open its turn.
        tails = (self._header[at:] for at, character in enumerate(self._header) if character == "<")
        text = text.removeprefix(next(filter(text.startswith, tails), ""))
        is_open = self._prompt_opens and prompt.rstrip().endswith(self.opening.strip())
        opened = None if is_open or not self.thinks else self._opened.match(text)
        thoughts = []
        if is_open or opened:
            thought, *rest = self._closed.split(text[opened.end() if opened else 0 :], maxsplit=1)
            # An adapter that was trained on such a template's whole chats answers right after the tag, and stops.
            if rest or not (is_open and ended and self._never_closes):
                thoughts, text = [thought], "".join(rest)
        elif self.thinks and (closed := self._closed.match(text.lstrip())):
            text = text.lstrip()[closed.end() :]
        while thoughts and (again := self._opened.match(text)):
            thought, *rest = self._closed.split(text[again.end() :], maxsplit=1)
            thoughts, text = [*thoughts, thought], "".join(rest)
        if reasoning := "\n\n".join(filter(None, map(str.strip, thoughts))):
            message["reasoning_content"] = reasoning

        if self.calls and (found := self.calls.read(text, tools or [])):
            # Whoever offers no tools may have a protocol of their own, and reads the calls from the text.
            text, message["tool_calls"] = found[0] if tools else text, found[1]
        if self._before:
            text = re.sub(rf"\A\s*{loosely(self._before)}", "", _OTHER_CHANNEL.sub("", text))
            text = text.removesuffix(self._header)
        return message | {"content": text}

    @cached_property
    def calls(self) -> CallSyntax | None:
        def written(question: Message, reply: Message) -> str:
            text = self._template.render([question, reply], as_prompt=False).rpartition(ASKED)[2]
            text = text.removeprefix(self._header).removesuffix(self.after_last)
            no_thinking = rf"(?:{self._opened.pattern})?\s*{self._closed.pattern}"
            return re.sub(rf"\A(?:{no_thinking})?{loosely(self._before)}|\A{no_thinking}", "", text)

        with suppress(Refusal):
            return CallSyntax.learn(written)
        return None

    def _with_thinking_of_calls(self, plain: str) -> str:
        """Some templates show reasoning only in a reply that has calls, although their model writes it in any."""
        with suppress(Refusal):
            before, *rest = plain.partition(REPLIED)
            call = self._after_question([calling({})]).removeprefix(before)
            text = self._after_question([calling({}) | {"reasoning_content": THOUGHT}])
            if THOUGHT in text and text.endswith(call):
                return text.removesuffix(call) + "".join(rest)
        return plain

    def _after_opening(self, text: str) -> str:
        """A finished reply, less what the prompt has already written of it."""
        if self._prompt_closes:
            return self._closed.split(text, maxsplit=1)[-1]
        if self._prompt_opens and (opened := self._opened.match(text)):
            return text[opened.end() :].removeprefix(self.opening[len(self.opening.rstrip()) :])
        return text

    def _after_question(self, replies: list[Message], as_prompt: bool = False) -> str:
        return self._template.render([QUESTION, *replies], as_prompt=as_prompt).rpartition(ASKED)[2]
