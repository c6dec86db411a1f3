"""The only owner of chat templates and loss masks."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from workers.data.problem import Message
from workers.models.sample import Sample
from workers.stage.errors import StageError

_PLAIN_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '' }}{{ '\n\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\n' }}{% endif %}"
)
# Stands for a reply, to find what a template writes after one.
_SENTINEL = "7f3a9c-reply-mark"
_SENTINEL_REPLY = {"role": "assistant", "content": _SENTINEL}
_GREETING = {"role": "user", "content": "Hello"}
_OPEN_THINKING = re.compile(r"<think>\s*\Z")


class Renderer:
    def __init__(
        self, tokenizer: Any, template_kwargs: Mapping[str, Any] | None = None, stop_ids: Iterable[int] = ()
    ) -> None:
        if not tokenizer.chat_template:
            print("The model has no chat template: using plain 'User:' and 'Assistant:' turns", flush=True)
            tokenizer.chat_template = _PLAIN_TEMPLATE
        self.tokenizer = tokenizer
        self._template_kwargs = dict(template_kwargs or {})
        self.end_id = self._find_end_id()
        self._end_text = self._decode([self.end_id])
        self.stop_ids = frozenset({self.end_id, tokenizer.eos_token_id, *stop_ids} - {None})
        self._template_closes_thinking = "</think>" in self._decode(self._reply_tokens([_GREETING], _SENTINEL_REPLY))

    def prompt(self, messages: list[Message]) -> list[int]:
        """The tokens of a chat, ending in the generation prompt."""
        return self._encode(self._text(messages, as_prompt=True))

    def reply(self, tokens: list[int], prompt: Sequence[int] = ()) -> Message:
        """Sampled tokens as a message, with the `<think>` that their prompt may have opened."""
        ended = tokens[-1] in self.stop_ids
        text = self._decode(tokens[:-1] if ended else tokens)
        opened = _OPEN_THINKING.search(self._decode(list(prompt[-16:])))
        # With some templates SFT teaches the model to answer right after the tag and stop. That is an answer.
        as_trained = ended and not self._template_closes_thinking and "</think>" not in text
        return {"role": "assistant", "content": opened[0] + text if opened and not as_trained else text}

    def bridge(self, before: list[Message], reply_tokens: list[int], after: list[Message]) -> list[int]:
        """The tokens between a sampled reply and the next one. Appending them avoids tokenizing the reply again."""
        text = self._text([*before, _SENTINEL_REPLY, *after], as_prompt=True).rpartition(_SENTINEL)[2]
        if text.lstrip().startswith(self._end_text):
            text = text.lstrip().removeprefix(self._end_text)
        return ([] if reply_tokens[-1] in self.stop_ids else [self.end_id]) + self._encode(text)

    def supervised_samples(self, prompt: list[Message], demonstration: list[Message]) -> list[Sample]:
        """Samples in which the demonstration's replies and their end tokens, and nothing else, carry loss.

        Each reply follows exactly the prompt that inference would give it. A chat is one sample, unless the
        template rewrites earlier turns, as those that drop old thinking do.
        """
        samples: list[Sample] = []
        for turn, message in enumerate(demonstration):
            if message["role"] != "assistant":
                continue
            history = [*prompt, *demonstration[:turn]]
            prefix = self.prompt(history)
            reply = self._reply_tokens(history, message)
            if message.get("tool_calls") and reply == self._reply_tokens(history, _without_calls(message)):
                raise StageError(
                    "a demonstration has tool_calls, which the model's chat template leaves out of the reply. "
                    "Write the calls into the message's content, or choose a model whose template shows them."
                )
            tokens = prefix + reply
            targets = list(range(len(prefix), len(tokens)))
            if samples and prefix[: len(samples[-1].tokens)] == samples[-1].tokens:
                targets = samples.pop().targets + targets
            samples.append(Sample(tokens, targets, [1.0] * len(targets)))
        return samples

    def _reply_tokens(self, history: list[Message], message: Message) -> list[int]:
        prefix, whole = self._text(history, as_prompt=True), self._text([*history, message], as_prompt=False)
        # Some templates open a reply differently in a prompt and in a finished chat. The prompt's wins.
        text = whole.removeprefix(prefix) if whole.startswith(prefix) else message["content"]
        if self._end_text in text:
            text = text.rpartition(self._end_text)[0]
        return [*self._encode(text), self.end_id]

    def _find_end_id(self) -> int:
        """The token with which the template ends a reply. It need not be the tokenizer's end of text."""
        chat = self._text([_GREETING, _SENTINEL_REPLY], as_prompt=False)
        following = self._encode(chat.rpartition(_SENTINEL)[2].lstrip())
        if following and following[0] in self.tokenizer.added_tokens_decoder:
            return following[0]
        if self.tokenizer.eos_token_id is None:
            raise StageError("the model's tokenizer has no end token. Set eos_token in its tokenizer_config.json.")
        return int(self.tokenizer.eos_token_id)

    def _text(self, messages: list[Message], *, as_prompt: bool) -> str:
        try:
            text: str = self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=as_prompt, **self._template_kwargs
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            roles = ", ".join(message["role"] for message in messages)
            raise StageError(
                f"the model's chat template refuses a chat with the roles {roles}: {error}. "
                "Change the task's messages, or choose another model."
            ) from None
        return text

    def _encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _decode(self, tokens: list[int]) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def _without_calls(message: Message) -> Message:
    return {name: value for name, value in message.items() if name != "tool_calls"}
