"""The tokens with which a reply ends. They need not be the tokenizer's end of text, nor the same for every reply."""

import os
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from workers.chat.markup import ReplyMarkup
from workers.chat.template import ASKED, QUESTION, QUESTION_WITH_TOOL, REPLIED, REPLY, ChatTemplate, Refusal, calling
from workers.stage.errors import StageError

_END_OF_TEXT = re.compile(r"<\|?(end_?of_?text|eos|/s)\|?>")


class EndTokens:
    def __init__(
        self,
        tokenizer: Any,
        template: ChatTemplate,
        markup: ReplyMarkup,
        declared: Sequence[int],
        untrained: Collection[int],
    ) -> None:
        self._tokenizer, self._template, self._added = tokenizer, template, tokenizer.added_tokens_decoder
        own = [token for token in (tokenizer.eos_token_id, *declared) if token is not None]
        between = template.render([QUESTION, REPLY, QUESTION], as_prompt=True).rpartition(REPLIED)[2]
        last, earlier = self._leading(markup.after_last), self._leading(between.partition(ASKED)[0])
        last = [token for token in last if self._text(token) not in markup.end_think] or last
        # With nothing after the last reply, the next turn's first token ends it.
        self._by_next_role = not markup.after_last.strip() and bool(earlier)
        candidates = (
            [token for token in last if token in own and token in earlier] + last + earlier[: self._by_next_role]
        )
        if not candidates and not own:
            raise StageError("the model's tokenizer has no end token. Set eos_token in its tokenizer_config.json.")
        self._of_reply = (candidates or own)[0]
        self._has_end = self._text(self._of_reply) in markup.after_last
        self._of_calls = self._end_of_calls()
        self.before_end = self.without_end(markup.after_last, has_calls=False)
        """What the template writes between a reply's text and its end token."""
        self.stops = frozenset({self._of_reply, self._of_calls, *own})

        # Whoever gave the model its template may have replaced its end token in every config.
        by_name = [token for token in self._added if _END_OF_TEXT.fullmatch(self._text(token))]
        usable = [token for token in (*own, *by_name) if token not in untrained]
        self.of_text = usable[0] if usable else self._of_reply
        self.taught = self._of_reply
        self.notes: list[str] = []
        if self._of_reply in untrained:
            self._replace_untrained(usable)

    def ended(self, reply: str, has_calls: bool) -> str:
        """A reply as the template writes it, up to and with its end token."""
        end = self._of_calls if has_calls and self._of_calls != self._of_reply else self.taught
        return self.without_end(reply, has_calls) + self._text(end)

    def without_end(self, reply: str, has_calls: bool) -> str:
        before, found, _ = reply.rpartition(self._text(self._of_calls if has_calls else self._of_reply))
        return before if found and self._has_end else reply

    def after_mark(self, text: str) -> list[int]:
        """The tokens that the text has when it follows a word. Alone, SentencePiece would put a space before it."""
        mark, whole = (self._tokenizer.encode(REPLIED + rest, add_special_tokens=False) for rest in ("", text))
        return list(whole[len(os.path.commonprefix([mark, whole])) :])

    def _replace_untrained(self, usable: list[int]) -> None:
        """LoRA leaves the head alone, and so cannot single out a token whose row is the same as other tokens'."""
        untrained = f"the model has never been trained on the template's end token {self._text(self._of_reply)}"
        if not usable:
            self.notes = [f"{untrained}, and has no other, so replies may never stop. Start from an instruct model"]
            return
        self.taught, self.stops = usable[0], self.stops | {usable[0]}
        self.notes = [f"{untrained}, so replies end with its own, {self._text(self.taught)}"]

    def _end_of_calls(self) -> int:
        # Two calls first, since a tag that closes each of them must not stop the reply.
        for chat in ([QUESTION_WITH_TOOL, calling(*[{REPLIED: 1}] * count)] for count in (2, 1)):
            with suppress(Refusal):
                _, found, closing = self._template.render(chat, as_prompt=False).rpartition(REPLIED)
                tokens = self.after_mark(closing.rstrip())
                if not found or self._of_reply in tokens:
                    break
                if self._by_next_role:
                    answered = self._template.render([*chat, {"role": "tool", "content": ASKED}], as_prompt=True)
                    tokens = self._leading(answered.rpartition(REPLIED)[2].removeprefix(closing))[:1]
                elif not self._has_end:
                    break
                return tokens[-1] if tokens and tokens[-1] in self._added else self._of_reply
        return self._of_reply

    def _leading(self, text: str) -> list[int]:
        """The added tokens with which a text begins."""
        return list(takewhile(self._added.__contains__, self.after_mark(text.lstrip())))

    def _text(self, token: int) -> str:
        return str(self._tokenizer.convert_ids_to_tokens(token))
