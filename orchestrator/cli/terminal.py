"""The console that everything is printed on, and paths and commands as its user would type them."""

import contextlib
import os
import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from rich.console import Console, RenderableType
from rich.text import Text

from orchestrator.errors import printable
from orchestrator.program import PROGRAM


class Terminal(Console):
    """Users' text is never markup or an escape, lines are not wrapped, and a reader that has gone stops no sweep."""

    is_relayed: ClassVar[bool] = False
    """To a caller of the Python API. It gets plain lines, although a notebook sets FORCE_COLOR."""

    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False, force_terminal=False if self.is_relayed else None)
        self._is_plain = not self.is_terminal
        if self._is_plain:
            self.width = shutil.get_terminal_size((160, 0)).columns

    def render_str(self, text: str, **options: Any) -> Text:
        """Every string passes here, a table's cells too."""
        return super().render_str(printable(text, lines=True), **options)

    def line(self, text: Any = "", style: str | None = None) -> None:
        with contextlib.suppress(OSError):
            if not (self._is_plain and isinstance(text, str) and text.isascii() and text.isprintable()):
                self.print(text, style=style, soft_wrap=True)
                return
            # Rendering a line takes rich a tenth of all that a short command costs.
            try:
                print(text, file=self.file, flush=True)
            except BrokenPipeError:
                self.on_broken_pipe()

    def show(self, renderable: RenderableType) -> None:
        with contextlib.suppress(OSError):
            self.print(renderable)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


@dataclass(frozen=True)
class Place:
    """Paths and commands as they would be typed in the folder where the user is."""

    root: Path
    sweep: str = ""
    cwd: Path = field(default_factory=Path.cwd)

    def path(self, path: str | os.PathLike[str]) -> str:
        """A relative path is taken from the root."""
        whole = self.root / path
        return str(whole.relative_to(self.cwd) if whole.is_relative_to(self.cwd) else whole)

    def command(self, verb: str, *more: str) -> str:
        return self.verb(verb, self.sweep, *more)

    def verb(self, *words: str) -> str:
        """A command that is not about this sweep alone."""
        root = [] if self.path("") == "outputs" else ["--root", self.path("")]
        return f"{PROGRAM} {shlex.join([*words, *root])}"
