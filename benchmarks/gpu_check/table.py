"""The one table that the check prints."""

import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

Verdict = Literal["ok", "slow", "off", "skipped", "MISMATCH", "ERROR"]


@dataclass(frozen=True)
class Row:
    case: str
    verdict: Verdict
    ours: str = ""
    beside: str = ""
    note: str = ""

    @property
    def failed(self) -> bool:
        return self.verdict in ("MISMATCH", "ERROR")


def within(case: str, error: float, limit: float, note: str = "") -> Row:
    # Asked this way round, a NaN on either side is a mismatch.
    sound = error <= limit < float("inf")
    return Row(case, "ok" if sound else "MISMATCH", f"error {error:.1e}", f"limit {limit:.1e}", note)


def attempt(case: str, rows: Iterator[Row]) -> Iterator[Row]:
    """An exception becomes a row, so that the cases after it still run."""
    try:
        yield from rows
    except Exception as error:
        traceback.print_exc()
        yield Row(case, "ERROR", note=" ".join(f"{type(error).__name__}: {error}".split())[:160])


def render(rows: Sequence[tuple[str, str, Row]]) -> str:
    """Each row comes with its size and its check."""
    lines = [("size", "check", "case", "ours", "beside", "verdict", "")]
    lines += [(size, check, row.case, row.ours, row.beside, row.verdict, row.note) for size, check, row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
