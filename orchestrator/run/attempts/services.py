"""Does for services what the scheduler asks, and tells it when one is ready or has ended."""

import contextlib
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from orchestrator.plan.services import without_services
from orchestrator.plan.stage import ServiceSpec
from orchestrator.records import StageEntry
from orchestrator.run.attempts.commands import Commands
from orchestrator.run.attempts.running import RunningAttempts
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.guard.command import Command, Outcome, UsedService
from orchestrator.run.keys.binding import Binding
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.recording.recorder import Recorder
from orchestrator.run.scheduling.placement import Demand, Placement, Service
from orchestrator.run.scheduling.protocol import ServiceEnded, ServiceOutdated, ServiceReady
from orchestrator.run.scheduling.scheduler import MOST_LOSSES
from orchestrator.store.coordination import is_held, stops_requested
from orchestrator.store.digests import digest_of
from orchestrator.store.layout import ResultId, SegmentPaths
from orchestrator.store.reads import EDITED
from orchestrator.store.receipts import Attempt, Receipt


@dataclass
class _Known:
    service: Service
    spec: ServiceSpec
    users: dict[str, Node] = field(default_factory=dict)
    running: UsedService | None = None
    """Once it is ready, until it has ended."""
    failures: Counter[bool] = field(default_factory=Counter)
    """Since a user last succeeded, by whether they count as losses."""
    given_up: Attempt | None = None


class ServiceRuns:
    def __init__(
        self, graph: Graph, cluster: Cluster, recorder: Recorder, commands: Commands, running: RunningAttempts
    ) -> None:
        self._graph = graph
        self._cluster = cluster
        self._recorder = recorder
        self._commands = commands
        self._running = running
        self._known: dict[str, _Known] = {}
        for segment in graph.history.segments[:-1]:
            _remove_leftovers(segment.paths)

    def demand(self, node: Node) -> Demand:
        """The node loses the optional services that have failed, or that could never run beside it."""
        known = self._services_of(node)
        whole = Demand(node.spec.resources, tuple(each.service for each in known))
        is_hopeless = any(each.spec.optional for each in known) and not self._cluster.could_ever_run(whole)
        for each in known:
            each.users[node.id] = node
            if each.spec.optional and (each.given_up or is_hopeless):
                why = "did not start" if each.given_up else "does not fit beside it"
                self._recorder.notice(f"{node.spec.name} goes without the service {each.spec.name}, which {why}.")
                node.spec = without_services(node.spec, [each.spec.name])
        kept = [service.name for service in node.spec.services]
        return replace(whole, services=tuple(each.service for each in known if each.spec.name in kept))

    def failure(self, node: Node) -> StageEntry | None:
        """What to say of a stage that needs a service which has failed for good."""
        for each in self._services_of(node):
            if (last := each.given_up) and not each.spec.optional:
                message = f"Its service {each.spec.name} failed: {last.error_message}"
                return {"error_message": message, "failure_analysis": last.failure_analysis, "log": last.log}
        return None

    def start(self, service: Service, user: Node, placement: Placement) -> None:
        known, binder = self._known[service.id], self._graph.binder
        spec, segment = known.spec, self._graph.history.segments[-1].paths
        needs = {name: user.needs[name] for name in spec.needs}
        inputs, identity = binder.contents(spec), spec.identity()
        key = digest_of([identity, [item.digest for item in inputs], [str(n.bound.result) for n in needs.values()]])
        binding = Binding(ResultId(spec.name, key), segment.services / digest_of(service.id), identity, inputs)
        trials = list(dict.fromkeys(trial for node in known.users.values() for trial in node.trials))
        node = Node(service.id, spec, needs, [], None, False, trials, binding)
        command = self._commands.next_attempt(node, placement, {})
        self._recorder.service_launched(node, command.attempt)
        self._running.submit(node, [command], placement)

    def used_by(self, node: Node) -> dict[str, UsedService]:
        keyed, used = [service.name for service in node.spec.keyed_services()], {}
        for each in self._services_of(node):
            assert each.running is not None
            used[each.spec.name] = replace(each.running, is_keyed=each.spec.name in keyed)
        return used

    def outdated(self, node: Node, outcome: Outcome) -> list[Service]:
        """Those that its attempt found dead, or that may be running on files which have been edited since."""
        is_edited = outcome == "edited"
        if isinstance(outcome, Receipt):
            is_edited = bool(outcome.attempt.edited) or EDITED in outcome.reads.files.values()
        keyed = [service.name for service in node.spec.keyed_services()] if is_edited else []
        running = ((each, each.running.command) for each in self._services_of(node) if each.running)
        return [
            each.service for each, run in running if each.spec.name in keyed or stops_requested(run.segment, run.marker)
        ]

    def served(self, node: Node) -> None:
        for each in self._services_of(node):
            each.failures.clear()

    def news(self) -> Iterator[ServiceReady | ServiceOutdated]:
        for job in self._running.by_job.keys() & self._known.keys():
            if (attempt := self._running.by_job[job]).lost:
                yield ServiceOutdated(self._known[job].service)
            elif not self._known[job].running and (note := attempt.guard_note()) and "address" in note:
                self._known[job].running = UsedService(attempt.command, note["address"])
                self._recorder.update(attempt.node, "ready", address=note["address"])
                if note["exposed"]:
                    self._recorder.notice(
                        f"Warning: other machines can reach the service {attempt.node.spec.name}. "
                        "Have it listen on ${host:}."
                    )
                yield ServiceReady(self._known[job].service)

    def record_end(self, node: Node, command: Command, outcome: Outcome) -> ServiceEnded:
        known = self._known[node.id]
        was_ready, known.running = known.running is not None, None
        shutil.rmtree(command.folder, ignore_errors=True)
        if isinstance(outcome, Attempt):
            ended = outcome
            self._recorder.service_ended(node, ended)
            for text in ended.notices:
                self._recorder.notice(text)
        else:
            self._recorder.withdrawn(node, command.attempt)
            self._recorder.update(node, state="cancelled")
            if outcome != "edited":
                return ServiceEnded(known.service)
            self._graph.binder.forget_contents()
            ended = replace(command.attempt, reason="worker_lost", error_message="Its files keep changing.", log=None)
        if ended.reason not in (None, "cancelled"):
            is_loss = was_ready or ended.reason == "worker_lost"
            known.failures[is_loss] += 1
            if known.failures[is_loss] > (MOST_LOSSES if is_loss else known.spec.retries):
                known.given_up = ended
        return ServiceEnded(known.service)

    def _services_of(self, node: Node) -> list[_Known]:
        found = []
        for spec in node.spec.services:
            needs = [node.needs[name].id if name in node.needs else name for name in spec.needs]
            own = [spec.identity(), spec.read_paths(), needs, repr(spec.resources), spec.local, spec.optional]
            name = f"{spec.name}:{digest_of(own)}"
            found.append(self._known.setdefault(name, _Known(Service(name, spec.resources, spec.local), spec)))
        return found


def _remove_leftovers(segment: SegmentPaths) -> None:
    """A guard that was killed has not removed its service's folder."""
    for lock in segment.services.glob("*.lock"):
        if not is_held(lock):
            with contextlib.suppress(OSError):
                shutil.rmtree(lock.with_suffix(""))
