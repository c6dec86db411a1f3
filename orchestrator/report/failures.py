"""What failed and why: stages, gates, and attempts that were made good later."""

import shlex
from collections import defaultdict
from collections.abc import Sequence

from orchestrator.formatting import counted, names_in_short, text
from orchestrator.records import CommandRow, Json, Manifest, Reason, StageRow
from orchestrator.report.blocks import Block, Failure, Fold, Note
from orchestrator.report.timeline import outcome_of
from orchestrator.store.metrics import sentences_at, value_at

_MOST_OPEN = 8
_MOST_FOLDED = 200
_Failed = tuple[StageRow | CommandRow, Reason | None]


def failure_blocks(manifest: Manifest, gates: list[str]) -> list[Block]:
    """A log is named and never quoted: it may hold secrets, and a report gets passed around."""
    attempts = [
        row for row in manifest["commands"] if outcome_of(row["args"], row["returncode"], row["reason"]) == "failed"
    ]
    reasons = {row["log"]: row["reason"] for row in attempts}
    failed = [(stage, reasons.get(stage["log"])) for stage in manifest["stages"] if stage["state"] == "failed"]
    last_logs = {stage["log"] for stage, _ in failed}
    earlier = [(row, row["reason"]) for row in attempts if row["log"] not in last_logs]
    current = [*_grouped(failed, manifest["root"], "bad"), *_failed_gates(manifest, gates)]
    blocks: list[Block] = [*current[:_MOST_OPEN]]
    if rest := current[_MOST_OPEN:]:
        blocks.append(_folded(f"{len(rest):,} more", rest))
    if earlier:
        title = f"{counted(len(earlier), 'earlier attempt')} failed"
        blocks.append(_folded(title, _grouped(earlier, manifest["root"], "warn"), open=not current))
    return blocks


def sentences(result: Json | None, name: str) -> list[str]:
    return [text(sentence) for sentence in sentences_at(result, name)]


def _folded(title: str, failures: list[Failure], *, open: bool = False) -> Fold:
    more = [Note(f"{len(failures) - _MOST_FOLDED:,} more are in status.json.")] if failures[_MOST_FOLDED:] else []
    return Fold(title, [*failures[:_MOST_FOLDED], *more], open and len(failures) <= _MOST_OPEN)


def _grouped(rows: Sequence[_Failed], root: str, tone: str) -> list[Failure]:
    """One entry for all that failed alike, the commonest first."""
    groups: dict[tuple[str, str | None], list[_Failed]] = defaultdict(list)
    for row, reason in rows:
        groups[row["stage"], row["error_message"]].append((row, reason))
    failures = []
    for (stage, message), alike in sorted(groups.items(), key=lambda pair: -len(pair[1])):
        last, reason = alike[-1]
        trials = list(dict.fromkeys(trial for row, _ in alike for trial in row["run_ids"]))
        badge = (reason or "failed") + (f", {len(alike):,} times" if alike[1:] else "")
        details = [text(shlex.join(last["args"]), 4000)] if last["args"] else []
        details += [last["log"].removeprefix(f"{root}/")] if last["log"] else []
        failures.append(Failure(stage, badge, tone, names_in_short(trials), message, last["failure_analysis"], details))
    return failures


def _failed_gates(manifest: Manifest, gates: list[str]) -> list[Failure]:
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for stage in manifest["stages"]:
        verdicts = {name: value_at(stage["result"], name) for name in gates} if stage["result"] else {}
        if names := [name for name, held in verdicts.items() if held is not True and held is not None]:
            reasons = "\n".join(sentences(stage["result"], "failures"))
            groups[stage["stage"], ", ".join(names), reasons] += stage["run_ids"]
    return [
        Failure(f"{stage}: {names}", "gate", "bad", names_in_short(trials), reasons)
        for (stage, names, reasons), trials in groups.items()
    ]
