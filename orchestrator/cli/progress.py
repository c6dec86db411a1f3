"""What a launch prints while it runs: a live board in a terminal, and elsewhere one plain line for each event."""

import contextlib
import time

from rich.live import Live

from orchestrator.cli.board import Board
from orchestrator.cli.terminal import Terminal
from orchestrator.cli.words import Place, duration, stage_name
from orchestrator.run.diagnosis import last_lines, redacted
from orchestrator.store.documents import Json

_LOG_LINES = 10


class Progress:
    def __init__(self, place: Place, secrets: list[str]) -> None:
        self.terminal = Terminal()
        self._place = place
        self._secrets = secrets
        self._live: Live | None = None

    def begin(self) -> None:
        """Called after any detaching, when it is clear where the output goes."""
        self.terminal = Terminal()
        if self.terminal.is_interactive:
            self._live = Live(console=self.terminal, auto_refresh=False, transient=True)
            self._live.start()

    def end(self) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.stop()
            self._live = None

    def notice(self, text: str) -> None:
        self.terminal.line(text)

    def stage(self, happening: str, entry: Json) -> None:
        if self._live is None or happening in ("failed", "retrying"):
            detail = {"ok": duration(entry.get("elapsed_seconds")), "waiting": entry.get("queue_reason")}.get(happening)
            if happening in ("failed", "retrying"):
                detail = entry.get("error_message")
            line = f"{time.strftime('%H:%M:%S')} {happening:9} {stage_name(entry)}" + (f": {detail}" if detail else "")
            self.terminal.line(line, {"failed": "bold red", "retrying": "yellow"}.get(happening))
        if happening == "failed":
            self._explain(entry)

    def refresh(self, manifest: Json) -> None:
        if self._live:
            with contextlib.suppress(OSError):
                self._live.update(Board(manifest, fit_screen=True), refresh=True)

    def _explain(self, entry: Json) -> None:
        if log := entry.get("log"):
            for line in last_lines(self._place.root / log)[-_LOG_LINES:]:
                self.terminal.line(f"    | {redacted(line, self._secrets)[:400]}", "dim")
            self.terminal.line(f"    Log:   {self._place.path(log)}")
        self.terminal.line(f"    Cause: {entry.get('failure_analysis')}")
        self.terminal.line(f"    Next:  {self._place.command('rerun')}")
