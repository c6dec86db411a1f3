"""How a model was prompted in training. A sweep's best/ and its upload keep this beside the weights."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveInt

from workers.chat.offering import with_tools
from workers.chat.template import tools_of
from workers.data.problem import Message
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, write_json

PROMPTING, PROMPTING_VERSION = "prompting.json", 1
LOCAL_FIELDS = ("base_folder", "tool_code")
"""They name files of the machine that trained, and are never uploaded."""


class Prompting(BaseModel):
    prompts: list[str | None] = Field(default=[None], min_length=1)
    """The column or template of each source, training's first. None where the format was recognised."""
    fields: list[str] = Field(default_factory=list)
    """What stands in braces in those, and was a column in training. Other text in braces may be meant as it is."""
    system: str | None = None
    """For a row that has none of its own."""
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[JsonObject] | None = None
    """The schemas that every row was given."""
    is_agent: bool = False
    """Whether calls of those tools were run and answered."""
    tool_code: list[str] | None = None
    """`task.tools`, for a hint only: a model's folder never decides what code runs."""
    episodes: JsonObject | None = None
    """`task.episodes`."""
    keeps_markup: bool = False
    has_environment: bool = False
    """Whether something other than tools wrote its prompts or answered its replies."""
    is_single_turn: bool = False
    """Whether every row was one question, so that the model never saw an earlier exchange."""
    max_tokens: PositiveInt = 512
    max_length: PositiveInt = 2048
    gpu_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    base_folder: str | None = None
    """The fetch stage, for a base model that is not on the Hub."""
    is_scrubbed: bool = False
    """Whether an upload took a secret, an address or a path out of the prompt."""

    def opening(self, turns: list[Message]) -> list[Message]:
        """A row's turns, with what the task added to every row."""
        if self.system and turns[0]["role"] != "system":
            turns = [{"role": "system", "content": self.system}, *turns]
        if self.tools and self.is_agent:
            return with_tools(turns, self.tools)
        if self.tools and not tools_of(turns):
            asking = next(turn for turn in turns if turn["role"] == "user")
            return [turn | {"tools": self.tools} if turn is asking else turn for turn in turns]
        return turns

    def write(self, folder: Path) -> None:
        write_json(folder / PROMPTING, {"schema_version": PROMPTING_VERSION, **self.model_dump()})


def read_prompting(folder: Path) -> Prompting | None:
    if not (path := folder / PROMPTING).is_file():
        return None
    try:
        record = json.loads(path.read_bytes())
        if record["schema_version"] > PROMPTING_VERSION:
            raise StageError(f"{path} was written by a newer release. Upgrade this one.")
        return Prompting.model_validate(record)
    except (ValueError, KeyError, TypeError):
        raise StageError(f"{path} is damaged. Copy it again, or delete it and give --prompt and --system.") from None
