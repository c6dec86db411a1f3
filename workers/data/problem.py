"""The one row format of a corpus."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workers.data.records import Row
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl

Message = dict[str, Any]
"""A `role` and a `content`, and any other field that a chat template reads."""


@dataclass(frozen=True)
class Problem:
    id: str
    messages: list[Message]
    """The prompt."""
    answer: str | None = None
    """What a reward compares a reply with. None for chat data."""
    demonstration: list[Message] = field(default_factory=list)
    """The turns that follow the prompt in a good episode. SFT imitates the assistant's."""
    info: Row = field(default_factory=dict)
    """The row's columns, for rewards."""


def read_split(corpus: Path, split: str) -> list[Problem]:
    """`split` is sft, rl, validation, test or one of the task's named splits."""
    if not (path := corpus / f"{split}.jsonl").is_file():
        raise StageError(f"{corpus} has no {split}.jsonl. Name the folder of a finished corpus stage.")
    return [Problem(**row) for row in read_jsonl(path)]
