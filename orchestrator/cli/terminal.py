"""The console that everything is printed on."""

import contextlib
import os
import shutil
from typing import Any

from rich.console import Console


class Terminal(Console):
    """Users' text is never markup, lines are not wrapped, and a reader that has gone away stops no sweep."""

    def __init__(self) -> None:
        super().__init__(markup=False, emoji=False, highlight=False)
        if not self.is_terminal:
            self.width = shutil.get_terminal_size((160, 0)).columns

    def line(self, text: Any = "", style: str | None = None) -> None:
        with contextlib.suppress(OSError):
            self.print(text, style=style, soft_wrap=True)

    def show(self, renderable: Any) -> None:
        with contextlib.suppress(OSError):
            self.print(renderable)

    def on_broken_pipe(self) -> None:
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())
