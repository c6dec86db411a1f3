"""How values of any kind are written on the page."""

import json
import time
from collections.abc import Iterator
from typing import Any

from orchestrator.report.blocks import Cell, Fact
from orchestrator.store.documents import Json

# Far enough below the largest float that sums and differences stay finite.
LARGEST = 1e300
_TONES = {
    **dict.fromkeys(("ok", "completed"), "good"),
    **dict.fromkeys(("failed", "interrupted"), "bad"),
    **dict.fromkeys(("running", "cancelled", "stopped", "stopped early"), "warn"),
}
_VERDICTS = {True: ("passed", "good"), False: ("failed", "bad"), None: ("not measured", "")}


def finite(value: Any) -> float | None:
    """The value, if it is a number that can be drawn."""
    return value if type(value) in (int, float) and -LARGEST < value < LARGEST else None


def number(value: Any) -> str:
    if finite(value) is None:
        return ""
    if 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.1 <= abs(value) < 10 and isinstance(value, float) else f"{value:.4g}"


def number_cell(value: Any, written: str | None = None) -> Cell:
    return Cell("") if finite(value) is None else Cell(written or number(value), value, "number")


def text(value: Any, most: int = 2000) -> str:
    whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return whole if len(whole) <= most else f"{whole[:most]}… ({len(whole) - most:,} more characters)"


def setting(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else text(value, 200)


def elapsed(seconds: Any) -> str:
    if finite(seconds) is None:
        return ""
    size, unit = time_unit(seconds)
    return f"{seconds / size:,.{1 if seconds >= 1 or not seconds else 2}f} {unit}"


def time_unit(seconds: float) -> tuple[int, str]:
    return (3600, "h") if seconds >= 5400 else (60, "min") if seconds >= 120 else (1, "s")


def dollars(value: Any) -> str:
    return "" if finite(value) is None else f"${value:,.{4 if 0 < value < 0.1 else 2}f}"


def date(epoch: Any) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(epoch)) if 0 < (finite(epoch) or 0) < 1e11 else ""


def several(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def names_in_short(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def tone(state: str) -> str:
    return _TONES.get(state.lower(), "")


def gate_fact(name: str, verdict: bool | None, *, required: bool = False) -> Fact:
    words, colour = _VERDICTS[verdict]
    return Fact(
        name, words, f"{'required gate' if required else 'gate'}, all trials", colour or ("bad" if required else "")
    )


def flattened(document: Json, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested objects, and of lists of objects, under dotted names."""
    for name, value in document.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield from flattened({str(index): item for index, item in enumerate(value)}, f"{prefix}{name}.")
        elif isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
