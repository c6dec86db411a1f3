"""Checks the value of `task.tools` without running the user's code."""

import ast
import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import BeforeValidator

from workers.envs.user_code import check_reference, plain_definition, source_of

HOOKS = ("reset", "get_reward", "close")
"""The public methods of a class that are not tools."""
WHAT_A_TOOL_NEEDS = "A tool needs JSON types as hints, and a docstring that describes each argument under 'Args:'."

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_SET_AS_IT_RUNS = re.compile(r"__(doc|annotations|signature)__|\b(wraps|update_wrapper)\b")


def _as_references(given: Any) -> Any:
    references = [given] if isinstance(given, str) else given
    for reference in references if isinstance(references, list) else ():
        if not isinstance(reference, str) or ":" not in reference:
            raise ValueError(f"name each function or class as tools.py:NAME, not {reference!r}")
        check_reference(reference)
    return references or None


ToolReferences = Annotated[list[str] | None, BeforeValidator(_as_references)]
"""One `file.py:name` or a list of them."""


def check_descriptions(reference: str) -> None:
    """Raises ValueError where the source alone shows that a tool has no schema. Loading it finds the other faults."""
    place, _, name = reference.rpartition(":")
    module = source_of(reference)
    if any(_SET_AS_IT_RUNS.search(ast.unparse(statement)) for statement in module):
        return
    for function, parameters in _tools(name, module):
        if fault := _fault(ast.get_docstring(function), parameters):
            raise ValueError(f"{place}, line {function.lineno}: the tool {function.name} {fault}. {WHAT_A_TOOL_NEEDS}")


def _tools(name: str, module: list[ast.stmt]) -> Iterator[tuple[_Function, list[ast.arg]]]:
    """Each with the parameters that the model fills."""
    match plain_definition(name, module):
        case ast.Assign(targets=[ast.Name()], value=ast.List(elts=items) | ast.Tuple(elts=items)):
            definitions = [plain_definition(ast.unparse(item), module) for item in items]
        case definition:
            definitions = [definition]
    for node in definitions:
        if isinstance(node, _Function):
            yield node, [*node.args.args, *node.args.kwonlyargs]
        elif isinstance(node, ast.ClassDef) and not (node.bases or node.keywords):  # A docstring may be inherited.
            for method in (each for each in node.body if isinstance(each, _Function)):
                is_tool = not method.name.startswith("_") and method.name not in HOOKS
                if is_tool and plain_definition(method.name, node.body):
                    yield method, [*method.args.posonlyargs, *method.args.args, *method.args.kwonlyargs][1:]


def _fault(docstring: str | None, parameters: list[ast.arg]) -> str | None:
    if not docstring:
        return "has no docstring"
    for parameter in parameters:
        if parameter.annotation is None:
            return f"has no type hint for {parameter.arg}"
        if f"{parameter.arg}:" not in docstring.partition("Args:")[2]:
            return f"does not describe {parameter.arg}"
    return None
