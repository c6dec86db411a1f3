"""The one row format of a corpus."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from workers.files import read_jsonl

Message = dict[str, Any]
Split = Literal["sft", "rl", "validation", "test"]


@dataclass(frozen=True)
class Problem:
    id: str
    messages: list[Message]
    """The prompt."""
    answer: str | None = None
    """What a reward compares a reply with. None for chat data."""
    demonstration: list[Message] = field(default_factory=list)
    """The turns that follow the prompt in a good episode. SFT imitates the assistant's."""
    info: dict[str, Any] = field(default_factory=dict)
    """The row's columns, for rewards."""


def read_split(corpus: Path, split: Split | str) -> list[Problem]:
    """`split` may also be one of the task's named splits."""
    return [Problem(**row) for row in read_jsonl(corpus / f"{split}.jsonl")]
