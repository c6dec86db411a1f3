"""Performs the scheduler's actions, and tells it what came of them."""

import time
from collections import Counter, deque
from dataclasses import replace

from orchestrator.errors import UsageError
from orchestrator.records import Json
from orchestrator.run.adaptive.pruning import Pruner
from orchestrator.run.adaptive.search import Search
from orchestrator.run.attempts.estimates import Estimates
from orchestrator.run.attempts.executor import build_command, remarks_on
from orchestrator.run.attempts.running import Flights, Occupancy
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.embedded import login_hint
from orchestrator.run.cluster.gpus import GpuClaims
from orchestrator.run.cluster.messages import Gone, MachinesChanged
from orchestrator.run.guard.command import Command, Outcome
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.recording.live import LiveView
from orchestrator.run.recording.outcome import unranked_complaint, write_trials_file
from orchestrator.run.recording.recorder import Recorder
from orchestrator.run.scheduling.placement import Placement
from orchestrator.run.scheduling.scheduler import (
    Added,
    BackOff,
    Cancelled,
    Deferred,
    Event,
    Failed,
    Job,
    Launch,
    LookUp,
    Missing,
    Scheduler,
    Settle,
    Stop,
    Succeeded,
    Tick,
)
from orchestrator.store.coordination import take_cancel_requests
from orchestrator.store.ranking import best_trial, ranked_trials
from orchestrator.store.receipts import Receipt

_POLL_SECONDS = 0.1
_LOOK_AGAIN_SECONDS = 0.5
_MOST_EDITS_IN_A_ROW = 5
_RECONNECT_SECONDS = 10
_MOST_RECONNECTS = 30


class Driver:
    def __init__(self, graph: Graph, cluster: Cluster, recorder: Recorder, search: Search | None) -> None:
        self.interrupts = 0
        """Raised by signal handlers. The first cancels the sweep, and the second cuts the grace short."""
        self.cancelled = False
        self._graph = graph
        self._cluster = cluster
        self._recorder = recorder
        self._search = search
        prune = graph.plan.settings.prune
        self._pruner = Pruner(graph, prune, recorder.notice) if prune else None
        self._history = recorder.history
        self._nodes = {node.id: node for node in graph.all_nodes()}
        self._scheduler = Scheduler()
        self._occupancy = Occupancy(self._history.root)
        self._flights = Flights(cluster, self._occupancy)
        self._claims: GpuClaims | None = None
        if cluster.embedded and cluster.connected:
            self._claims = GpuClaims(cluster.local_gpus(), self._history.sweep.name)
        self._live = LiveView(graph, self._scheduler, self._flights, cluster, self._claims)
        self._estimates = Estimates(self._history)
        self._cancelled_trials: set[str] = set()
        self._edits: Counter[str] = Counter()
        self._reconnects, self._reconnect_due = 0, 0.0

    def announce_cluster(self) -> None:
        self._recorder.dashboard(self._cluster.dashboard)
        if self._cluster.dashboard:
            self._recorder.tell(f"Ray dashboard: {self._cluster.dashboard} ({login_hint()})")

    def refresh(self, *, now: bool = False) -> Json | None:
        if manifest := self._recorder.refresh(self._live.entries, now=now):
            self._live.tell_ray(manifest)
        return manifest

    def run(self) -> None:
        if self._pruner:
            self._pruner.catch_up(self._graph.nodes.values())
        self._drive([node for node in self._graph.to_run() if node.spec.scope == "trial"])
        segment = self._history.segments[-1]
        trials = ranked_trials(segment.header, segment.stages.values())
        if complaint := unranked_complaint(self._history, trials):
            self._recorder.notice(complaint)
        nodes = [node for node in self._graph.sweep_nodes.values() if not node.finished]
        best = best_trial(segment.header, trials)
        if nodes and best and not self.cancelled:
            write_trials_file(self._history, trials)
            self._graph.aim_sweep_stages(best["id"], trials)
            self.refresh(now=True)
            self._drive(nodes)
            return
        for node in nodes:
            if not self.cancelled and any(trial["state"] == "ok" for trial in trials):
                analysis = "No trial can be called the best. Rerun with sweep.metric=STAGE.KEY."
                self._recorder.update(
                    node, "failed", state="failed", error_message=complaint, failure_analysis=analysis
                )
            else:
                self._recorder.update(node, state="cancelled" if self.cancelled else "blocked")

    def _drive(self, nodes: list[Node]) -> None:
        self._schedule(nodes)
        while not self._scheduler.idle or (self._search and self._search.left and not self.cancelled):
            self._hear_cancellations()
            self._prune()
            self._fill_free_slots()
            self._tick()
            self.refresh()
            news = self._cluster.receive(0 if self._scheduler.idle else _POLL_SECONDS)
            for item in news:
                if isinstance(item, Gone):
                    self._recorder.notice(f"Ray ended unexpectedly. Its output is in {self._history.sweep.ray_log}.")
                for complaint in item.complaints if isinstance(item, MachinesChanged) else ():
                    self._recorder.notice(f"Not used: {complaint}.")
            for job, command, outcome in self._flights.outcomes(news):
                self._handle(self._conclude(self._nodes[job], command, outcome))
        if self._claims:
            self._claims.keep_only(())

    def _schedule(self, nodes: list[Node]) -> None:
        """`nodes` are unfinished, and hold all that they need and that is unfinished too."""
        ids = {node.id for node in nodes}
        jobs = []
        for node in nodes:
            needs = tuple(dict.fromkeys(need.id for need in node.needs.values() if need.id in ids))
            jobs.append(Job(node.id, needs, node.spec.resources, node.spec.retries, self._estimates.seconds(node)))
        self._handle(Added(jobs))

    def _fill_free_slots(self) -> None:
        if self._search is None or self.cancelled or not self._search.left:
            return
        for more in self._search.plans_for_free_slots(self._graph, self._cluster, self._recorder.notice):
            nodes = self._graph.grow(more)
            self._nodes.update((node.id, node) for node in nodes)
            self._recorder.suggested(more, nodes)
            if self._pruner:
                self._pruner.catch_up(node for node in nodes if node.id not in self._flights.by_job)
            self._schedule([node for node in nodes if not node.finished])
            self._tick()
        if self._search.failure:
            self._recorder.search_failed(self._search.failure)

    def _prune(self) -> None:
        if self._pruner is None:
            return
        for verdict in self._pruner.verdicts(self._nodes[job] for job in self._flights.by_job):
            self._graph.prune(verdict)
            self._recorder.pruned(verdict)
            self._call_off_unwanted()

    def _handle(self, event: Event) -> None:
        events = deque([event])
        while events:
            for action in self._scheduler.handle(events.popleft()):
                node = self._nodes[action.job]
                match action:
                    case LookUp():
                        events.append(self._look_up(node))
                    case Launch(placement=placement):
                        self._launch(node, placement)
                    case Stop(ending=ending):
                        self._flights.stop(node.id, ending)
                    case BackOff(seconds=seconds):
                        self._live.held_back[node.id] = f"retries after a pause of {seconds:g} s"
                        self._recorder.update(node, "retrying", state="queued")
                    case Settle(ending=ending) if not self._recorder.segment.stages[node.id].get("reused"):
                        self._live.held_back.pop(node.id, None)
                        self._recorder.update(node, ending, state=ending)

    def _tick(self) -> None:
        shapes = self._scheduler.queue.shapes()
        if shapes and not self._cluster.connected and not self._flights.by_job:
            self._reconnect()
        wants_gpus = self._claims is not None and any(shape.gpus for shape in shapes)
        foreign = self._claims.claim_free() if self._claims and wants_gpus else frozenset()
        self._handle(Tick(time.monotonic(), self._cluster.machines, foreign))
        if self._claims:
            self._claims.keep_only({gpu for placement in self._scheduler.running.values() for gpu in placement.gpus})
        for shape in self._scheduler.queue.shapes():
            nowhere = self._cluster.connected and not any(m.could_run(shape) for m in self._cluster.machines)
            if nowhere or (foreign and shape.gpus):
                self._recorder.tell(f"Queued: {self._live.why_waiting(shape)}.")

    def _reconnect(self) -> None:
        """A cluster may be gone for a moment. If it stays away, the stages that wait for it fail."""
        if time.monotonic() < self._reconnect_due:
            return
        try:
            self._cluster.connect(give_up=lambda: self.interrupts > 0)
        except UsageError as error:
            self._recorder.notice(str(error))
            self._reconnect_due = time.monotonic() + _RECONNECT_SECONDS
            self._reconnects += 1
            for job, _ in self._scheduler.queue.in_order() if self._reconnects > _MOST_RECONNECTS else ():
                analysis = "Ray was lost and did not come back. Rerun once it is up."
                self._recorder.update(self._nodes[job], error_message=str(error), failure_analysis=analysis)
                self._scheduler.queue.discard({job})
                self._handle(Failed(job, lost=True))
        else:
            self._reconnects = 0
            self.announce_cluster()

    def _hear_cancellations(self) -> None:
        requests = take_cancel_requests(self._recorder.segment.paths)
        if not self.cancelled and (self.interrupts or None in requests):
            self.cancelled = True
            self._recorder.tell("Cancelling. Running commands get their grace; Ctrl-C again kills them.")
        elif not requests:
            for job in self._flights.by_job if self.interrupts > 1 else ():
                self._flights.stop(job, "kill")
            return
        self._cancelled_trials.update(trial for trials in requests for trial in trials or ())
        self._call_off_unwanted()

    def _call_off_unwanted(self) -> None:
        """A stage goes on while any trial still needs it."""
        wanted = set() if self.cancelled else self._graph.selected - self._cancelled_trials
        unwanted = [node for node in self._graph.nodes.values() if wanted.isdisjoint(node.trials)]
        self._handle(Cancelled(frozenset(node.id for node in unwanted if self._graph.is_pruned(node)), "pruned"))
        unwanted += self._graph.sweep_nodes.values() if self.cancelled else ()
        self._handle(Cancelled(frozenset(node.id for node in unwanted)))

    def _look_up(self, node: Node) -> Event:
        was_held_back = self._live.held_back.pop(node.id, None)
        try:
            binding = node.binding or self._graph.bind(node)
            holder = None if binding.finished else self._occupancy.holder(binding.result, self._history.sweep.name)
            if holder is None and not binding.finished and self._history.root.receipt(binding.result).exists():
                self._graph.bind(node)
                return self._look_up(node)
        except UsageError as error:
            self._recorder.update(node, error_message=str(error), failure_analysis="An input cannot be read.")
            return Failed(node.id)
        if binding.finished:
            self._recorder.reused(node)
            self._read_curve(node)
            return Succeeded(node.id)
        if holder is None:
            self._recorder.update(node, **{**self._graph.entry(node), "state": "queued"})
            return Missing(node.id)
        ours = holder.get("sweep", self._history.sweep.name) == self._history.sweep.name
        why = "an earlier attempt is still ending" if ours else f"sweep {holder['sweep']} is running it"
        self._live.held_back[node.id] = why
        if why != was_held_back:
            self._recorder.announce(node, "waiting", queue_reason=why)
        return Deferred(node.id, _LOOK_AGAIN_SECONDS)

    def _launch(self, node: Node, placement: Placement) -> None:
        number = self._recorder.next_attempt_number(node)
        command = build_command(self._graph, node, self._history, number, placement, self._claims)
        trials = "sweep" if node.spec.scope == "sweep" else node.trials[0]
        if node.spec.scope == "trial" and len(node.trials) > 1:
            trials += f" +{len(node.trials) - 1}"
        self._recorder.launched(node, command.attempt)
        self._read_curve(node)
        name = f"{self._history.sweep.name}/{trials}/{node.spec.name}"
        self._flights.launch(node.id, name, command, node.spec.resources, placement.machine)

    def _conclude(self, node: Node, command: Command, outcome: Outcome) -> Event:
        if isinstance(outcome, str):
            self._recorder.withdrawn(node, command.attempt)
            return self._rekey(node) if outcome == "edited" else Deferred(node.id, _LOOK_AGAIN_SECONDS)
        self._edits.pop(node.id, None)
        receipt, attempt = (outcome, outcome.attempt) if isinstance(outcome, Receipt) else (None, outcome)
        for text in remarks_on(attempt, command.root):
            self._recorder.notice(text)
        if receipt:
            node.binding = replace(
                node.bound, result=receipt.result, folder=command.root.result_folder(receipt.result), receipt=receipt
            )
        self._recorder.ended(node, attempt)
        if receipt:
            self._read_curve(node)
        return Succeeded(node.id) if receipt else Failed(node.id, lost=attempt.reason == "worker_lost")

    def _read_curve(self, node: Node) -> None:
        if self._pruner:
            self._pruner.catch_up([node])

    def _rekey(self, node: Node) -> Event:
        """The guard found other content than was keyed."""
        changed = [item.pattern for item in node.bound.watched if item.if_unchanged() is None]
        self._graph.binder.forget_contents()
        node.binding = None
        self._edits[node.id] += 1
        if changed:
            self._recorder.notice(f"{', '.join(changed)} changed. Stages that start from now on are keyed anew.")
        if self._edits[node.id] <= _MOST_EDITS_IN_A_ROW:
            return Deferred(node.id, 0)
        self._recorder.update(
            node,
            error_message="Its scripts or inputs are never what the driver has just read.",
            failure_analysis="Something keeps writing to them, or the node sees other files at those paths.",
        )
        return Failed(node.id)
