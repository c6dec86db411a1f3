"""A chat with a model, a line at a time. Only its replies go to the standard output."""

import sys
from collections.abc import Iterator
from contextlib import redirect_stdout, suppress
from typing import TextIO

from workers.chat.display import printable
from workers.chat.offering import MALFORMED
from workers.data.cells import parsed
from workers.data.problem import Message, Problem
from workers.data.records import UnusableRow
from workers.inference.prompting import Prompting
from workers.inference.questions import as_row, fields_of, question_of
from workers.inference.replier import Replier, reply_of

_HELP = "/clear forgets the chat, /exit or Ctrl-D ends it, and a line that ends with \\ goes on"
_NOTES = {
    "truncated": "the reply was cut off. Raise --max-tokens or --max-length",
    "max_turns": "the model was still calling tools when its turns ran out",
    "too_long": "that message leaves no room for a reply. Raise --max-length",
}


class Conversation:
    def __init__(self, replier: Replier, prompting: Prompting, out: TextIO, seed: int, *, remembers: bool) -> None:
        self._replier, self._prompting, self._out = replier, prompting, out
        self._seed, self._remembers, self._asked = seed, remembers, 0
        self._exchanges: list[list[Message]] = []
        self.unanswered = 0

    def run(self) -> None:
        for spec in self._prompting.prompts[:1]:
            if spec and "{" in spec:
                print(f"Note: each message is put into the template {spec!r}")
        if sys.stdin.isatty():
            print(_HELP)
        for line in self._messages():
            if line == "/exit":
                return
            if line == "/clear":
                self._exchanges = []
            elif line:
                try:
                    self._answer(line)
                except KeyboardInterrupt:
                    if not sys.stdin.isatty():
                        raise
                    print("\nStopped. That message is forgotten")

    def _answer(self, line: str) -> None:
        if (question := self._question(line)) is None:
            self.unanswered += 1
            return
        self._asked += 1
        kept = self._exchanges
        while True:
            chat = self._prompting.opening([*(turn for each in kept for turn in each), *question.messages])
            [episode] = self._replier.play([Problem("", chat, info=question.info)], [f"{self._seed}/{self._asked}"])
            is_full = len(episode.tokens) >= self._replier.limits.max_length
            if not (is_full and kept):
                break
            kept = kept[(len(kept) + 1) // 2 :]
        reply = reply_of(episode)
        if note := reply.get("error") or _NOTES.get(reply["status"]):
            print(f"Note: {printable(note)}")
        if "text" not in reply:
            self.unanswered += 1
            return
        if forgotten := len(self._exchanges) - len(kept):
            print(f"Note: to fit --max-length, the chat's first {forgotten} exchanges are forgotten")
        said = episode.conversation[len(chat) :]
        for call in (call["function"] for turn in said for call in turn.get("tool_calls", ())):
            print(printable(f"Call: {call['name']} {call['arguments']}"))
        if "reasoning" in reply:
            print(printable(f"Reasoning: {reply['reasoning']}"))
        print(printable(reply["text"]) if self._out.isatty() else reply["text"], file=self._out, flush=True)
        # Many templates refuse a call that no result follows.
        if self._remembers and "tool_calls" not in reply:
            turns = [{key: part for key, part in turn.items() if key not in ("token_ids", MALFORMED)} for turn in said]
            self._exchanges = [*kept, [*question.messages, *turns]]

    def _question(self, line: str) -> Problem | None:
        """A typed line as the user's turn, with no system message or tools. None if it lacks the template's columns."""
        bare = self._prompting.model_copy(update={"system": None, "tools": None})
        spec = bare.prompts[0]
        if not spec or "{" not in spec:
            return Problem("", [{"role": "user", "content": line}], info=as_row(line, bare) or {})
        if isinstance(row := as_row(line, bare) or parsed(line), dict):
            with suppress(UnusableRow):
                return question_of(row, bare)
        example = ", ".join(f'"{name}": "..."' for name in fields_of(spec, bare))
        print(f"Note: the template needs its columns: type {{{example}}}. To do without it, add --prompt text")
        return None

    def _messages(self) -> Iterator[str]:
        lines: list[str] = []
        with suppress(EOFError):
            while True:
                line = self._read("... " if lines else "> ").lstrip("\ufeff").rstrip("\r\n")
                lines.append(line.removesuffix("\\"))
                if not line.endswith("\\"):
                    yield "\n".join(lines).strip()
                    lines = []
        yield "\n".join(lines).strip()

    def _read(self, mark: str) -> str:
        if not (sys.stdin.isatty() and self._out.isatty()):
            print(mark * sys.stdin.isatty(), end="", flush=True)
            if not (line := sys.stdin.readline()):
                raise EOFError
            return line
        with suppress(ImportError):
            import readline  # noqa: F401 - it gives `input` editing keys and a history
        with redirect_stdout(self._out):
            return input(mark)
