"""The verb `plan`."""

import argparse
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from orchestrator.cli import operations
from orchestrator.cli.launch import sweep_of
from orchestrator.cli.terminal import Terminal
from orchestrator.formatting import counted, duration, names_in_short
from orchestrator.run.preview_records import Estimate, Preview, StagePreview

Line = tuple[str, str | None]
"""A text and its style."""

_MOST_TRIALS, _MOST_NOTES = 4, 3
_FIGURE = re.compile(r"\d+(?:\.\d+)?")
_COLUMNS = ("stage", "run", "reuse", "skip", "each", "resources", "why")


def plan(arguments: argparse.Namespace) -> int:
    preview, terminal = operations.plan(sweep_of(arguments)), Terminal()
    for text, style in plan_lines(preview, full=arguments.full):
        terminal.line(text, style)
    return 0


def plan_lines(preview: Preview, *, full: bool = False) -> Iterator[Line]:
    yield from ((text, None) for text in preview.notices if full or text not in preview.knock_on_notices)
    trials = [trial.id for trial in preview.trials]
    yield f"Trials: {', '.join(trials) if full or len(trials) <= _MOST_TRIALS else names_in_short(trials)}", None
    if full:
        yield from (line for stage in preview.stages for line in _in_full(stage))
    else:
        yield from _table(preview.stages)
    if preview.batch_script:
        yield "A launch would give sbatch this:", None
        yield from ((f"    {line}", "dim") for line in preview.batch_script.splitlines())
    yield from ((text, None) for text in preview.check_notices)
    yield from ((f"Warning: {text}", "red") for text in preview.warnings)
    yield from ((f"A launch would be refused. {text}", "bold red") for text in preview.refusals)
    if preview.estimate:
        yield from ((text, None) for text in _estimate(preview.estimate))
    counts = Counter(stage.action for stage in preview.stages)
    size = f"{counted(len(trials), 'trial')}, {counted(len(preview.stages), 'distinct stage')}"
    pruned = f", {counts['skip']} pruned" if counts["skip"] else ""
    yield f"{preview.sweep}: {size}: {counts['run']} to run, {counts['reuse']} up to date{pruned}.", "bold"


def _in_full(stage: StagePreview) -> Iterator[Line]:
    if stage.action != "run":
        yield f"{stage.action:5} {stage.name}: {stage.why}", "green" if stage.action == "reuse" else "blue"
        return
    yield f"run   {stage.name}: {stage.why} ({stage.resources})", "yellow"
    yield f"        {stage.command}", "dim"
    if stage.growth:
        yield f"        It {stage.growth}", None
    if stage.seconds:
        yield f"        It takes {stage.seconds.words()}.", None
    for service in stage.services:
        yield f"        service {service.name} ({service.resources})", None
        yield f"            {service.command}", "dim"
    for kind, text in stage.findings:
        if kind in ("note", "warning"):
            yield (f"        {text}", None) if kind == "note" else (f"        Warning: {text}", "red")


def _table(stages: Sequence[StagePreview]) -> Iterator[Line]:
    """A row for each name of a stage. A column with nothing in it is left out."""
    kinds: dict[str, list[StagePreview]] = defaultdict(list)
    for stage in stages:
        kinds[stage.stage].append(stage)
    rows = [_row(name, members) for name, members in kinds.items()]
    widths = {at: max(len(row[at]) for row in (_COLUMNS, *rows)) for at in range(len(_COLUMNS))}
    shown = [at for at in widths if any(row[at] for row in rows)]
    for row in (_COLUMNS, *rows):
        style = "bold" if row is _COLUMNS else "yellow" if row[1] else "green"
        yield "  ".join(row[at].ljust(widths[at]) for at in shown).rstrip(), style
    to_run = [stage for stage in stages if stage.action == "run"]
    if services := {f"{each.name} ({each.resources})": None for stage in to_run for each in stage.services}:
        yield f"Services: {names_in_short(list(services))}", None
    yield from ((text, None) for text in _largest_notes(to_run))
    if to_run:
        yield "--full lists every stage, with its command.", "dim"


def _largest_notes(stages: Sequence[StagePreview]) -> list[str]:
    """Of the checks' notes that differ only in their figures, such as those on memory, the one with the largest."""
    alike: dict[str, list[tuple[list[float], str]]] = defaultdict(list)
    for stage in stages:
        for text in (text for kind, text in stage.findings if kind == "note"):
            alike[_FIGURE.sub("", text)].append(([*map(float, _FIGURE.findall(text))], f"{stage.name}: {text}"))
    return [line for _, line in sorted(map(max, alike.values()), reverse=True)[:_MOST_NOTES]]


def _row(name: str, members: Sequence[StagePreview]) -> tuple[str, ...]:
    counts, to_run = Counter(stage.action for stage in members), [stage for stage in members if stage.action == "run"]
    times = sorted(stage.seconds.likely for stage in to_run if stage.seconds)
    each = [*dict.fromkeys(map(duration, times[:1] + times[-1:]))]
    growing = sum(stage.growth is not None and stage.growth.startswith("grows") for stage in to_run)
    why = _first_of([stage.why for stage in to_run]) + f"; {growing} from a shorter run" * bool(growing)
    numbers = (str(counts[action] or "") for action in ("run", "reuse", "skip"))
    return (
        name,
        *numbers,
        " to ".join(each) + " or ?" * (0 < len(times) < len(to_run)),
        _first_of([stage.resources for stage in to_run]),
        why,
    )


def _first_of(texts: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(texts))
    return f"{distinct[0]} (+{len(distinct) - 1})" if distinct[1:] else "".join(distinct)


def _estimate(estimate: Estimate) -> Iterator[str]:
    if not estimate.seconds.likely and estimate.unknown:
        yield " ".join(
            ["Expected time: nothing to go by, until stages like these have run in this root.", *estimate.caveats]
        )
        return
    partly = f", without {names_in_short(list(estimate.unknown))}, for which there is nothing to go by" * bool(
        estimate.unknown
    )
    yield f"Expected time: {estimate.seconds.words()}{partly}."
    if estimate.gpu_hours.most:
        yield f"GPU hours: {estimate.gpu_hours.words(_hours)}."
    yield f"Longest path: {' > '.join(estimate.longest_path)}, {estimate.longest_path_seconds.words()}."
    if estimate.caveats:
        yield " ".join(estimate.caveats)


def _hours(value: float) -> str:
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"
