"""The one loop: it tells the scheduler what has happened, and has its actions performed."""

import time
from collections import deque
from collections.abc import Iterable

from orchestrator.errors import UsageError
from orchestrator.formatting import counted
from orchestrator.plan.additions import with_addition
from orchestrator.plan.plan import Plan
from orchestrator.records import Manifest
from orchestrator.redaction import redacted
from orchestrator.run.adaptive.pruning import Pruner
from orchestrator.run.adaptive.steering import Steering
from orchestrator.run.attempts.estimates import DurationEstimates
from orchestrator.run.attempts.executor import Executor
from orchestrator.run.attempts.idle_cores import IdleCores
from orchestrator.run.attempts.running import RunningAttempt
from orchestrator.run.cancellation import Cancellation
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.embedded import login_hint
from orchestrator.run.cluster.messages import MachinesChanged, RelayEnded
from orchestrator.run.cluster.ray_job import short_grace_warning
from orchestrator.run.explanations import overtaken_by_edits
from orchestrator.run.guard.command import Outcome
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import Chains, has_begun
from orchestrator.run.recording.live import LiveView
from orchestrator.run.recording.outcome import prepare_sweep_stages, write_trials_file
from orchestrator.run.recording.recorder import Recorder
from orchestrator.run.scheduling.jobs import Job
from orchestrator.run.scheduling.placement import could_ever_run
from orchestrator.run.scheduling.protocol import (
    Action,
    BackOff,
    Failed,
    JobAction,
    LookUp,
    ServiceOutdated,
    Settle,
    Start,
    StartService,
    Stop,
    StopService,
)
from orchestrator.run.scheduling.scheduler import Scheduler
from orchestrator.store.coordination import addition_requests, answer_addition

_POLL_SECONDS = 0.1
_RECONNECT_SECONDS = 10
_MOST_RECONNECTS = 30


class Driver:
    def __init__(
        self, graph: Graph, cluster: Cluster, recorder: Recorder, steering: Steering, cancellation: Cancellation
    ) -> None:
        self._graph = graph
        self._cluster = cluster
        self._recorder = recorder
        self._steering = steering
        self._cancellation = cancellation
        self._pruner = Pruner(graph, prune, recorder.notice) if (prune := graph.plan.settings.asha) else None
        self._nodes = {node.id: node for node in graph.all_nodes()}
        self._scheduler = Scheduler()
        self._executor = Executor(graph, cluster, recorder)
        self._running = self._executor.running
        self._services = self._executor.services
        self._idle_cores = IdleCores()
        self._live = LiveView(graph, self._scheduler, self._executor, cluster)
        self._durations = DurationEstimates(graph.history)
        self._chains = Chains(graph)
        self._settled_at_last_round = -1
        self._reconnects, self._reconnect_due = 0, 0.0

    def announce_cluster(self) -> None:
        self._recorder.dashboard(self._cluster.dashboard)
        if self._cluster.dashboard:
            self._recorder.tell(f"Ray dashboard: {self._cluster.dashboard} ({login_hint()})")
        if self._cluster.embedded and (text := short_grace_warning(node.spec.grace for node in self._graph.to_run())):
            self._recorder.tell(text)

    def refresh(self, *, now: bool = False) -> Manifest | None:
        """Rewrite the manifest and Ray's gauges if that is due. Returns the manifest if it was."""
        if manifest := self._recorder.refresh(self._live.entries, now=now):
            self._live.export_to_ray(manifest)
        return manifest

    def run(self) -> None:
        """The trials' stages, and then the sweep stages, which need to know the best trial."""
        self._read_curves(self._graph.nodes.values())
        nodes = [node for node in self._graph.to_run() if node.spec.scope == "trial"]
        has_work = bool(nodes) or self._is_searching()
        self._drive(nodes, takes_trials=True)
        for text in overtaken_by_edits(self._graph) if has_work or self._graph.rerun else ():
            self._recorder.notice(text)
        if nodes := prepare_sweep_stages(self._graph, self._recorder, cancelled=self._cancellation.whole_sweep):
            self.refresh(now=True)
            self._drive(nodes, takes_trials=False)

    def _drive(self, nodes: list[Node], *, takes_trials: bool) -> None:
        self._schedule(nodes)
        if takes_trials:
            self._halve()
        while not self._scheduler.idle or self._is_searching():
            self._poll_cancellation()
            self._prune()
            self._add_suggested_trials()
            self._tick()
            self._lend_idle_cores()
            self.refresh()
            self._receive()
            if takes_trials:
                self._answer_additions()
                self._halve()
        self._idle_cores.lend((), 0)
        self._executor.claims.keep_only(())

    def _perform(self, actions: list[Action]) -> None:
        """A look-up is answered at once, so the actions that follow from it are performed too."""
        pending = deque(actions)
        while pending:
            match action := pending.popleft():
                case StartService(service, placement, first_user):
                    self._services.start(service, self._nodes[first_user], placement)
                case StopService(service):
                    self._running.stop(service.id, "done")
                case _:
                    pending += self._perform_for(self._nodes[action.job], action)

    def _perform_for(self, node: Node, action: JobAction) -> list[Action]:
        match action:
            case LookUp():
                return self._scheduler.handle(self._executor.look_up(node))
            case Start(placement=placement):
                commands = self._executor.next_attempt(node, placement)
                self._recorder.launched(node, commands[0].attempt)
                self._read_curves([node])  # Before the command can add to them.
                self._running.submit(node, commands, placement)
                self._recorder.link(node)
            case Stop(state=state):
                self._running.stop(node.id, state)
            case BackOff(seconds=seconds):
                self._executor.held_back[node.id] = f"retries after a pause of {seconds:g} s"
                self._recorder.update(node, "retrying", state="queued")
            case Settle(state=state):
                if state == "ok":
                    self._read_curves([node])
                if not self._recorder.segment.stages[node.id].get("reused"):
                    self._executor.held_back.pop(node.id, None)
                    self._recorder.update(node, state, state=state)
                if state == "ok" and node.spec.of_best:
                    write_trials_file(self._graph)
        return []

    def _schedule(self, nodes: list[Node]) -> None:
        """`nodes` are unfinished, and include every unfinished node that they need."""
        ids, scheduler = {node.id for node in nodes}, self._scheduler
        # A longer stage that is scheduled already may now have a nearer one to wait for.
        longer = {other: None for node in nodes for other in self._chains.after(node) if other.id not in ids}
        waiting = [n for n in longer if n.id not in scheduler.final_states and n.id not in scheduler.running]
        jobs = []
        for node in [*nodes, *(n for n in waiting if not n.finished and self._graph.is_selected(n))]:
            needs = tuple(dict.fromkeys(need.id for need in node.needs.values() if need.id in ids))
            services, seconds = self._services.demand(node).services, self._durations.seconds(node)
            spec, trials = node.spec, tuple(node.trials)
            after = tuple(other.id for other in self._chains.before(node) if not (other.finished or has_begun(node)))
            jobs.append(Job(node.id, needs, spec.resources, spec.retries, seconds, services, after, trials))
        self._perform(self._scheduler.add(jobs))

    def _tick(self) -> None:
        """Tell the scheduler the time and the resources, so that it starts whatever fits."""
        demands, claims = self._scheduler.queue.demands(), self._executor.claims
        if demands and not self._cluster.connected and not self._running.by_job:
            self._reconnect()
        foreign = claims.claim_free() if any(demand.wants_gpus for demand in demands) else frozenset()
        self._perform(self._scheduler.advance(time.monotonic(), self._cluster.machines, foreign))
        claims.keep_only({gpu for placement in self._scheduler.placements() for gpu in placement.gpus})
        for demand in {demand.sizes(): demand for demand in self._scheduler.queue.demands()}.values():
            nowhere = self._cluster.connected and not could_ever_run(demand, self._cluster.machines)
            if nowhere or (foreign and demand.wants_gpus):
                self._recorder.tell(f"Queued: {self._live.why_waiting(demand)}.")

    def _receive(self) -> None:
        updates = self._cluster.receive(0 if self._scheduler.idle else _POLL_SECONDS)
        for update in updates:
            # The signal that ends a job reaches its Ray too.
            if isinstance(update, RelayEnded) and not (self._cancellation.interrupts or self._cancellation.whole_sweep):
                self._recorder.notice(f"Ray ended unexpectedly. Its output is in {self._graph.history.sweep.ray_log}.")
            for problem in update.problems if isinstance(update, MachinesChanged) else ():
                self._recorder.notice(f"Not used: {problem}.")
        # All are taken first, so that a service's end stops only the users that still run.
        for attempt, outcome in sorted(self._running.outcomes(updates), key=lambda end: end[0].command.attempt.service):
            self._record_end(attempt, outcome)
        for event in self._services.news():
            self._perform(self._scheduler.handle_service(event))

    def _record_end(self, attempt: RunningAttempt, outcome: Outcome) -> None:
        node, scheduler = attempt.node, self._scheduler
        if attempt.command.service:
            self._perform(scheduler.handle_service(self._services.record_end(node, attempt.command, outcome)))
            return
        for service in self._services.outdated(node, outcome):
            scheduler.handle_service(ServiceOutdated(service))
        self._perform(scheduler.handle(self._executor.record_end(node, attempt.command, outcome)))

    def _lend_idle_cores(self) -> None:
        """Not on a cluster, where other jobs may have them. A service that reserves none still keeps one busy."""
        if self._cluster.embedded and self._idle_cores.is_due():
            free = sum(capacity.free("CPU") for capacity in self._scheduler.capacities().values())
            unreserving = sum(not service.resources.cpus for service in self._scheduler.services.runs)
            self._idle_cores.lend(self._running.by_job.values(), free - unreserving)

    def _reconnect(self) -> None:
        """A cluster may be gone for a moment. If it stays away, the stages that wait for it fail."""
        if time.monotonic() < self._reconnect_due:
            return
        try:
            self._cluster.connect(give_up=lambda: self._cancellation.interrupts > 0)
        except UsageError as error:
            self._recorder.notice(str(error))
            self._reconnect_due = time.monotonic() + _RECONNECT_SECONDS
            self._reconnects += 1
            for job, _ in self._scheduler.queue.in_order() if self._reconnects > _MOST_RECONNECTS else ():
                analysis = "Ray was lost and did not come back. Rerun once it is up."
                self._recorder.update(self._nodes[job], error_message=str(error), failure_analysis=analysis)
                self._perform(self._scheduler.handle(Failed(job, lost=True)))
        else:
            self._reconnects = 0
            self.announce_cluster()

    def _poll_cancellation(self) -> None:
        if self._cancellation.poll():
            self._stop_unwanted()
        elif self._cancellation.interrupts > 1:
            for job in self._running.by_job:
                self._running.stop(job, "kill")

    def _stop_unwanted(self) -> None:
        """Stops the stages that only pruned or cancelled trials need. A stage goes on while any other needs it."""
        graph, whole_sweep = self._graph, self._cancellation.whole_sweep
        wanted = set() if whole_sweep else graph.selected - self._cancellation.trials
        unwanted = [node for node in graph.nodes.values() if wanted.isdisjoint(node.trials)]
        unwanted += graph.sweep_nodes.values() if whole_sweep else ()
        self._perform(self._scheduler.cancel({node.id for node in unwanted if graph.is_pruned(node)}, "pruned"))
        self._perform(self._scheduler.cancel({node.id for node in unwanted}, "cancelled"))

    def _is_searching(self) -> bool:
        return self._steering.is_searching and not self._cancellation.whole_sweep

    def _add_trials(self, more: Plan) -> None:
        nodes = self._graph.add_trials(more)
        self._nodes.update((node.id, node) for node in nodes)
        self._recorder.added(more, nodes)
        self._read_curves(node for node in nodes if node.id not in self._running.by_job)
        self._schedule([node for node in nodes if not node.finished and self._graph.is_selected(node)])

    def _add_suggested_trials(self) -> None:
        if (search := self._steering.search) is None or not self._is_searching():
            return
        for more in search.plans_for_free_slots(self._graph, self._cluster, self._recorder.notice):
            self._add_trials(more)
            self._tick()
        if search.failure:
            self._recorder.search_failed(search.failure)

    def _answer_additions(self) -> None:
        if self._cancellation.pausing:  # The job's next run takes them.
            return
        for request, overrides in addition_requests(self._recorder.segment.paths):
            try:
                answer_addition(request, {"error": None, "lines": self._take_addition(overrides)})
            except UsageError as error:
                answer_addition(request, {"error": redacted(str(error)), "lines": []})

    def _take_addition(self, overrides: list[str]) -> list[str]:
        """Returns what to tell the user, once the journal has it."""
        name = self._graph.history.sweep.name
        if self._cancellation.whole_sweep:
            raise UsageError(f"{name} is being cancelled. Add to it once it has stopped.")
        if (invocation := with_addition(self._recorder.segment.header, overrides)) is None:
            return [f"{name} has all of that already."]
        more = self._steering.extend(self._graph, invocation)
        self._add_trials(more)
        self._settled_at_last_round = -1
        lines = list(more.notices)
        if more.trials:
            lines.append(f"Added {counted(len(more.trials), 'trial')}: {', '.join(t.id for t in more.trials)}.")
        if budget := invocation.added[-1]["search_trials"]:
            lines.append(f"The search now suggests up to {budget} settings in all.")
        for text in lines:
            self._recorder.notice(text)
        self.refresh(now=True)
        return lines

    def _halve(self) -> None:
        halving, entries = self._steering.halving, self._recorder.segment.stages
        settled = len(self._scheduler.final_states)
        if not halving or settled == self._settled_at_last_round or self._cancellation.whole_sweep:
            return
        self._settled_at_last_round = settled
        try:
            while more := halving.next_plan(self._graph, lambda node: entries[node.id], self._cancellation.trials):
                for text in halving.verdicts():
                    self._recorder.notice(text)
                self._add_trials(more)
        except UsageError as error:
            halving.failure = f"Halving cannot plan its next round: {error}"
        self._recorder.halved(halving.progress())
        if halving.failure:
            self._recorder.search_failed(halving.failure)

    def _prune(self) -> None:
        running = (self._nodes[job] for job in self._scheduler.running)
        for verdict in self._pruner.verdicts(running) if self._pruner else ():
            self._graph.prune(verdict)
            self._recorder.pruned(verdict)
            self._stop_unwanted()

    def _read_curves(self, nodes: Iterable[Node]) -> None:
        if self._pruner:
            self._pruner.catch_up(nodes)
