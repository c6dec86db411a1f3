"""How a sweep stands, in words: the ranking, the gates, what failed, and what to type next."""

from typing import Literal

from rich.table import Table
from rich.text import Text

from orchestrator.cli.terminal import Place, Terminal
from orchestrator.cli.verdicts import print_gates
from orchestrator.errors import printable
from orchestrator.formatting import (
    INCOMPLETE_WORDS,
    budget_words,
    counted,
    duration,
    lead_words,
    missing_words,
    short_number,
    spending_words,
    stage_name,
    tie_words,
)
from orchestrator.records import UNENDED, Manifest
from orchestrator.store.manifest import overridden_stages, said_by_stages
from orchestrator.store.ranking import Group, ranked_groups, shared_places
from orchestrator.store.spending import Spending, paid_by, price_of, saved_by_growing, time_of
from orchestrator.store.whole_sweep import whole_sweep

_MOST_ROWS = 10


def print_summary(terminal: Terminal, manifest: Manifest, place: Place) -> None:
    _print_ranking(terminal, whole_sweep(manifest), place)
    for words, ids in overridden_stages(manifest).items():
        more = f" and {len(ids) - _MOST_ROWS} more" if len(ids) > _MOST_ROWS else ""
        terminal.line(f"{words} in: {', '.join(ids[:_MOST_ROWS])}{more}")
    _print_sentences(terminal, manifest, "highlights")
    failed = [stage for stage in manifest["stages"] if stage["state"] == "failed"]
    advised: set[str | None] = set()
    for stage in failed[:_MOST_ROWS]:
        terminal.line(f"Failed: {stage_name(stage)}: {printable(str(stage['error_message']))}", "bold red")
        if stage["failure_analysis"] not in advised:
            advised.add(stage["failure_analysis"])
            terminal.line(f"    {stage['failure_analysis']}")
    if len(failed) > _MOST_ROWS:
        terminal.line(f"Failed: {len(failed) - _MOST_ROWS} more.", "bold red")
    pruned = {trial["id"] for trial in manifest["trials"] if trial["state"] == "pruned"}
    if pruned:
        terminal.line(f"Pruned {len(pruned):,} of {counted(len(manifest['trials']), 'trial')}.")
    if (halving := manifest.get("halving")) and len(halving["rounds"]) > 1:
        longer = place.command("add", "AXIS=VALUE", f"{halving['axis']}={halving['budgets'][-1]:g}")
        terminal.line(f"To grow a trial that halving left behind: {longer}")
    if words := budget_words(manifest["budget"]):
        terminal.line(words)
    _print_spending(terminal, manifest)
    if caveat := manifest.get("caveat"):
        terminal.line(caveat)
    _print_savings(terminal, manifest)
    terminal.line(f"Results: {place.path(f'sweeps/{place.sweep}')}")
    print_gates(terminal, manifest)
    _print_sentences(terminal, manifest, "alerts", "ALERT: ", "bold red")
    if manifest["status"] == "running":
        terminal.line(f"Ray dashboard: {manifest['dashboard'] or 'none'}")
    elif manifest["status"] != "queued" and _has_work_left(manifest, pruned):
        terminal.line(f"To finish it: {place.command('rerun')}")


def _has_work_left(manifest: Manifest, pruned: set[str]) -> bool:
    if (search := manifest.get("search")) and manifest["status"] != "ok" and search["used"] < search["budget"]:
        return True
    everyone = [trial["id"] for trial in manifest["trials"]]
    unfinished = (stage for stage in manifest["stages"] if stage["state"] not in ("ok", "pruned"))
    return any(not pruned.issuperset(stage["run_ids"] or everyone) for stage in unfinished)


def _print_ranking(terminal: Terminal, manifest: Manifest, place: Place) -> None:
    if not (groups := ranked_groups(manifest)):
        return
    places = shared_places((group.missing, group.mean) for group in groups)
    ranked = [(n, group, trial) for n, group in zip(places, groups, strict=True) for trial in group.scored]
    table = Table("rank", box=None, pad_edge=False)
    table.add_column("trial", overflow="fold")
    table.add_column(Text(printable(f"{manifest['metric']} ({manifest['goal']})")), overflow="fold")
    for number, group, trial in ranked[:_MOST_ROWS]:
        mark = [missing_words(group.missing, group.size)] if group.missing else []
        table.add_row(str(number), trial["id"], short_number(trial["metric"]), *mark)
    terminal.line()
    terminal.line(_winner_words(manifest, groups[0]), "bold")
    if lead := manifest.get("lead"):
        for words in lead_words(lead):
            terminal.line(words)
    elif groups[1:] and manifest["status"] not in UNENDED:
        terminal.line(f"Whether the winner is surely ahead is unknown here. See: {place.command('report')}")
    terminal.line()
    terminal.show(table)
    if len(ranked) > _MOST_ROWS:
        terminal.line(f"and {len(ranked) - _MOST_ROWS} more: {place.command('results')}", "dim")
    if "whole_sweep" in manifest:
        terminal.line(f"Results of earlier launches count too. To see which: {place.command('results')}", "dim")
    if averaged := manifest.get("average_over"):
        terminal.line(f"Ranks go by the mean over {', '.join(averaged)}, which `results` shows.", "dim")
    if any(group.missing for group in groups):
        terminal.line(INCOMPLETE_WORDS, "dim")
    if tie := tie_words(places):
        terminal.line(tie, "dim")
    terminal.line()


def _winner_words(manifest: Manifest, group: Group) -> str:
    best = group.scored[0]
    so_far = " so far" if manifest["status"] in UNENDED else ""
    words = f"Best{so_far}: {best['id']}, with {manifest['metric']} {short_number(best['metric'])}"
    if len(group.scored) > 1:
        words += f" and a mean of {short_number(group.mean)} over {len(group.scored)} trials"
    return words + (f" ({missing_words(group.missing, group.size)})." if group.missing else ".")


def _print_sentences(
    terminal: Terminal, manifest: Manifest, name: Literal["alerts", "highlights"], prefix: str = "", style: str = ""
) -> None:
    said = said_by_stages(manifest, name)
    for stage, sentence in said[:_MOST_ROWS]:
        terminal.line(f"{prefix}{stage_name(stage)}: {printable(sentence)}", style)
    if len(said) > _MOST_ROWS:
        terminal.line(f"{prefix}status.json has {len(said) - _MOST_ROWS} more {name}.", style)


def _print_spending(terminal: Terminal, manifest: Manifest) -> None:
    paid = paid_by([whole_sweep(manifest)])
    if paid == Spending():
        return
    rows = manifest["commands"]
    launches = len({manifest["segment"], *(row["segment"] for row in rows)})
    segments = f" over {launches} launches" if launches > 1 else ""
    failed = Spending.total(time_of(row) for row in rows if row["reason"] not in (None, "pruned", "cancelled"))
    waste = f" Failed attempts took {duration(failed.seconds)} of that." if failed.seconds >= 0.1 else ""
    terminal.line(f"Spent by this sweep's own commands{segments}: {spending_words(paid)}.{waste}")


def _print_savings(terminal: Terminal, manifest: Manifest) -> None:
    timed = [stage for stage in manifest["stages"] if stage["state"] == "ok" and stage["elapsed_seconds"]]
    shared = sum((s["elapsed_seconds"] or 0) * (len(s["run_ids"]) - 1) for s in timed if s["scope"] == "trial")
    reused = [stage for stage in timed if stage["reused"]]
    if shared >= 0.1:
        terminal.line(f"Sharing stages between trials saved {duration(shared)}.")
    if grown := [stage for stage in timed if stage.get("grew_from")]:
        saved = spending_words(saved_by_growing(grown))
        terminal.line(f"Growing {counted(len(grown), 'stage')} from shorter results saved about {saved}.")
    if reused:
        terminal.line(f"Reusing {counted(len(reused), 'earlier result')} saved {spending_words(price_of(reused))}.")
