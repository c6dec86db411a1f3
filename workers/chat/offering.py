"""Marks a chat as an agent's: one whose calls are run and answered.

Data with a `tools` column is only shown to the template. An agent's chat also gets the plain form where the template
has none, has its malformed calls pointed out, and has its tools' results quoted as data.
"""

from collections.abc import Sequence

from workers.data.problem import Message
from workers.stage.files import JsonObject

RUNS_TOOLS = "runs_tools"
"""The mark, beside `tools` on the opening's first user message."""
MALFORMED = "malformed_call"
"""On a sampled reply that tried a call which cannot be run: what to tell the model. That call stays in the content."""


def with_tools(messages: Sequence[Message], schemas: Sequence[JsonObject]) -> list[Message]:
    """A copy of the opening that offers these tools and no others. Each is `{"type": "function", "function": ...}`."""
    opening = [{key: value for key, value in each.items() if key not in ("tools", RUNS_TOOLS)} for each in messages]
    if schemas and opening:
        asking = next((message for message in opening if message["role"] == "user"), opening[-1])
        asking |= {"tools": list(schemas), RUNS_TOOLS: True}
    return opening


def runs_tools(messages: Sequence[Message]) -> bool:
    return any(message.get(RUNS_TOOLS) for message in messages)


def is_final(reply: Message) -> bool:
    """Whether an agent's message is its answer, which ends the episode."""
    return reply["role"] == "assistant" and not (reply.get("tool_calls") or reply.get(MALFORMED))
