"""Gives a corpus's rows the task's tools, so that SFT is prompted as episodes are."""

from dataclasses import replace
from typing import NoReturn

from workers.chat.offering import with_tools
from workers.chat.template import tools_of, typed_call
from workers.data.problem import Problem
from workers.envs.tools.tool import BadArguments
from workers.envs.tools.toolbox import Toolbox
from workers.stage.errors import StageError
from workers.stage.files import JsonObject

_ADVICE = "Mend the row or the tool, or keep that reply as context with 'loss': false"


class RowTools:
    def __init__(self, toolbox: Toolbox) -> None:
        self._toolbox = toolbox
        self.reworded: set[str] = set()
        """The rows whose own tools were the task's in other words."""

    def offered(self, problem: Problem, place: str) -> Problem:
        schemas = self._toolbox.schemas
        if own := tools_of(problem.messages):
            if _signatures(own) != _signatures(schemas):
                _refuse(place, f"offers {_signatures(own)}, and task.tools has {_signatures(schemas)}. Make them agree")
            if own != schemas:
                self.reworded.add(place)
        trained = (turn for turn in problem.demonstration if turn.get("loss", True))
        for call in (typed_call(call)["function"] for turn in trained for call in turn.get("tool_calls", ())):
            if (tool := self._toolbox.tools.get(call["name"])) is None:
                _refuse(place, f"calls {call['name']}, and task.tools has {_signatures(schemas)}. {_ADVICE}")
            try:
                tool.checked(call["arguments"])
            except BadArguments as error:
                _refuse(place, f"has {error}. {_ADVICE}")
        return replace(problem, messages=with_tools(problem.messages, schemas))


def _signatures(schemas: list[JsonObject]) -> str:
    functions = (schema["function"] for schema in schemas)
    named = ((each["name"], (each.get("parameters") or {}).get("properties") or {}) for each in functions)
    return ", ".join(sorted(f"{name}({', '.join(sorted(arguments))})" for name, arguments in named))


def _refuse(place: str, why: str) -> NoReturn:
    raise StageError(f"{place} {why}.") from None
