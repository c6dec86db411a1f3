"""Writes down what happens in a segment: in the journal at once, and in the manifest and database as time allows."""

import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Literal, Protocol, Unpack

from orchestrator.plan.plan import Plan
from orchestrator.plan.stage import ServiceSpec
from orchestrator.records import FinalStatus, HalvingProgress, Manifest, PruningVerdict, StageEntry, StageState
from orchestrator.report import write_sweep_report
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.recording.header import trial_rows
from orchestrator.run.recording.notifier import Notifier
from orchestrator.run.recording.shared_files import SharedFiles
from orchestrator.run.scheduling.protocol import FinalState
from orchestrator.store.catalog import update_catalog
from orchestrator.store.database import index_sweep
from orchestrator.store.documents import replace_document
from orchestrator.store.history import REUSE, Journal, Suggested, attempt_entry, spent_so_far
from orchestrator.store.layout import drop_links_except, link_result
from orchestrator.store.lead import lead_of
from orchestrator.store.manifest import project, write_manifest
from orchestrator.store.ranking import stages_by_trial
from orchestrator.store.receipts import Attempt
from orchestrator.store.whole_sweep import whole_sweep

_MANIFEST_SECONDS = 0.5
_DATABASE_SECONDS = 2.0
# A large sweep's manifest is rewritten less often, so that the driver spends little of its time on it.
_SHARE_OF_TIME = 0.03
_FAILED: tuple[StageState, ...] = ("failed", "blocked")
Transition = Literal["started", "waiting", "retrying", "reused", "ready", "stopped", FinalState]


class Observer(Protocol):
    """Shows a launch to the user while it runs."""

    def notice(self, text: str) -> None: ...

    def stage(self, transition: Transition, entry: StageEntry) -> None: ...

    def refresh(self, manifest: Manifest) -> None: ...


class Recorder:
    def __init__(self, graph: Graph, observer: Observer) -> None:
        self.history = history = graph.history
        self.segment = history.segments[-1]
        self._graph = graph
        self._observer = observer
        self._journal = Journal(self.segment)
        self._manifest_due = self._database_due = 0.0
        self._indexed: object = None
        self._told: set[str] = set()
        self._linked: dict[Node, tuple[Path, int]] = {}
        self._notifier = Notifier(graph.plan.settings.notify, history.root, history.sweep.name, self.tell)
        self._shared_files = SharedFiles()
        self._has_work = bool(graph.to_run())
        earlier = history.attempts(last_is_live=True)
        self._succeeded = {attempt.result for attempt in earlier if attempt.reason is None}
        self._tried = Counter(_without_generation(attempt.result) for attempt in earlier)

    def open(self) -> None:
        """Enter every stage as it stands. Those of trials that a rerun leaves out stay as they ended."""
        before = stages_by_trial(self.history.segments[-2].stages.values()) if len(self.history.segments) > 1 else {}
        for node in self._graph.all_nodes():
            if node.finished:
                self.reused(node, quietly=True)
                continue
            self.update(node, **self._graph.entry(node))
            if not self._graph.is_selected(node):
                last = before.get(node.trials[0], {}).get(node.spec.name, {})
                self.update(node, **self._as_it_ended(node, last))
        ended = [node for node in self._graph.nodes.values() if node.finished or self._was_stopped_by_pruning(node)]
        ended += [node for node in self._graph.sweep_nodes.values() if node.finished and node.spec.of_best]
        drop_links_except(self.history.sweep, {(t, node.spec.name) for node in ended for t in node.trials})
        for verdict in {id(verdict): verdict for verdict in self._graph.pruned.values()}.values():
            self._journal.add({"event": "pruned", "verdict": verdict})
        for text in self._graph.plan.notices:
            self._journal.add({"event": "notice", "text": text})
        # The header makes the segment exist, so it comes last: a rerun must find every finished stage entered.
        self.segment.paths.journal.unlink(missing_ok=True)
        self._journal.flush(durable=True)
        self.segment.header["journal_events"] = {str(s.paths.number): s.events for s in self.history.segments[-2:]}
        replace_document(self.segment.paths.header, self.segment.header, durable=True, indent=2)

    def added(self, more: Plan, nodes: list[Node]) -> None:
        """Enter new trials: after their stages, so that none is partly recorded, and before any starts."""
        for node in nodes:
            if node.id in self.segment.stages:
                if self.segment.stages[node.id]["state"] in ("cancelled", "pruned") and self._graph.is_selected(node):
                    self.update(node, run_ids=node.trials, state="pending")
                else:
                    self.update(node, run_ids=node.trials)
                if node.finished:
                    self.link(node)
            elif node.finished:
                self.reused(node)
            else:
                self.update(node, **self._graph.entry(node))
                if not self._graph.is_selected(node):
                    self.update(node, state="cancelled")
        amendments = {t.id: more.invocation.amendments[t.id] for t in more.trials if t.id in more.invocation.amendments}
        event: Suggested = {"event": "suggested", "trials": trial_rows(more.trials), "amendments": amendments}
        if len(more.invocation.added) > len(self.segment.header["recipe"]["added"]):
            search = more.settings.search
            event |= {"recipe": asdict(more.invocation), "search": search.model_dump() if search else None}
        self._journal.add(event)
        self._journal.flush(durable=True)

    def halved(self, halving: HalvingProgress) -> None:
        if halving != self.segment.header.get("halving"):
            self._journal.add({"event": "halved", "halving": halving})

    def pruned(self, verdict: PruningVerdict) -> None:
        self._journal.add({"event": "pruned", "verdict": verdict})
        self._journal.flush(durable=True)
        first, *others = verdict["trials"]
        who, metric = first + (f" and {len(others)} more" if others else ""), verdict["settings"]["metric"]
        standing = f"{verdict['value']:.4g}, in place {verdict['place']} of {verdict['of']}"
        self._observer.notice(f"Pruning {who}: at step {verdict['step']} its {metric} is {standing}.")

    def search_failed(self, why: str) -> None:
        self._journal.add({"event": "search_failed", "why": why})
        self.notice(why)

    def update(self, node: Node, transition: Transition | None = None, **entry: Unpack[StageEntry]) -> None:
        kind: Literal["stage", "service"] = "service" if isinstance(node.spec, ServiceSpec) else "stage"
        self._journal.add({"event": kind, "id": node.id, "entry": entry})
        if transition:
            self.announce(node, transition)

    def announce(self, node: Node, transition: Transition, **more: Unpack[StageEntry]) -> None:
        entries = self.segment.services if isinstance(node.spec, ServiceSpec) else self.segment.stages
        self._observer.stage(transition, entries[node.id] | more)
        if transition == "failed" and entries is self.segment.stages:  # A service's failure shows in its users.
            self._notifier.stage_failed(entries[node.id])

    def notice(self, text: str) -> None:
        """Show the text once, and keep it in the manifest."""
        if text not in self.segment.notices:
            self._journal.add({"event": "notice", "text": text})
            self._observer.notice(text)

    def tell(self, text: str) -> None:
        """Show the text once, without keeping it."""
        if text not in self._told:
            self._told.add(text)
            self._observer.notice(text)

    def dashboard(self, address: str | None) -> None:
        self._journal.add({"event": "dashboard", "address": address})

    def next_attempt_number(self, node: Node) -> int:
        self._tried[name := _without_generation(str(node.bound.result))] += 1
        return self._tried[name]

    def launched(self, node: Node, attempt: Attempt) -> None:
        self._has_work = True
        self._journal.add({"event": "launched", "id": node.id, "attempt": attempt})
        self.update(node, "started", **attempt_entry(attempt) | {"state": "running"})
        self._journal.flush()  # Before it can start, so that the next driver knows to look for it.

    def service_launched(self, node: Node, attempt: Attempt) -> None:
        self._journal.add({"event": "launched", "id": node.id, "attempt": attempt})
        entry = self._graph.entry(node) | attempt_entry(attempt) | {"state": "running", "address": None}
        del entry["path"]
        self.update(node, "started", **entry)
        self._journal.flush()

    def service_ended(self, node: Node, attempt: Attempt) -> None:
        self._journal.add({"event": "ended", "attempt": attempt})
        has_failed = attempt.reason not in (None, "cancelled")
        entry = attempt_entry(attempt) | {"state": "failed" if has_failed else "ok", "address": None}
        self.update(node, "failed" if has_failed else "stopped", **entry)

    def withdrawn(self, node: Node, attempt: Attempt) -> None:
        self._journal.add({"event": "withdrawn", "attempt_id": attempt.id})
        self._tried[_without_generation(attempt.result)] -= 1
        self.update(node, state="queued", log=None, parts=None, attempt=None, started_at=None)

    def ended(self, node: Node, attempt: Attempt) -> None:
        self._journal.add({"event": "ended", "attempt": attempt})
        entry = attempt_entry(attempt) | self._graph.entry(node)
        entry["cost_usd"] = spent_so_far(self.history.root, entry) if attempt.reason else None
        self.update(node, **entry)
        if attempt.reason is None:
            self._succeeded.add(attempt.result)
            self.link(node)
            for text in self._shared_files.notices(node.spec.name, attempt):
                self.notice(text)

    def reused(self, node: Node, *, quietly: bool = False) -> None:
        """A result gets a row of its own only if no attempt of this sweep made it."""
        result, now = str(node.bound.result), time.time()
        if result not in self._succeeded:
            self._succeeded.add(result)
            args = [REUSE, node.spec.name, self.history.root.relative(node.bound.folder)]
            row = Attempt(
                result, result, self.history.sweep.name, self.segment.paths.number, 1, node.trials, args, None, now
            )
            row = replace(row, finished_at=now, elapsed_seconds=0.0, returncode=0)
            self._journal.add({"event": "ended", "attempt": row})
        self.update(node, None if quietly else "reused", **self._graph.entry(node) | {"reused": True})
        self.link(node)

    def refresh(self, live: Callable[[], dict[str, StageEntry]], *, now: bool = False) -> Manifest | None:
        """The new manifest, if one was due."""
        self._journal.flush()
        if not now and time.monotonic() < self._manifest_due:
            return None
        started = time.monotonic()
        manifest = project(self.history, live())
        write_manifest(self.history.sweep, manifest)
        self._observer.refresh(manifest)
        self._notifier.poll()
        self._manifest_due = _next_due(started, _MANIFEST_SECONDS)
        progress = (len(self.segment.ended), len(self.segment.open_attempts))
        if time.monotonic() >= self._database_due and progress != self._indexed:
            started = time.monotonic()
            self._indexed = progress if self._index(manifest) else None
            self._database_due = _next_due(started, _DATABASE_SECONDS)
        return manifest

    def close(self, status: FinalStatus) -> Manifest:
        self._journal.add({"event": "finished", "status": status, "at": time.time()})
        self._journal.flush()
        manifest = project(self.history)
        manifest["lead"] = lead_of(whole_sweep(manifest))
        write_manifest(self.history.sweep, manifest)
        if not self._index(manifest):
            self._observer.notice(f"{self.history.root.database} is busy or unwritable. The next launch updates it.")
        self.update_catalog(manifest)
        try:
            write_sweep_report(self.history.root, manifest)
        except Exception as error:  # It reads whatever stages wrote, and the sweep has ended well without it.
            self._observer.notice(f"The report was not written: {error!r}")
        if self._has_work:
            self._notifier.sweep_ended(status, manifest)
        return manifest

    def update_catalog(self, manifest: Manifest) -> None:
        if problem := update_catalog(self.history.root, manifest):
            self._observer.notice(problem)

    def _was_stopped_by_pruning(self, node: Node) -> bool:
        return self._graph.is_pruned(node) and bool(self.segment.stages[node.id].get("log"))

    def _as_it_ended(self, node: Node, last: StageEntry) -> StageEntry:
        if self._graph.is_pruned(node):
            return {**last, "run_ids": node.trials} if last.get("state") == "pruned" else {}
        state: StageState = last["state"] if last.get("state") in _FAILED else "cancelled"
        return {**last, **self._graph.entry(node), "state": state}

    def _index(self, manifest: Manifest) -> bool:
        try:
            index_sweep(self.history.root, manifest)
        except (sqlite3.Error, OSError):
            return False
        return True

    def link(self, node: Node) -> None:
        folder, count = self._linked.get(node, (None, 0))
        is_trials_own = node.spec.scope == "trial" or node.spec.of_best
        for trial in node.trials[count if folder == node.bound.folder else 0 :] if is_trials_own else ():
            link_result(self.history.sweep, trial, node.spec.name, node.bound.folder)
        self._linked[node] = node.bound.folder, len(node.trials)


def _without_generation(result: str) -> str:
    return result.partition(".")[0]


def _next_due(started: float, least: float) -> float:
    now = time.monotonic()
    return now + max(least, (now - started) / _SHARE_OF_TIME)
