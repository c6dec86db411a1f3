"""The one row format of a corpus."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from workers.data.records import Row
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl


class Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    """A JSON schema."""


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class FunctionCall(TypedDict):
    name: str
    arguments: dict[str, Any]
    """Always parsed. The renderer makes text of them for a template that wants it."""


class ToolCall(TypedDict):
    id: NotRequired[str]
    type: Literal["function"]
    function: FunctionCall


class MessageParts(TypedDict):
    """A key that does not apply is absent, never null."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    tools: NotRequired[list[Tool]]
    """Only on the prompt's first user message."""
    tool_calls: NotRequired[list[ToolCall]]
    reasoning_content: NotRequired[str]
    """A `<think>` block inside `content` stays there."""
    loss: NotRequired[Literal[False]]
    """Marks a reply that is context only."""
    tool_call_id: NotRequired[str]
    name: NotRequired[str]
    """The tool that answers, or the speaker."""


Message = dict[str, Any]
"""The keys of `MessageParts`, and whatever state an environment or the rollout keeps beside them."""


@dataclass(frozen=True)
class Problem:
    id: str
    messages: list[Message]
    """The prompt. Empty for plain text, which is the one assistant message of `demonstration`."""
    answer: str | None = None
    """What a reward compares a reply with. None for chat data."""
    demonstration: list[Message] = field(default_factory=list)
    """The turns that follow the prompt in a good episode. SFT imitates the assistant's."""
    info: Row = field(default_factory=dict)
    """The row's columns, for rewards."""
    rejected: list[Message] = field(default_factory=list)
    """The turns that follow the prompt in a bad episode, for a preference method. SFT never imitates them."""

    def as_row(self) -> Row:
        """What is stored and digested. An empty `rejected` is left out, so that older checkpoints still match."""
        return {name: value for name, value in vars(self).items() if value or name != "rejected"}


def read_split(corpus: Path, split: str) -> list[Problem]:
    """`split` is sft, rl, validation, test or one of the task's named splits."""
    if not (path := corpus / f"{split}.jsonl").is_file():
        raise StageError(f"{corpus} has no {split}.jsonl. Name the folder of a finished corpus stage.")
    return [Problem(**row) for row in read_jsonl(path)]
