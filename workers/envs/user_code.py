"""Finds a function or class that the user names as `file.py:name` or `package.module:name`."""

import ast
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterable
from functools import cache
from hashlib import blake2b
from pathlib import Path
from types import ModuleType
from typing import Any

from workers.stage.errors import StageError, near_match

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def check_reference(reference: str) -> None:
    """Raises ValueError for what is certainly wrong. It runs none of the user's code, which may be slow to import."""
    place, _, name = reference.rpartition(":")
    if not place.endswith(".py"):
        local = Path(*place.split(".")).with_suffix(".py") if all(place.split(".")) else None
        if local is not None and local.is_file() and not place.startswith("workers."):  # A version covers ours.
            raise ValueError(f"write {local}:{name}, so that a change to the file reruns what it scored")
        if local is None or importlib.util.find_spec(place.split(".")[0]) is None:
            raise ValueError(f"{place!r} is neither a .py file nor an installed module")
        return
    if "${" in place:  # another stage will write it
        return
    if not Path(place).is_file():
        raise ValueError(f"there is no file {place}")
    try:
        tree = ast.parse(Path(place).read_bytes(), place)
    except SyntaxError as error:
        raise ValueError(f"{place}, line {error.lineno}: {error.msg}") from None
    names = _bound_names(tree)
    if name not in names and "*" not in names:
        raise ValueError(f"{place} defines no {name!r}{near_match(name, names)}")


def source_of(reference: str) -> list[ast.stmt]:
    """The statements of a checked reference's file. Empty for a module, or a file that a stage has yet to write."""
    place = reference.rpartition(":")[0]
    return ast.parse(Path(place).read_bytes()).body if place.endswith(".py") and Path(place).is_file() else []


def plain_definition(name: str, statements: Iterable[ast.stmt]) -> ast.stmt | None:
    """The statement that binds the name. None if there are several, or a decorator may replace what it defines."""
    found = [
        node
        for node in statements
        if {name, "*"} & ({node.name} if isinstance(node, _Definition) else _bound_names(node))
    ]
    return found[0] if len(found) == 1 and not getattr(found[0], "decorator_list", None) else None


def load_reference(reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    try:
        module = _module_in(Path(place).resolve()) if place.endswith(".py") else importlib.import_module(place)
        return getattr(module, name)
    except Exception as error:
        raise StageError(f"cannot load {reference}: {explain(error)}") from None


def explain(error: Exception) -> str:
    """The error and the line that raised it, on one line."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    ours = Path(frame.filename).parent == Path(__file__).parent or frame.filename.startswith("<")
    return f"{type(error).__name__}: {error}" + ("" if ours else f" ({Path(frame.filename).name}, line {frame.lineno})")


@cache
def _module_in(path: Path) -> ModuleType:
    name = f"{path.stem}_{blake2b(bytes(path), digest_size=4).hexdigest()}"  # rewards.py may be in several folders
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # it may import its neighbours, as a script would
    # Compiled from the source: a cached .pyc misses an edit of the same size within the same second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _bound_names(tree: ast.AST) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names
