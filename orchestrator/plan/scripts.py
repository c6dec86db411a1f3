"""Finds the code that a command names."""

import functools
import os
import re
import shlex
from pathlib import Path

_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".zsh", ".r", ".jl", ".js", ".mjs", ".ts", ".pl", ".rb", ".lua", ".ipynb")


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


def required_script(cmd: tuple[str, ...]) -> str | None:
    """The script without which the command surely fails."""
    if len(cmd) > 1 and _is_interpreter(cmd[0]) and re.fullmatch(r"[^-\0][^\0]*\.(py|sh)", cmd[1]):
        return os.path.normpath(cmd[1])
    return None


def _is_interpreter(program: str) -> bool:
    return re.fullmatch(r"python[\d.]*|(ba|z)?sh", Path(program).name) is not None


def _shell_words(script: str) -> tuple[str, ...]:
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
