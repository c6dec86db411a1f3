"""One segment of a sweep, from its invocation to its final manifest."""

import contextlib
import os
import platform
import signal
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Finding, Invocation, Plan
from orchestrator.plan.planner import Planner
from orchestrator.plan.trials import params_text, trial_words
from orchestrator.records import Json
from orchestrator.run.adaptive.pruning import recall_verdicts
from orchestrator.run.adaptive.search import Search
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.gpus import describe_gpus
from orchestrator.run.driver import Driver
from orchestrator.run.keys.graph import Graph, Node, Rerun
from orchestrator.run.recording.header import segment_header, sweep_header
from orchestrator.run.recording.outcome import final_status
from orchestrator.run.recording.recorder import Observer, Recorder
from orchestrator.store.coordination import Lock, read_note
from orchestrator.store.database import ensure_database
from orchestrator.store.documents import replace_text
from orchestrator.store.history import History, Segment, earlier_trials
from orchestrator.store.housekeeping import wait_for_removals
from orchestrator.store.layout import Root
from orchestrator.store.ranking import best_trial, ranked_trials


@dataclass(frozen=True)
class Ending:
    manifest: Json
    status: str
    """Of what was asked for, which under `rerun --trial` is less than the whole sweep."""


class Launch:
    """Holds the sweep's lock and its Ray, from when they are taken until it is left."""

    def __init__(self, invocation: Invocation, root: Root | None = None) -> None:
        self.planner = Planner(invocation)
        settings = self.planner.settings
        self.root = root or Root.at(settings.root)
        self.sweep = self.root.sweep(settings.name)
        self.cluster = Cluster(settings.cluster, self.sweep)
        self._held = contextlib.ExitStack()
        self._lock: Lock | None = None
        self._search: Search | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self.cluster.close()

    def plan(self, *, suggest: bool = True) -> Plan:
        """Without `suggest`, a search keeps to the trials that it has."""
        earlier = earlier_trials(self.root, self.sweep)
        ids = {params_text(trial["params"]): trial["id"] for trial in earlier}
        self.planner.locate(self.cluster.has_gpus, lambda: describe_gpus(self.cluster.local_gpus()), ids)
        if self.planner.settings.search is None:
            return self.planner.plan()
        self._search = Search(self.planner, self.planner.settings.search, [trial["params"] for trial in earlier])
        if not suggest:
            self._search.stop()
        return self._search.first_plan()

    def has_work(self, graph: Graph) -> bool:
        return bool(graph.to_run()) or self._is_searching()

    def lock(self) -> None:
        self._lock = Lock.acquire(self.sweep.lock, patience=1)
        if self._lock is None:
            holder = read_note(self.sweep.lock) or {}
            raise UsageError(
                f"The sweep {self.sweep.name} is already running (pid {holder.get('pid')} on {holder.get('host')}). "
                f"Watch it with `status {self.sweep.name} --watch`, or stop it with `cancel {self.sweep.name}`."
            )
        self._held.enter_context(self._lock)
        self._sign_lock(starting=True)
        wait_for_removals(self.root)

    def graph(self, plan: Plan, rerun: Rerun | None = None) -> Graph:
        graph = Graph(plan, History.load(self.root, self.sweep.name), rerun)
        recall_verdicts(graph, rerun)
        notices = list(plan.notices)
        if twins := graph.twin_trials():
            text = f"Trials {twins[0]} and {twins[1]} have the same stages: what differs between them changes no key."
            notices.append(text)
        if graph.pruned:
            notices.append(f"Pruned trials stay pruned ({len(graph.pruned)}). To resume them, add sweep.prune=null.")
        if self._search and not rerun and (warning := self._search.outdated_history(graph)):
            notices.append(warning)
        graph.plan = replace(plan, notices=notices)
        settled = all(node.finished or graph.is_pruned(node) for node in graph.nodes.values())
        if graph.sweep_nodes and settled and not self._is_searching():
            header = sweep_header(plan)
            trials = ranked_trials(header, map(graph.entry, graph.nodes.values()))
            if best := best_trial(header, trials):
                graph.aim_sweep_stages(best["id"], trials)
        return graph

    def run(
        self, graph: Graph, command_line: list[str], observer: Observer, when_started: Callable[[], None]
    ) -> Ending:
        """`when_started` is called once nothing can be refused any more, and the manifest exists."""
        for text in graph.plan.notices:
            observer.notice(text)
        graph.binder.digests.save()
        if self.has_work(graph):
            if refusals := to_heed(graph, "refusal"):
                raise UsageError("\n".join(refusals))
            for text in to_heed(graph, "warning"):
                observer.notice(f"Warning: {text}")
            self.cluster.connect()
            foreseen = [stage for trial in graph.plan.probes for stage in trial.stages.values()]
            self.cluster.refuse_impossible([*(node.spec for node in graph.to_run()), *foreseen])
        with contextlib.suppress(sqlite3.Error):  # The recorder says so if it cannot write to it.
            ensure_database(self.root)
        self._open_segment(graph, command_line)
        recorder = Recorder(graph, observer)
        recorder.open()
        driver = Driver(graph, self.cluster, recorder, self._search)
        left_out = graph.by_trial.keys() - graph.selected
        with _counting_interrupts(driver):
            driver.announce_cluster()
            if self.has_work(graph) and (manifest := driver.refresh(now=True)):
                recorder.catalogue(manifest)
            self._sign_lock(starting=False)
            when_started()
            self._sign_lock(starting=False)  # Detaching changes the process id.
            driver.run()
            self.cluster.close()
            status = partial(final_status, graph.history, cancelled=driver.cancelled, searching=self._is_searching())
            manifest = recorder.close(status())
        return Ending(manifest, status(only=graph.by_trial.keys() - left_out))

    def _is_searching(self) -> bool:
        return self._search is not None and self._search.left > 0

    def _sign_lock(self, *, starting: bool) -> None:
        assert self._lock is not None
        self._lock.write_note({"pid": os.getpid(), "host": platform.node(), "starting": starting})

    def _open_segment(self, graph: Graph, command_line: list[str]) -> None:
        numbers = [segment.paths.number for segment in graph.history.segments]
        paths = self.sweep.segment(max(numbers, default=0) + 1)
        for folder in (paths.attempts, paths.stop_requests, paths.cancel_requests):
            folder.mkdir(parents=True, exist_ok=True)
        replace_text(paths.config, graph.plan.config_yaml)
        graph.history.segments.append(Segment(paths, segment_header(graph.plan, self.root, command_line)))


@contextlib.contextmanager
def _counting_interrupts(driver: Driver) -> Iterator[None]:
    def count(number: int, _: object) -> None:
        # A closing terminal or a job manager may signal twice. Only a person's second Ctrl-C means "now".
        driver.interrupts = driver.interrupts + 1 if number == signal.SIGINT else max(driver.interrupts, 1)

    # Under nohup a closed terminal is no reason to stop.
    hangups = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
    before = {number: signal.signal(number, count) for number in (signal.SIGINT, signal.SIGTERM, *hangups)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


_MOST_SHOWN = 8


def findings_of(graph: Graph, node: Node) -> list[Finding]:
    return graph.plan.findings.get((_first_trial(graph, node), node.spec.name), [])


def to_heed(graph: Graph, kind: str) -> list[str]:
    """Of the stages to run, and those that a search may add. A text is given once, with the first stage it is about."""
    stages = [(_first_trial(graph, node), node.spec.name) for node in graph.to_run()]
    stages += [(trial.id, name) for trial in graph.plan.probes for name in trial.stages]
    places: dict[str, str] = {}
    for trial, name in stages:
        for finding in graph.plan.findings.get((trial, name), ()):
            if finding.kind == kind:
                places.setdefault(finding.text, f"stages.{name}{trial_words(trial)}")
    lines = [f"{place}: {text}" for text, place in places.items()]
    return lines if len(lines) <= _MOST_SHOWN else [*lines[:_MOST_SHOWN], "`plan` shows more, beside their stages."]


def _first_trial(graph: Graph, node: Node) -> str:
    """A shared stage has this trial's settings."""
    return node.trials[0] if node.trials else graph.plan.trials[0].id
