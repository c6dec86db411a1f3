"""One segment of a sweep, from its recipe to its final manifest."""

import contextlib
import os
import platform
import signal
import sqlite3
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Plan, Recipe
from orchestrator.plan.planner import Planner
from orchestrator.plan.resources import describe_amounts
from orchestrator.plan.trial_ids import params_text
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.driver import Driver
from orchestrator.run.graph import Graph, Rerun
from orchestrator.run.header import segment_header, sweep_header
from orchestrator.run.recorder import Observer, Recorder
from orchestrator.run.standings import final_status
from orchestrator.store.database import ensure_database
from orchestrator.store.documents import Json, read_document, replace_text
from orchestrator.store.history import History, Segment
from orchestrator.store.layout import Root
from orchestrator.store.locks import Lock, read_note
from orchestrator.store.ranking import best_trial, ranked_trials


@dataclass(frozen=True)
class Ending:
    manifest: Json
    status: str
    """Of what was asked for, which under `rerun --trial` is less than the whole sweep."""


class Launch:
    """Holds the sweep's lock and its Ray, from when they are taken until it is left."""

    def __init__(self, recipe: Recipe, root: Root | None = None) -> None:
        self.planner = Planner(recipe)
        settings = self.planner.settings
        self.root = root or Root.at(settings.root)
        self.sweep = self.root.sweep(settings.name)
        self.cluster = Cluster(settings.cluster, self.sweep)
        self._held = contextlib.ExitStack()
        self._lock: Lock | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._held:
            self.cluster.close()

    def plan(self) -> Plan:
        headers = [read_document(segment.header) or {} for segment in self.sweep.segments()]
        earlier = {params_text(t["params"]): t["id"] for header in headers for t in header.get("trials", ())}
        return self.planner.plan(self.cluster.has_gpus, earlier)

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

    def graph(self, plan: Plan, rerun: Rerun | None = None) -> Graph:
        graph = Graph(plan, History.load(self.root, self.sweep.name), rerun)
        if twins := graph.twin_trials():
            text = f"Trials {twins[0]} and {twins[1]} have the same stages: what differs between them changes no key."
            graph.plan = replace(plan, notices=[*plan.notices, text])
        if graph.sweep_nodes and all(node.finished for node in graph.nodes.values()):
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
        if graph.to_run():
            self.cluster.connect()
            self._refuse_impossible_requests(graph)
        with contextlib.suppress(sqlite3.Error):  # The recorder says so if it cannot write to it.
            ensure_database(self.root)
        self._open_segment(graph, command_line)
        recorder = Recorder(graph, observer)
        recorder.open()
        driver = Driver(graph, self.cluster, recorder)
        with _counting_interrupts(driver):
            driver.announce_cluster()
            driver.refresh(now=True)
            self._sign_lock(starting=False)
            when_started()
            self._sign_lock(starting=False)  # Detaching changes the process id.
            driver.run()
            self.cluster.close()
            manifest = recorder.close(final_status(graph.history, cancelled=driver.cancelled))
        return Ending(manifest, final_status(graph.history, cancelled=driver.cancelled, only=graph.selected))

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

    def _refuse_impossible_requests(self, graph: Graph) -> None:
        node_types = self.cluster.node_types
        if node_types == []:
            return
        machines = [*self.cluster.machines, *(node_types or ())]
        for request, node in {node.spec.resources: node for node in reversed(graph.to_run())}.items():
            if node.spec.stand_in or any(machine.could_run(request) for machine in machines):
                continue
            wanted = request.amounts()
            most = {name: max((machine.amounts.get(name, 0) for machine in machines), default=0) for name in wanted}
            short = {name: most[name] for name in wanted if most[name] < wanted[name]}
            offer = "no node has all of that"
            if any(short.values()):
                offer = f"the most on any node is {describe_amounts({k: v for k, v in short.items() if v})}"
            elif short:
                offer = "no node has any " + ", ".join(name.replace("_type:", " ") for name in short)
            raise UsageError(f"stages.{node.spec.name}.resources: it asks for {describe_amounts(wanted)}, but {offer}.")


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
