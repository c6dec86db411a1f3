"""How numbers, times, money and names are written, in the terminal and in the report."""

import json
import time
from collections.abc import Sequence
from typing import Any

from orchestrator.records import Lead, Rival, StageEntry, StageRow
from orchestrator.store.spending import DRY_RUN_BUDGETS, Spending

# Far enough below the largest float that sums and differences stay finite.
LARGEST = 1e300
INCOMPLETE_WORDS = (
    "A group is incomplete if a trial has not finished or has no finite metric. It ranks after whole ones."
)
# Stored notices are recognised by these words.
OUT_OF_DATE = "is out of date already"


def finite(value: Any) -> float | None:
    """The value, if it is a number that can be drawn."""
    return value if type(value) in (int, float) and -LARGEST < value < LARGEST else None


def number(value: Any) -> str:
    """For the report, whose columns line up. Empty for what is no number."""
    if finite(value) is None:
        return ""
    if 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value:.3f}" if 0.1 <= abs(value) < 10 and isinstance(value, float) else f"{value:.4g}"


def text(value: object, most: int = 2000) -> str:
    whole = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return whole if len(whole) <= most else f"{whole[:most]}… ({len(whole) - most:,} more characters)"


def setting(value: object) -> str:
    return f"{value:.4g}" if isinstance(value, float) else text(value, 200)


def elapsed(seconds: Any) -> str:
    """For the report: `2.1 h`."""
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


def names_in_short(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")


def duration(seconds: float | None) -> str:
    """For the terminal: `2h05m`."""
    if seconds is None:
        return ""
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{int(seconds)}s"
    minutes, rest = divmod(int(seconds), 60)
    return f"{minutes}m{rest:02}s" if minutes < 60 else f"{minutes // 60}h{minutes % 60:02}m"


def short_number(value: float | None) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def spending_words(spending: Spending) -> str:
    """Such as `2h05m, 1.9 GPU hours, $3.20`."""
    parts = [duration(spending.seconds), spending.gpu_hours and f"{short_number(spending.gpu_hours)} GPU hours"]
    cost = ("at least " if spending.unpriced and spending.cost_usd else "") + dollars(spending.cost_usd)
    words = ", ".join(part for part in (*parts, cost) if part)
    return words + (f", and {counted(spending.untimed, 'lost attempt')} of unknown length" if spending.untimed else "")


def tie_words(places: Sequence[int | None]) -> str:
    tied = places.count(1)
    return f"The first {tied} are tied. The order of their trials decides which counts as the best." if tied > 1 else ""


def missing_words(missing: int, size: int) -> str:
    """The mark of a group that is ranked without some of its trials."""
    return f"incomplete: {missing} of {size} missing" if 0 < missing < size else ""


def lead_words(lead: Lead) -> list[str]:
    """How sure the winner is, in a few sentences."""
    first, *others = lead["rivals"]
    if first["verdict"] == "unknown":
        words = [f"Whether the winner is surely ahead of the runner-up is unknown: {first['why']}."]
    else:
        low, high = (f"{end:.3g}" for end in first["interval"])
        seeds = "with the spread over seeds" if max(first["runs"]) > 1 else "one run each, so seeds may differ by more"
        words = [
            f"The winner is {'' if first['verdict'] == 'behind' else 'not '}surely ahead of the runner-up, "
            f"{_rivals([first])}: it leads by {first['lead']:.3g} (95% interval {low} to {high}; "
            f"paired over {counted(first['problems'], 'problem')}; {seeds})."
        ]
    if close := [rival for rival in lead["rivals"] if rival["verdict"] == "close"]:
        words.append(f"Cannot be told from the winner: {_rivals(close)}.")
    unknown = [rival for rival in others if rival["verdict"] == "unknown"]
    if unknown and any(rival["verdict"] != "unknown" for rival in lead["rivals"]):
        words.append(f"Unknown for {_rivals(unknown)}: {'; '.join(dict.fromkeys(r['why'] for r in unknown))}.")
    return words


def _rivals(rivals: list[Rival], most: int = 10) -> str:
    names = [first + (f" +{len(rest)}" if rest else "") for first, *rest in (rival["trials"] for rival in rivals)]
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if names[most:] else "")


def budget_words(budget: str | None) -> str:
    dry_run = budget in DRY_RUN_BUDGETS
    return f"Budget {budget}: the figures show that the sweep runs, not how good a model is." if dry_run else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def stage_name(stage: StageEntry | StageRow) -> str:
    """The stage with its trials, such as `sft [lr-0.1 +2]`."""
    trials = stage["run_ids"]
    if stage["scope"] == "sweep" or trials == ["default"]:
        return stage["stage"]
    return f"{stage['stage']} [{trials[0]}{f' +{len(trials) - 1}' if len(trials) > 1 else ''}]"
