"""From a stage's `cmd` and `args` to words, and to the scripts that they name."""

import functools
import itertools
import json
import os
import re
import shlex
from decimal import Decimal
from pathlib import Path
from typing import Any

from orchestrator.errors import UsageError

HF_FORMAT = "hf"
_SHELL_OPERATORS = {"|", "||", "&&", ";", "&", ">", ">>", "<", "2>", "2>&1"}
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".zsh", ".r", ".jl", ".js", ".mjs", ".ts", ".pl", ".rb", ".lua", ".ipynb")


def split_command(place: str, command: str) -> list[str]:
    """Split before values are filled in, so that a value with spaces or quotes stays one word."""
    hidden: list[str] = []
    text, depth = "", 0
    for piece in re.split(r"(\$\{|[{}])", command):
        if depth == 0 and piece == "${":
            text += f"\0{len(hidden)}\0"
            hidden.append("")
        if depth or piece == "${":
            hidden[-1] += piece
            depth += {"${": 1, "{": 1, "}": -1}.get(piece, 0)
        else:
            text += piece
    try:
        words = shlex.split(text.replace("\\\n", " "))
        operators = _SHELL_OPERATORS.intersection(re.sub(r"\\.|'[^']*'|\"(?:\\.|[^\"\\])*\"", "_", text).split())
    except ValueError as error:
        raise UsageError(f"{place}: {error}.") from None
    if operators:
        raise UsageError(f"{place}: no shell runs this, so {min(operators)!r} would be an argument. Use bash -c '...'.")
    return [re.sub("\0(\\d+)\0", lambda match: hidden[int(match[1])], word) for word in words]


def word(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float) and value < 0 and "e" in repr(value):
        return f"{Decimal(repr(value)):f}"  # argparse takes -1e-06 for a flag
    if isinstance(value, float):
        return repr(value)
    return json.dumps(_without_nulls(value), ensure_ascii=False, separators=(",", ":"))


def argument_words(name: str, value: Any, template: str | None) -> list[str]:
    if value is None:
        return []
    if template == HF_FORMAT:
        return _for_hf_parser(name, value)
    if template is not None:
        return _templated(name, value, template)
    flag = name if name.startswith("-") else "--" + name.replace("_", "-")
    if isinstance(value, bool):
        return [flag if value else "--no-" + flag.lstrip("-")]
    if isinstance(value, list):
        return [flag, *map(word, value)]
    if isinstance(value, str) and value.startswith("-") and flag.startswith("--"):
        return [f"{flag}={value}"]
    return [flag, word(value)]


def _for_hf_parser(name: str, value: Any) -> list[str]:
    flag = name if name.startswith("-") else f"--{name}"
    if isinstance(value, dict):
        return [flag, json.dumps(value, ensure_ascii=False, separators=(",", ":"))]
    values = value if isinstance(value, list) else [value]
    if len(values) == 1 and isinstance(values[0], str) and values[0].startswith("-"):
        return [f"{flag}={values[0]}"]
    return [flag, *map(word, values)]


def _templated(name: str, value: Any, template: str) -> list[str]:
    words: list[str] = []
    for part in template.split():
        if part == "{value}" and isinstance(value, list):
            words += map(word, value)
        else:
            words.append(word(value).join(piece.replace("{name}", name) for piece in part.split("{value}")))
    return words


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def named_scripts(cmd: tuple[str, ...]) -> list[str]:
    """Paths that are the command's code if they exist."""
    found = [cmd[0]] if "/" in cmd[0] and not _is_installed_program(cmd[0]) else []
    folder = Path()
    for previous, word in zip(("", *cmd), cmd, strict=False):
        if previous == "cd":
            folder /= word
        elif previous == "-m" and re.fullmatch(r"[\w.]+", word):
            found += [str(folder / word.replace(".", "/")) + ending for ending in (".py", "/__main__.py")]
        elif re.fullmatch(r"-[a-z]*c", previous) and Path(cmd[0]).name.endswith("sh"):
            found += named_scripts(_shell_words(word))
        elif word.lower().endswith(_SCRIPT_SUFFIXES) or (previous == cmd[0] and _is_interpreter(previous)):
            found += [word, str(folder / word)]
    return [os.path.normpath(path) for path in found if "\0" not in path and path and len(path) < 256]


def possible_paths(value: Any) -> list[str]:
    """Each text, whole and in the pieces that flags, lists and shell commands are made of."""
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return list(dict.fromkeys(path for item in items for path in possible_paths(item)))
    if not isinstance(value, str) or "\0" in value:
        return []
    words = [value, *_shell_words(value)]
    values = [*words, *(word.partition("=")[2] for word in words)]
    pieces = [piece for text in values for piece in re.split(r"""[\s,:=@"'\[\]{}]+""", text)]
    folders = itertools.accumulate((new for cd, new in itertools.pairwise(words) if cd == "cd"), os.path.join)
    after_cd = [f"{folder}/{piece}" for folder in folders for piece in (*values[1:], *pieces)]
    return [text for text in dict.fromkeys([*values, *pieces, *after_cd]) if 0 < len(text) < 4096]


def required_script(cmd: tuple[str, ...]) -> str | None:
    """The script without which the command surely fails."""
    if len(cmd) > 1 and _is_interpreter(cmd[0]) and re.fullmatch(r"[^-\0][^\0]*\.(py|sh)", cmd[1]):
        return os.path.normpath(cmd[1])
    return None


def _is_interpreter(program: str) -> bool:
    return re.fullmatch(r"python[\d.]*|(ba|z)?sh", Path(program).name) is not None


def _shell_words(script: str) -> tuple[str, ...]:
    if re.fullmatch(r"[\w./=-]+", script, re.ASCII):
        return (script,)  # As most are, and shlex is slow.
    try:
        lexer = shlex.shlex(script, posix=True, punctuation_chars=True)
        lexer.whitespace_split = True
        return tuple(lexer) or ("",)
    except ValueError:
        return ("",)


@functools.cache
def _is_installed_program(program: str) -> bool:
    """A binary outside the project is the environment, like an interpreter, and is not keyed."""
    if not Path(program).is_absolute():
        return False
    try:
        with Path(program).open("rb") as file:
            return file.read(2) != b"#!"
    except (OSError, ValueError):
        return True
