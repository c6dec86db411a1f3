"""Tells `sweep.notify` of the stages that fail for good, and of the sweep's end."""

import contextlib
import json
import os
import platform
import re
import shlex
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from orchestrator.errors import printable
from orchestrator.formatting import budget_words, counted, duration, short_number, stage_name, text
from orchestrator.plan.hidden_urls import keep_for_reruns
from orchestrator.plan.notify import Recipient
from orchestrator.program import PROGRAM
from orchestrator.records import FinalStatus, Manifest, StageEntry, StageRow
from orchestrator.redaction import redacted, secret_values
from orchestrator.run.recording import sender
from orchestrator.store.layout import Root
from orchestrator.store.whole_sweep import whole_sweep

_Kind = Literal["success", "warning", "failure"]
_ENDINGS: dict[FinalStatus, tuple[str, _Kind]] = {
    "ok": ("finished", "success"),
    "failed": ("failed", "failure"),
    "cancelled": ("was cancelled", "warning"),
}
_MOST_FAILURES = 3
_LONGEST_LINE = 400
_PATIENCE_SECONDS = 15.0
_NOT_SENT = (
    "sweep.notify: a message could not be sent, which does not affect the sweep. To see why: apprise -vv -b test URL"
)


class Notifier:
    def __init__(self, recipients: Sequence[Recipient], root: Root, sweep: str, tell: Callable[[str], None]) -> None:
        """`tell` shows a text to the user, once."""
        self._urls = [recipient.url for recipient in recipients]
        self._root = root
        self._sweep = sweep
        self._tell = tell
        self._secrets = secret_values()
        self._failures: set[tuple[str, str | None]] = set()
        self._senders: list[subprocess.Popen[bytes]] = []
        try:
            for recipient in recipients:
                keep_for_reruns(recipient.setting)
        except OSError as error:
            tell(f"sweep.notify: a rerun must be given its URL again, which could not be kept: {error}")

    def stage_failed(self, entry: StageEntry) -> None:
        """Only the first that fails in each way, of a few ways. The last message counts them all."""
        way = entry["stage"], entry.get("failure_analysis")
        if not self._urls or way in self._failures or len(self._failures) >= _MOST_FAILURES:
            return
        self._failures.add(way)
        lines = [entry.get("error_message"), entry.get("failure_analysis")]
        lines += [f"Log: {self._root.folder / log}"] if (log := entry.get("log")) else []
        lines += ["Others that fail alike are counted when the sweep ends.", *self._next("status")]
        self._send(f"{self._sweep}: {stage_name(entry)} failed", lines, "failure")

    def sweep_ended(self, status: FinalStatus, manifest: Manifest) -> None:
        """Waits a short while for the messages that are under way."""
        if not self._urls:
            return
        verb, kind = _ENDINGS[status]
        has_work_left = any(stage["state"] not in ("ok", "pruned") for stage in manifest["stages"])
        lines = [*_summary(manifest), *self._next("rerun" if has_work_left and status != "ok" else "results")]
        self._send(f"{self._sweep} {verb}", lines, kind)
        deadline = time.monotonic() + _PATIENCE_SECONDS
        for process in self._senders:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            process.kill()
            process.wait()
        self.poll()

    def poll(self) -> None:
        if any(process.poll() for process in self._senders):
            self._tell(_NOT_SENT)

    def _next(self, verb: str) -> list[str]:
        root = [] if self._root.folder == Path.cwd() / "outputs" else ["--root", str(self._root.folder)]
        host = os.environ.get("SLURM_SUBMIT_HOST") or platform.node()  # Nobody types on a compute node.
        return [f"Next, on {host} in {Path.cwd()}:", f"{PROGRAM} {shlex.join([verb, self._sweep, *root])}"]

    def _send(self, title: str, lines: Sequence[str | None], kind: _Kind) -> None:
        body = "\n".join(self._as_text(line) for line in lines if line)
        request = json.dumps({"urls": self._urls, "title": self._as_text(title), "body": body, "kind": kind})
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", sender.__file__],
                stdin=subprocess.PIPE,
                # What Apprise says may quote a URL.
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Out of Ctrl-C's reach.
            )
            self._senders.append(process)
            assert process.stdin is not None
            with process.stdin:
                process.stdin.write(request.encode())
        except OSError:
            self._tell(_NOT_SENT)

    def _as_text(self, line: str) -> str:
        """Without secrets, and with a space of no width in what a chat service would take for a mention."""
        line = text(printable(redacted(line, self._secrets)), _LONGEST_LINE)
        return re.sub(r"((?<![\w/])@)(?=[\w&!])", "\\1\u200b", line)


def _summary(manifest: Manifest) -> list[str]:
    whole, lines = whole_sweep(manifest), []
    best = next((trial for trial in whole["trials"] if trial["id"] == whole["best_run_id"]), None)
    if best and best["metric"] is not None:
        lines.append(f"Best: {best['id']}, with {manifest['metric']} {short_number(best['metric'])}.")
    states = ", ".join(f"{n:,} {state}" for state, n in Counter(t["state"] for t in manifest["trials"]).most_common())
    took = duration(time.time() - manifest["segment_started_at"])
    lines += [f"{counted(len(manifest['trials']), 'trial')} in {took}: {states}.", budget_words(manifest["budget"])]
    failed: dict[str, list[StageRow]] = {}
    for stage in (stage for stage in manifest["stages"] if stage["state"] == "failed"):
        failed.setdefault(stage["stage"], []).append(stage)
    for first, *others in list(failed.values())[:_MOST_FAILURES]:
        more = f" and {len(others):,} more" if others else ""
        lines.append(f"Failed: {stage_name(first)}{more}: {first['error_message']}")
    if unmet := [name for name, passed in manifest.get("deciding_gates", {}).items() if not passed]:
        lines.append(f"Gates not passed: {', '.join(unmet)}.")
    if search := manifest.get("search"):
        lines.append(search["failure"] or "")
    return lines
