"""What a sweep brings to a page, from its manifest and the files of its stages."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from orchestrator.errors import UsageError
from orchestrator.formatting import budget_words, counted, date, dollars, elapsed, finite, names_in_short, number, text
from orchestrator.records import Json, Manifest
from orchestrator.report.attempts import failure_blocks, sweep_timeline
from orchestrator.report.blocks import Block, Fact, Fold, Line, Note, Pairs, Source, gate_fact
from orchestrator.report.evaluations import Score, before_and_after, score_at
from orchestrator.report.files import file_source, read_file
from orchestrator.report.lineage import Lineages, parents_of
from orchestrator.report.series import series_of
from orchestrator.store.gates import BUILT_IN_GATES
from orchestrator.store.history import metrics_path
from orchestrator.store.manifest import overridden_stages, said_by_stages
from orchestrator.store.metrics import mean_of, metrics_file, metrics_rows, sentences_at
from orchestrator.store.ranking import deciding_gates_of, ranked_groups, shared_places, stages_by_trial
from orchestrator.store.spending import paid_by
from orchestrator.store.whole_sweep import whole_sweep

MOST_METRICS_BYTES = 64_000_000
_MOST_COMPARED = 3
_MOST_NOTES = 5
_RECORDS = ("run.json", "report.json")


class Sweep:
    def __init__(self, manifest: Manifest, title: str, *, alone: bool) -> None:
        self.manifest = manifest = whole_sweep(manifest)
        self.title = title
        self.stages = stages_by_trial(manifest["stages"])
        self._ranking_stage, _, self.metric_key = str(manifest["metric"] or "").partition(".")
        self.pruned_at = {trial: cut["step"] for cut in manifest.get("pruned", ()) for trial in cut["trials"]}
        self._prefix = "" if alone else f"{title}/"
        best = manifest["best_run_id"]
        self._best_stages = self.stages.get(best or "", {})
        self._trials = sorted(manifest["trials"], key=lambda t: (t["id"] != best, t["rank"] is None, t["rank"] or 0))

    def run(self, trial: str) -> str:
        """The trial's name on the page."""
        return self._prefix + trial

    def result(self, trial: str) -> Json | None:
        """The result of the stage that ranks the trial."""
        stage = self.stages[trial].get(self._ranking_stage)
        return stage["result"] if stage else None

    def result_id(self, trial: str) -> str:
        """The same for trials that share the stage that ranks."""
        stage = self.stages[trial].get(self._ranking_stage)
        return (stage and stage["path"]) or trial

    def score(self, trial: str) -> Score | None:
        return score_at(self.result(trial), self.metric_key)

    def source(self, metrics_bytes: int) -> Source:
        manifest = self.manifest
        gates: dict[str, bool | None] = {name: manifest[name] for name in BUILT_IN_GATES if manifest[name] is not None}
        gates |= deciding_gates_of(manifest)
        lines, left_out = self._lines(metrics_bytes)
        sections = {
            "Failures": failure_blocks(manifest, list(dict.fromkeys((*BUILT_IN_GATES, *gates)))),
            "Curves": left_out,
            "Before and after": self._before_and_after(),
            "Timeline": sweep_timeline(manifest),
            "Records": self._records(),
        }
        settings = [f"{name} {manifest[name]}" for name in ("budget", "training_mode") if manifest[name]]
        about = [names_in_short(manifest["model_sweep"]), *settings, date(manifest["started_at"])]
        about += [f"launch {manifest['segment']}"] if manifest["segment"] > 1 else []
        runs = [self.run(trial["id"]) for trial in self._trials]
        return Source(self.title, about, manifest["status"], self._facts(gates), self._notes(), sections, lines, runs)

    def _facts(self, gates: dict[str, bool | None]) -> list[Fact]:
        manifest, facts = self.manifest, []
        if leaders := [trial for trial in self._trials if trial["rank"] == 1 and finite(trial["metric"]) is not None]:
            mean = mean_of([trial["metric"] or 0 for trial in leaders])
            whose = f"mean of {leaders[0]['id']} and {len(leaders) - 1} more" if leaders[1:] else leaders[0]["id"]
            facts.append(Fact(f"best {manifest['metric']}", number(mean), whose))
        states = Counter(trial["state"] for trial in self._trials)
        detail = ", ".join(f"{count:,} {state}" for state, count in states.items())
        facts.append(Fact("trials", f"{len(self._trials):,}", detail))
        for name, held in gates.items():
            required = name in manifest["required_gates"]
            whose = "best trial" if required and manifest.get("require_of") == "best" else "all trials"
            facts.append(gate_fact(name, held, required=required, whose=whose))
        paid = paid_by([manifest])
        timed = [stage for stage in manifest["stages"] if stage["state"] == "ok" and stage["scope"] == "trial"]
        saved = sum((stage["elapsed_seconds"] or 0) * (len(stage["run_ids"]) - 1 + stage["reused"]) for stage in timed)
        taken = f"reuse saved {elapsed(saved)}" if saved >= 1 else ""
        facts.append(Fact("time in stages", elapsed(paid.seconds), taken))
        facts += [Fact("GPU hours", number(paid.gpu_hours))] if paid.gpu_hours else []
        return facts + ([Fact("cost", dollars(paid.cost_usd))] if dollars(paid.cost_usd) else [])

    def _notes(self) -> list[Note]:
        manifest = self.manifest
        notes = [words for words in (budget_words(manifest["budget"]), manifest.get("caveat")) if words]
        for name, stage in self._best_stages.items():
            notes += [f"The best trial's {name}: {text(words)}" for words in sentences_at(stage["result"], "warnings")]
        notes += [f"{words} in {names_in_short(trials)}." for words, trials in overridden_stages(manifest).items()]
        shown = [*(Note(words, "warn") for words in notes), *map(Note, manifest["notices"])]
        alerts = [Note(words, "bad") for words in self._said("alerts")]
        highlights = [Note(words) for words in self._said("highlights")]
        return [*_first(alerts, "alert"), *_first(shown, "note"), *_first(highlights, "highlight")]

    def _said(self, name: Literal["alerts", "highlights"]) -> Iterator[str]:
        for stage, sentence in said_by_stages(self.manifest, name):
            whose = f" of {names_in_short(stage['run_ids'])}" if stage["scope"] == "trial" else ""
            yield f"{stage['stage']}{whose}: {text(sentence)}"

    def _lines(self, room: int) -> tuple[list[Line], list[Block]]:
        """The best trials' first, until so many bytes are read that the page would be slow to make."""
        places = {trial["id"]: place for place, trial in enumerate(self._trials)}
        stages = [stage for stage in self.manifest["stages"] if stage["path"] and stage["run_ids"]]
        lines, left_out, lineages = [], 0, Lineages()
        for stage in sorted(stages, key=lambda stage: min(places.get(trial, 0) for trial in stage["run_ids"])):
            if not (path := metrics_path(stage)) or not (size := _size_of(str(metrics_file(Path(path))))):
                continue
            parents = parents_of(stage["path"] or "")
            size += sum(_size_of(str(parent.metrics)) for parent in parents)
            if size > room:
                left_out += 1
                continue
            room -= size
            runs = [self.run(trial) for trial in stage["run_ids"]]
            name = self.run(f"shared by {len(runs):,} trials") if runs[1:] else runs[0]
            with contextlib.suppress(RecursionError):
                state = "" if stage["state"] == "ok" else f" ({stage['state']})"
                line = Line(name + state, runs, stage["stage"], series_of(metrics_rows(Path(path))))
                lines.append(lineages.continued(line, parents) if parents else line)
        words = (
            f"The curves of {counted(left_out, 'stage')} are left out: a page takes {MOST_METRICS_BYTES // 10**6} MB "
            "of metrics, the best trials' first. To see one, give its metrics.jsonl to the report command."
        )
        notes: list[Block] = [Note(words, "warn")] if left_out else []
        if lineages.lines:
            notes.append(
                Note("A branch's curve continues its parent's, which is dashed. Its steps include the parent's.")
            )
        return [*lines, *lineages.lines], notes

    def _before_and_after(self) -> list[Block]:
        folds: list[Block] = []
        groups = ranked_groups(self.manifest)
        places = shared_places((group.missing, group.mean) for group in groups)
        marks = {t["id"]: f"#{place} " for place, group in zip(places, groups, strict=True) for t in group.scored}
        for trial in [trial for trial in self._trials if trial["state"] == "ok"][:_MOST_COMPARED]:
            if blocks := before_and_after(self.stages[trial["id"]], self.metric_key):
                folds.append(Fold(marks.get(trial["id"], "") + trial["id"], blocks, not folds, trial["id"]))
        return folds

    def _records(self) -> list[Block]:
        """The run record and the RL report of the best trial."""
        best, folds = self.manifest["best_run_id"], list[Block]()
        for name, stage in self._best_stages.items():
            for path in (Path(stage["path"], file) for file in _RECORDS if stage["path"]):
                if 0 < _size_of(str(path)) < MOST_METRICS_BYTES // 100:
                    with contextlib.suppress(UsageError):  # A user's stage may have its own use for the name.
                        record = file_source(read_file(path), path, path.name)
                        facts = Pairs([(fact.label, fact.value) for fact in record.facts])
                        parts = [block for blocks in record.sections.values() for block in blocks]
                        folds.append(Fold(f"{best}: {name}/{path.name}", [facts, *record.notes, *parts]))
        return folds


def _size_of(path: str) -> int:
    """0 for what is missing, and for a pipe or a device, which could be read for ever."""
    try:
        return os.stat(path).st_size  # noqa: PTH116 - a large sweep asks ten thousand times
    except (OSError, ValueError):
        return 0


def _first(notes: list[Note], kind: str) -> list[Note]:
    rest = notes[_MOST_NOTES:]
    return notes[:_MOST_NOTES] + ([Note(f"status.json has {counted(len(rest), f'more {kind}')}.")] if rest else [])
