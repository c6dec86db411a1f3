"""A compact index of the bootstrapped rows, so that a corpus is planned without holding their text."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from hashlib import blake2b
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from workers.data.problem import Message, Problem
from workers.data.records import Marks

Rows = NDArray[np.void]
"""Entries of the index, each a `ROW`."""
ROW = np.dtype(
    [
        ("source", "u4"),
        ("offset", "u8"),
        ("prompt", "u8"),  # a seeded hash: equal for matching prompts, and the order of the shuffle
        ("bare", "u8"),  # what `prompt` would be if the row had no system message or tools of its own
        ("content", "u8"),  # equal for duplicates
        ("answer", "u8"),  # 0 without an answer
        ("demonstrated", "?"),
        ("prompted", "?"),  # false for plain text, and for a demonstration that no episode can start from
        ("rejected", "?"),
        ("sft_only", "?"),
    ]
)


@dataclass(frozen=True)
class ProblemStore:
    """The files that the bootstrap stage wrote, one for each source, in order."""

    files: Sequence[Path]
    system: str | None
    seed: int

    def index(self) -> Rows:
        return np.fromiter(self._entries(), dtype=ROW)

    def read(self, rows: Rows) -> Iterator[Problem]:
        """Their `id` is the place that they came from."""
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb", buffering=1024)) for path in self.files]
            for source, offset in zip(rows["source"], rows["offset"], strict=True):
                files[source].seek(int(offset))
                fields = json.loads(files[source].readline().decode())
                for mark in Marks.__annotations__:
                    fields.pop(mark, None)
                yield Problem(**fields | {"messages": self._with_system(fields["messages"])})

    def problems(self, rows: Rows) -> Iterator[Problem]:
        """Their `id` is the hash of their content."""
        for problem, content in zip(self.read(rows), rows["content"], strict=True):
            yield replace(problem, id=f"{int(content):016x}")

    def _entries(self) -> Iterator[tuple[int, int, int, int, int, int, bool, bool, bool, bool]]:
        for source, path in enumerate(self.files):
            offset = 0
            with path.open("rb") as file:
                for line in file:
                    problem = json.loads(line.decode())
                    messages, answer, demonstration = problem["messages"], problem["answer"], problem["demonstration"]
                    prompt, bare = self._prompts(messages) if messages else [f"\1{_normalized(demonstration)}"] * 2
                    if identity := problem.get("identity"):
                        prompt, bare = f"{prompt}\0{identity}", f"{bare}\0{identity}"
                    rejected = f"\0{json.dumps(problem['rejected'])}" if problem.get("rejected") else ""
                    yield (
                        source,
                        offset,
                        _hash(f"{self.seed}\0{prompt}"),
                        _hash(f"{self.seed}\0{bare}"),
                        _hash(f"{prompt}\0{answer}\0{json.dumps(demonstration)}{rejected}"),
                        0 if answer is None else _hash(answer),
                        any(turn["role"] == "assistant" for turn in demonstration),
                        bool(messages) and "sft_only" not in problem,
                        bool(rejected),
                        "sft_only" in problem,
                    )
                    offset += len(line)

    def _prompts(self, messages: list[Message]) -> tuple[str, str]:
        """What a prompt is matched by: as it is, and without its own system message and tools."""
        prompt = bare = _normalized(self._with_system(messages))
        if messages[0]["role"] == "system":
            bare = _normalized(self._with_system(messages[1:]))
        if tools := [turn["tools"] for turn in messages if "tools" in turn]:
            prompt += f"\0{json.dumps(tools, sort_keys=True)}"
        return prompt, bare

    def _with_system(self, messages: list[Message]) -> list[Message]:
        if self.system and messages and messages[0]["role"] != "system":
            return [{"role": "system", "content": self.system}, *messages]
        return messages


def _normalized(messages: list[Message]) -> str:
    """Prompts match whatever their letter case, spacing and Unicode form."""
    return "\0".join(
        " ".join(unicodedata.normalize("NFKC", turn["content"]).casefold().split())
        + "".join(json.dumps(call.get("function", call), sort_keys=True) for call in turn.get("tool_calls", ()))
        for turn in messages
    )


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())
