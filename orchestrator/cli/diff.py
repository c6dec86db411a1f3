"""`diff`: where two trials' settings, figures and answers differ, on one screen."""

import argparse
import fnmatch
from collections import Counter
from collections.abc import Sequence
from itertools import chain, islice, zip_longest

from rich.cells import cell_len
from rich.table import Column, Table

from orchestrator.cli.terminal import Place, Terminal
from orchestrator.errors import UsageError, near_match, printable
from orchestrator.formatting import OUT_OF_DATE, budget_words, counted, names_in_short, short_number
from orchestrator.records import Json, Manifest, TrialRow
from orchestrator.redaction import redacted, secret_values
from orchestrator.report.transcripts import opening_of
from orchestrator.store.answers import Comparison, compare_answers
from orchestrator.store.arguments import POSITIONAL, stage_changes, written
from orchestrator.store.figures import trial_figures
from orchestrator.store.history import History
from orchestrator.store.layout import Root
from orchestrator.store.ranking import ranked_groups, stages_by_trial
from orchestrator.store.results import standing_manifest

_MOST_SETTINGS = 12
_MOST_FIGURES = 8
_MOST_EXAMPLES = 3
_WIDEST = 120
_UNSET = "(not set)"


def diff(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    manifest = standing_manifest(History.load(root, root.launched_sweep(arguments.name).name))
    first, second = (_trial(manifest, word) for word in (arguments.first, arguments.second))
    if first is second:
        raise UsageError(f"{arguments.first} and {arguments.second} are one trial, {first['id']}. Name two.")
    screen = _Diff(root, manifest, (first, second))
    screen.heading()
    screen.settings()
    screen.figures()
    screen.answers()
    return 0


def _trial(manifest: Manifest, word: str) -> TrialRow:
    """A rank is a row of `results`, counted from the top. Of a row's seeds it is the best."""
    trials = {trial["id"]: trial for trial in manifest["trials"]}
    if word in trials:
        return trials[word]
    if word.isdecimal():
        if not 1 <= int(word) <= len(groups := ranked_groups(manifest)):
            ranks = f"Ranks go from 1 to {len(groups)}" if groups else "No trial is ranked"
            raise UsageError(f"There is no rank {word}. {ranks}. Ids work too: {names_in_short(list(trials))}.")
        return groups[int(word) - 1].scored[0]
    if len(matches := fnmatch.filter(trials, word)) > 1:
        raise UsageError(f"{word!r} matches {len(matches):,} trials: {names_in_short(matches)}. Name one.")
    if not matches:
        hint = f" Did you mean '*{word}*'?" if fnmatch.filter(trials, f"*{word}*") else near_match(word, trials)
        raise UsageError(f"No trial of {manifest['sweep']} matches {word!r}.{hint}")
    return trials[matches[0]]


class _Diff:
    def __init__(self, root: Root, manifest: Manifest, trials: tuple[TrialRow, TrialRow]) -> None:
        self._root, self._manifest, self._trials = root, manifest, trials
        self._first, self._second = map(stages_by_trial(manifest["stages"]).__getitem__, (t["id"] for t in trials))
        self._terminal, self._place = Terminal(), Place(root.folder, manifest["sweep"])
        self._width, self._secrets = min(self._terminal.width, _WIDEST), secret_values()

    def heading(self) -> None:
        for letter, trial in zip("AB", self._trials, strict=True):
            standing = f"rank {trial['rank']}" if trial["rank"] else trial["state"]
            self._line(f"{letter}: {trial['id']} ({standing})", "bold")
        if averaged := self._manifest["average_over"]:
            self._line(f"These are single trials. Ranks go by the mean over {', '.join(averaged)}.", "dim")
        if words := budget_words(self._manifest["budget"]):
            self._line(words, "dim")
        for text in self._manifest["notices"]:
            if OUT_OF_DATE in text:
                self._line(text, "yellow")

    def settings(self) -> None:
        params = [trial["params"] for trial in self._trials]
        pairs = {name: [written(own.get(name, _UNSET)) for own in params] for name in params[0] | params[1]}
        rows = [[name, *pair] for name, pair in pairs.items() if pair[0] != pair[1]]
        said = {(name.rpartition(".")[2], first, second) for name, first, second in rows}
        changes, unknown = stage_changes(self._root, self._first, self._second)
        stages: dict[tuple[str, str, str], list[str]] = {}
        for stage, name, *values in changes:
            first, second = (_UNSET if value is None else value for value in values)
            is_passed_on = name.startswith(POSITIONAL) and [first, second] in pairs.values()
            if not is_passed_on and (name.rpartition(".")[2], first, second) not in said:
                stages.setdefault((name, first, second), []).append(stage)
        for (name, first, second), own in stages.items():
            rows.append([f"{own[0]}{f' +{len(own) - 1}' if own[1:] else ''}: {name}", first, second])
        self._table(["Settings", "A", "B"], rows, _MOST_SETTINGS, self._place.command("status", "--commands"))
        if unknown:
            self._line(f"Not compared, since A or B never started them: {names_in_short(unknown)}.", "dim")

    def figures(self) -> None:
        # Without a best trial, the sweep's own stages are nobody's.
        figures = trial_figures({**self._manifest, "trials": list(self._trials), "best_run_id": None})
        first, second = (figures[trial["id"]] for trial in self._trials)
        metric = self._manifest["metric"] or ""
        differing = [name for name in first if name in second and first[name] != second[name] and name != metric]
        names = [metric] * (metric in first or metric in second) + _by_interest(differing, metric)
        rows = [[name, *_figure_cells(first.get(name), second.get(name))] for name in names]
        everything = self._place.command("results", "--format", "csv")
        self._table(["Figures", "A", "B", "B - A"], rows, _MOST_FIGURES, everything)
        for letter, own, other in (("A", first, second), ("B", second, first)):
            if alone := [name for name in own if name not in other]:
                self._line(f"Only {letter} has {names_in_short(alone)}.", "dim")

    def answers(self) -> None:
        self._line("")
        metric = self._manifest["metric"]
        if not (comparison := compare_answers(self._first, self._second, metric)):
            unfinished = [f"{x} is {t['state']}" for x, t in zip("AB", self._trials, strict=True) if t["state"] != "ok"]
            why = " and ".join(unfinished) or "no stage of both saved a file in predictions/"
            self._line(f"Answers cannot be compared: {why}.")
            return
        shared, where = counted(len(comparison.shared), "problem"), f"{comparison.stage}/{comparison.file}"
        self._line(f"Answers to {shared} that both have, in {where}", "bold")
        if self._first[comparison.stage] is self._second[comparison.stage]:
            self._line(f"They are the same: A and B share their {comparison.stage}.")
            return
        for letter, own in zip("AB", comparison.answers, strict=True):
            if own.skipped:
                wanted = "A line must be a JSON object whose id is text or a whole number."
                self._line(f"Skipped {counted(own.skipped, 'line')} of {letter}'s. {wanted}", "yellow")
        if comparison.unshared:
            self._line(f"Left out: {counted(comparison.unshared, 'problem')} that only one of them has.", "yellow")
        for words in _verdict_words(comparison):
            self._line(words)
        self._examples(comparison)

    def _examples(self, comparison: Comparison) -> None:
        """The first that go each way in turn, so that they show losses as readily as gains."""
        values = comparison.verdicts() or comparison.values
        ways = [p for p, (a, b) in values.items() if a > b], [p for p, (a, b) in values.items() if a < b]
        turns = (problem for problem in chain.from_iterable(zip_longest(*ways)) if problem is not None)
        problems = list(islice(turns, _MOST_EXAMPLES)) or comparison.other_replies()[:_MOST_EXAMPLES]
        first, second = (own.rows(problems) for own in comparison.answers)
        for problem in problems:
            row = first[problem]
            messages = opening_of(row)
            prompt = messages[-1].get("content") if messages else row.get("prompt", f"id {problem}")
            expected = "" if row.get("answer") is None else f" (expected: {self._fitted(row['answer'], 30)})"
            self._terminal.line(f"> {self._fitted(prompt, self._width - 2 - cell_len(expected))}{expected}")
            for letter, own in zip("AB", (row, second[problem]), strict=True):
                start = f"  {letter}{_mark(own)}: "
                self._terminal.line(start + self._fitted(own.get("reply", ""), self._width - len(start)))

    def _table(self, titles: list[str], rows: Sequence[Sequence[str]], most: int, rest: str) -> None:
        self._line("")
        if not rows:
            self._line(f"{titles[0]}: none that both have differ.")
            return
        table = Table(*(Column(title, overflow="fold") for title in titles), box=None, pad_edge=False)
        names = [self._fitted(row[0], self._width // 2) for row in rows[:most]]
        room = (self._width - max(len(titles[0]), *map(cell_len, names))) // (len(titles) - 1) - 2
        for name, (_, *cells) in zip(names, rows, strict=False):
            table.add_row(name, *(self._fitted(cell, room) for cell in cells))
        self._terminal.show(table)
        if rows[most:]:
            self._line(f"and {len(rows) - most:,} more: {rest}", "dim")

    def _line(self, text: str, style: str | None = None) -> None:
        self._terminal.line(printable(redacted(text, self._secrets)), style)

    def _fitted(self, value: object, room: int) -> str:
        """On one line. A long text loses its middle, since an answer or a file's name is at its end."""
        text = printable(" ".join(redacted(written(value), self._secrets).split()))
        fitted, kept = text, max(room, 3) // 2
        while cell_len(fitted) > room and kept:
            fitted, kept = f"{text[:kept]}…{text[-kept:]}", kept - 1
        return fitted


def _by_interest(names: list[str], metric: str) -> list[str]:
    """Plain figures before nested ones. The stages take turns, and the one that ranks has three for the others' one."""
    seen, turns = Counter[tuple[str, bool]](), dict[str, tuple[bool, float]]()
    for name in names:
        stage, _, key = name.partition(".")
        seen[stage, "." in key] += 1
        turns[name] = "." in key, seen[stage, "." in key] / (3 if metric.startswith(f"{stage}.") else 1)
    return sorted(names, key=turns.__getitem__)


def _figure_cells(first: float | None, second: float | None) -> list[str]:
    cells = [written(value) if isinstance(value, bool) else short_number(value) for value in (first, second)]
    if first is None or second is None or isinstance(first, bool) or isinstance(second, bool):
        return [*cells, ""]
    return [*cells, "+" * (second > first) + short_number(second - first)]


def _verdict_words(comparison: Comparison) -> list[str]:
    words = []
    if verdicts := Counter(comparison.verdicts().values()):
        words.append(
            f"Only A is right on {verdicts[1, 0]:,}, only B on {verdicts[0, 1]:,}, "
            f"both on {verdicts[1, 1]:,}, neither on {verdicts[0, 0]:,}."
        )
    elif values := comparison.values.values():
        higher, lower = sum(b > a for a, b in values), sum(b < a for a, b in values)
        words.append(f"B's {comparison.measure} is higher on {higher:,} and lower on {lower:,}.")
    if other := comparison.other_replies():
        words.append(f"The replies differ on {len(other):,}.")
    lines = [" ".join(words)] if words else []
    if not (difference := comparison.difference()):
        return [*lines, "There is no paired difference: fewer than two problems have a figure in both."]
    interval = f"95% interval {difference.low:.3g} to {difference.high:.3g}"
    over = f", over {len(comparison.values):,}" if len(comparison.values) < len(comparison.shared) else ""
    sure = "more than chance on these problems" if difference.is_sure else "within chance on these problems"
    return [
        *lines,
        f"{comparison.measure}, B - A: {difference.mean:+.3g} (paired{over}; {interval}).",
        f"That is {sure}. Other seeds may differ by more.",
    ]


def _mark(row: Json) -> str:
    if isinstance(row.get("correct"), bool):
        return " right" if row["correct"] else " wrong"
    field = next((name for name in ("reward", "score", "loss") if isinstance(row.get(name), int | float)), None)
    return f" {field} {short_number(row[field])}" if field else ""
