"""The corpus report: what became of every row that was read."""

from collections import Counter
from typing import Any

import numpy as np

from workers.data.index import Store
from workers.data.records import PLACES_SHOWN
from workers.data.splitting import Division, conflicting_prompts


def corpus_report(division: Division, sources: list[dict[str, Any]], store: Store) -> dict[str, Any]:
    dropped = [Counter(source["dropped"]) for source in sources]
    places: dict[str, list[str]] = {}
    for source in sources:
        for reason, found in source["dropped_at"].items():
            places.setdefault(reason, []).extend(found)
    for reason, parts in division.dropped.items():
        rows = np.concatenate(parts)
        for source_index, count in zip(*np.unique(rows["source"], return_counts=True), strict=True):
            dropped[source_index][reason] += int(count)
        places[reason] = [problem["id"] for problem in store.read(rows[:PLACES_SHOWN])]

    entries = []
    for source, counts in zip(sources, dropped, strict=True):
        read = source["rows"] + sum(source["dropped"].values())
        about = {name: source[name] for name in ("split", "source", "revision", "weight")}
        entries.append({**about, "rows_read": read, "rows_kept": read - counts.total(), "dropped": counts})
    total = sum(dropped, Counter())
    kept = np.concatenate(list(division.splits.values()))
    return {
        "rows_read": sum(entry["rows_read"] for entry in entries),
        "rows_kept": sum(entry["rows_kept"] for entry in entries),
        "rows_dropped": total.total(),
        "dropped": total,
        "dropped_at": {reason: found[:PLACES_SHOWN] for reason, found in places.items()},
        "splits": {split: len(rows) for split, rows in division.splits.items()},
        "carved": division.carved,
        "has_answers": bool(kept["answer"].any()),
        "conflicting_prompts": conflicting_prompts(kept),
        "sources": entries,
    }


def describe(report: dict[str, Any]) -> str:
    lines = [f"{report['rows_read']:,} rows read, {report['rows_kept']:,} kept"]
    for reason, count in report["dropped"].items():
        lines.append(f"  {count:,} left out as {reason}, such as {report['dropped_at'][reason][0]}")
    if report["conflicting_prompts"]:
        lines.append(f"  {report['conflicting_prompts']:,} prompts have more than one answer, and keep them all")
    for split, count in report["splits"].items():
        lines.append(f"{split}: {count:,} rows" + (", carved out of the training rows" * (split in report["carved"])))
    if report.get("disjoint"):
        lines.append("sft and rl share no prompt. Where rows are short, rl keeps half, or rl_rows if that is less")
    return "\n".join(lines)
