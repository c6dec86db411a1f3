"""What a script's text says about it, without running it."""

import ast
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Source:
    def __init__(self, path: Path) -> None:
        inside = path.absolute().is_relative_to(Path.cwd())
        self.path = path.absolute().relative_to(Path.cwd()) if inside else path
        try:
            self.nodes = list(ast.walk(ast.parse(path.read_bytes(), str(path))))
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
        except (SyntaxError, ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid Python: {error}") from None
        self.imported: dict[str, str] = {}
        """The full name of each name that it imports."""
        for node in self.nodes:
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                module = f"{'.' * node.level}{node.module or ''}." if isinstance(node, ast.ImportFrom) else ""
                self.imported[alias.asname or alias.name] = module + alias.name
        self.packages = {name.partition(".")[0] for name in self.imported.values()}
        """The top-level packages that it imports. The empty name stands for relative imports."""

    @property
    def stage(self) -> str:
        name = self.path.parent.name if self.path.stem == "__main__" else self.path.stem
        return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:64] or "train"

    def command(self) -> list[str]:
        """What runs the script: `python -m` if it imports from the package that it is in."""
        parts = self.path.with_suffix("").parts
        if parts[1:] and all(map(str.isidentifier, parts)) and self.packages & {"", parts[0]}:
            return ["python", "-m", ".".join(parts)]
        return ["python", f"./{self.path}" if str(self.path).startswith("-") else str(self.path)]

    def hydra_function(self) -> Function | None:
        for function in (node for node in self.nodes if isinstance(node, Function)):
            for call in (node for node in function.decorator_list if isinstance(node, ast.Call)):
                head, dot, rest = ast.unparse(call.func).partition(".")
                if self.imported.get(head, head) + dot + rest in ("hydra.main", "hydra.main.main"):
                    return function
        return None

    def calls(self, pattern: str) -> list[ast.Call]:
        """The calls of functions, methods or classes whose own name matches, in the order of the text."""
        calls = (node for node in self.nodes if isinstance(node, ast.Call))
        found = [call for call in calls if re.fullmatch(pattern, ast.unparse(call.func).rpartition(".")[2])]
        return sorted(found, key=lambda call: call.lineno)

    def texts(self) -> list[str]:
        return [node.value for node in self.nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]

    def keys_of(self, expression: ast.expr) -> list[str]:
        """The keys of a dict that is written out, in the expression or where its name is assigned."""
        for node in (expression, *self.assigned(expression)):
            match node:
                case ast.Dict(keys=keys):
                    return [key for key in map(literal, keys) if isinstance(key, str)]
                case ast.Call(func=ast.Name(id="dict"), keywords=keywords):
                    return [keyword.arg for keyword in keywords if keyword.arg]
        return []

    def assigned(self, name: ast.expr) -> Iterator[ast.expr]:
        for node in self.nodes if isinstance(name, ast.Name) else ():
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                yield from (node.value for target in targets if ast.unparse(target) == ast.unparse(name))


def returned(nodes: Iterable[ast.AST]) -> Iterator[ast.expr]:
    """What these statements return, leaving out the functions that they define."""
    for node in nodes:
        if isinstance(node, ast.Return) and node.value and ast.unparse(node.value) != "None":
            yield node.value
        elif not isinstance(node, Function | ast.ClassDef):
            yield from returned(ast.iter_child_nodes(node))


def literal(node: ast.expr | None) -> Any:
    """None unless it is a value that is written out."""
    try:
        return node and ast.literal_eval(node)
    except (ValueError, TypeError):
        return None
