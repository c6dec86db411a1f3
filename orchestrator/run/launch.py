"""One segment of a sweep, from its invocation to its final manifest."""

import contextlib
import os
import platform
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Finding, Invocation, Plan
from orchestrator.plan.planner import Planner
from orchestrator.plan.trials import trial_words
from orchestrator.records import FinalStatus, Manifest
from orchestrator.run.adaptive.pruning import recall_verdicts
from orchestrator.run.adaptive.steering import Steering
from orchestrator.run.archived import archive_notices
from orchestrator.run.cancellation import Cancellation
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.driver import Driver
from orchestrator.run.explanations import explanations
from orchestrator.run.keys.graph import Graph, Node, RerunScope
from orchestrator.run.recording.header import segment_header, sweep_header
from orchestrator.run.recording.outcome import final_status
from orchestrator.run.recording.recorder import Observer, Recorder
from orchestrator.store.coordination import Lock, read_note
from orchestrator.store.database import ensure_database
from orchestrator.store.documents import replace_text
from orchestrator.store.history import History, Segment
from orchestrator.store.housekeeping import wait_for_removals
from orchestrator.store.layout import Root
from orchestrator.store.links import mend_links_after_a_move
from orchestrator.store.ranking import best_trial, ranked_trials
from orchestrator.store.whole_sweep import with_carried_trials

_MOST_FINDINGS = 8


@dataclass(frozen=True)
class LaunchResult:
    manifest: Manifest
    status: FinalStatus
    """Of what was asked for, which under `rerun --trial` is less than the whole sweep."""


class Launch(contextlib.AbstractContextManager["Launch"]):
    """A context that keeps the sweep's lock and its Ray, once taken, until it exits."""

    def __init__(self, invocation: Invocation, root: Root | None = None) -> None:
        planner = Planner(invocation)
        self.root = root or Root.at(planner.root)
        self.sweep = self.root.sweep(planner.settings.name)
        self.cluster = Cluster(planner.cluster, self.sweep)
        self.steering = Steering(planner, self.root, self.sweep, self.cluster)
        self._lock: Lock | None = None

    def __exit__(self, *_: object) -> None:
        with self._lock or contextlib.nullcontext():
            self.cluster.close()

    def plan(self, *, suggest: bool = True) -> Plan:
        """Without `suggest`, a search keeps to the trials that it has."""
        return self.steering.plan(suggest=suggest)

    def has_work(self, graph: Graph) -> bool:
        return bool(graph.to_run()) or self.steering.is_searching

    def lock(self) -> None:
        self._lock = Lock.acquire(self.sweep.lock, patience=1)
        if self._lock is None:
            holder = read_note(self.sweep.lock) or {}
            raise UsageError(
                f"The sweep {self.sweep.name} is already running (pid {holder.get('pid')} on {holder.get('host')}). "
                f"Watch it with `status {self.sweep.name} --watch`, or stop it with `cancel {self.sweep.name}`."
            )
        self._write_lock_note(starting=True)
        wait_for_removals(self.root)
        mend_links_after_a_move(self.root)

    def graph(self, plan: Plan, rerun: RerunScope | None = None) -> Graph:
        graph = Graph(plan, History.load(self.root, self.sweep.name), rerun)
        search, halving = self.steering.search, self.steering.halving
        self.steering.replay_rounds(graph)
        recall_verdicts(graph, rerun)
        notices = [*plan.notices, *(halving.verdicts() if halving else ()), *graph.history.damage]
        notices += archive_notices(graph)
        if duplicates := graph.duplicate_trials():
            both = " and ".join(duplicates)
            notices.append(f"Trials {both} have the same stages: what differs between them changes no key.")
        if graph.pruned:
            notices.append(f"Pruned trials stay pruned ({len(graph.pruned)}). To resume them, add sweep.prune=null.")
        if search and not rerun and (warning := search.outdated_history(graph)):
            notices.append(warning)
        settled = all(
            node.finished or graph.is_pruned(node) for node in graph.own_nodes() if node.spec.scope == "trial"
        )
        if graph.sweep_nodes and settled and not self.steering.is_searching:
            header = with_carried_trials(sweep_header(graph))
            trials = ranked_trials(header, map(graph.entry, graph.nodes.values()))
            if best := best_trial(header, trials):
                graph.bind_sweep_stages(best["id"], trials)
        graph.plan = replace(graph.plan, notices=[*notices, *explanations(graph)])
        return graph

    def run(
        self, graph: Graph, command_line: list[str], observer: Observer, when_started: Callable[[], None]
    ) -> LaunchResult:
        """`when_started` is called once nothing can be refused any more, and the manifest exists."""
        for text in graph.plan.notices:
            observer.notice(text)
        graph.binder.digests.save()
        if self.has_work(graph):
            if refusals := finding_lines(graph, "refusal"):
                raise UsageError("\n".join(refusals))
            for text in notices_of_checks(graph):
                observer.notice(text)
            for text in finding_lines(graph, "warning"):
                observer.notice(f"Warning: {text}")
            self.cluster.connect()
            foreseen = [stage for trial in graph.plan.probes for stage in trial.stages.values()]
            self.cluster.refuse_impossible([*(node.spec for node in graph.to_run()), *foreseen])
        with contextlib.suppress(sqlite3.Error):  # The recorder says so if it cannot write to it.
            ensure_database(self.root)
        self._open_segment(graph, command_line)
        recorder = Recorder(graph, observer)
        recorder.open()
        cancellation = Cancellation(recorder.segment.paths, recorder.tell)
        driver = Driver(graph, self.cluster, recorder, self.steering, cancellation)
        left_out = graph.by_trial.keys() - graph.selected
        with cancellation.handling_signals():
            driver.announce_cluster()
            if self.has_work(graph) and (manifest := driver.refresh(now=True)):
                recorder.update_catalog(manifest)
            self._write_lock_note(starting=False)
            when_started()
            self._write_lock_note(starting=False)  # Detaching changes the process id.
            driver.run()
            self.cluster.close()
            status = partial(
                final_status, graph.history, cancelled=cancellation.whole_sweep, searching=self.steering.is_searching
            )
            manifest = recorder.close(status())
        return LaunchResult(manifest, status(only=graph.by_trial.keys() - left_out))

    def _write_lock_note(self, *, starting: bool) -> None:
        assert self._lock is not None
        self._lock.write_note({"pid": os.getpid(), "host": platform.node(), "starting": starting})

    def _open_segment(self, graph: Graph, command_line: list[str]) -> None:
        numbers = [segment.paths.number for segment in graph.history.segments]
        paths = self.sweep.segment(max(numbers, default=0) + 1)
        while any(paths.attempts.glob("*")):  # In a bundle, these are logs of another root's sweep of this name.
            paths = self.sweep.segment(paths.number + 1)
        for folder in (paths.attempts, paths.stop_requests, paths.cancel_requests):
            folder.mkdir(parents=True, exist_ok=True)
        replace_text(paths.config, graph.plan.config_yaml)
        halving = self.steering.halving.progress() if self.steering.halving else None
        graph.history.segments.append(Segment(paths, segment_header(graph, command_line, halving)))


def findings_of(graph: Graph, node: Node) -> list[Finding]:
    return graph.plan.findings.get((_first_trial(graph, node), node.spec.name), [])


def notices_of_checks(graph: Graph) -> list[str]:
    found = (finding for node in graph.to_run() for finding in findings_of(graph, node))
    return list(dict.fromkeys(finding.text for finding in found if finding.kind == "notice"))[:_MOST_FINDINGS]


def finding_lines(graph: Graph, kind: str) -> list[str]:
    """What the checks found in the stages to run, or that a search may add. Each text once, with its first stage."""
    stages = [(_first_trial(graph, node), node.spec.name) for node in graph.to_run()]
    stages += [(trial.id, name) for trial in graph.plan.probes for name in trial.stages]
    places: dict[str, str] = {}
    for trial, name in stages:
        for finding in graph.plan.findings.get((trial, name), ()):
            if finding.kind == kind:
                places.setdefault(finding.text, f"stages.{name}{trial_words(trial)}")
    lines = [f"{place}: {text}" for text, place in places.items()]
    return lines if len(lines) <= _MOST_FINDINGS else [*lines[:_MOST_FINDINGS], "`plan --full` shows more, by stage."]


def _first_trial(graph: Graph, node: Node) -> str:
    """A shared stage has this trial's settings."""
    return node.trials[0] if node.trials else graph.plan.trials[0].id
