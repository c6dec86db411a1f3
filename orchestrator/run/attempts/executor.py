"""Does for one stage what the scheduler asks, records it, and says which event follows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from orchestrator.errors import UsageError
from orchestrator.run.attempts.commands import Commands
from orchestrator.run.attempts.locks import ResultLocks
from orchestrator.run.attempts.running import RunningAttempts
from orchestrator.run.attempts.services import ServiceRuns
from orchestrator.run.cluster.client import Cluster, least_demand
from orchestrator.run.cluster.gpus import GpuClaims
from orchestrator.run.guard.command import Command, Outcome
from orchestrator.run.guard.diagnosis import GPU_MEMORY
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.recording.recorder import Recorder
from orchestrator.run.scheduling.placement import Placement
from orchestrator.run.scheduling.protocol import CacheMiss, Deferred, Event, Failed, Succeeded
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.reads import EDITED
from orchestrator.store.receipts import Attempt, Receipt

_LOOK_AGAIN_SECONDS = 0.5
_MOST_EDITS_IN_A_ROW = 5


class Executor:
    def __init__(self, graph: Graph, cluster: Cluster, recorder: Recorder) -> None:
        self._graph = graph
        self._cluster = cluster
        self._history = graph.history
        self._recorder = recorder
        self._locks = ResultLocks(self._history.root)
        self._edits: Counter[str] = Counter()
        self.running = RunningAttempts(cluster, self._locks)
        self.held_back: dict[str, str] = {}
        """Why each stage that is ready is not in the queue."""
        self.claims = GpuClaims(cluster.local_gpus() if cluster.connected else [], self._history.sweep.name)
        """Of no GPUs on a cluster, where Ray chooses them."""
        self._commands = Commands(graph, cluster, recorder, self.claims)
        self.services = ServiceRuns(graph, cluster, recorder, self._commands, self.running)

    def next_attempt(self, node: Node, placement: Placement) -> list[Command]:
        """One for each of its nodes."""
        command = self._commands.next_attempt(node, placement, self.services.used_by(node))
        return self._commands.parts_of(command, node, placement)

    def look_up(self, node: Node) -> Event:
        """Find out whether the node's result exists, is being made by someone else, or has to be made."""
        was_held_back = self.held_back.pop(node.id, None)
        try:
            binding = node.binding or self._graph.bind(node)
            holder = None if binding.finished else self._locks.holder(binding.result, self._history.sweep.name)
            if holder is None and not binding.finished and self._history.root.receipt(binding.result).exists():
                self._graph.bind(node)
                return self.look_up(node)
        except UsageError as error:
            self._recorder.update(node, error_message=str(error), failure_analysis="An input cannot be read.")
            return Failed(node.id)
        if binding.finished:
            self._recorder.reused(node)
            return Succeeded(node.id)
        if holder is None:
            self._recorder.update(node, **self._graph.entry(node) | {"state": "queued"})
            if failure := self.services.failure(node):
                self._recorder.update(node, **failure)
                return Failed(node.id, for_good=True)
            return CacheMiss(node.id, self.services.demand(node))
        ours = holder.get("sweep", self._history.sweep.name) == self._history.sweep.name
        why = "an earlier attempt is still ending" if ours else f"sweep {holder['sweep']} is running it"
        self.held_back[node.id] = why
        if why != was_held_back:
            self._recorder.announce(node, "waiting", queue_reason=why)
        return Deferred(node.id, _LOOK_AGAIN_SECONDS)

    def record_end(self, node: Node, command: Command, outcome: Outcome) -> Event:
        if isinstance(outcome, str):
            self._recorder.withdrawn(node, command.attempt)
            return self._rekey(node) if outcome == "edited" else Deferred(node.id, _LOOK_AGAIN_SECONDS)
        self._edits.pop(node.id, None)
        receipt, attempt = (outcome, outcome.attempt) if isinstance(outcome, Receipt) else (None, outcome)
        for text in _notices_about(attempt, command.root):
            self._recorder.notice(text)
        if receipt:
            if edited := [name for name, digest in receipt.reads.files.items() if digest == EDITED]:
                self._recorder.notice(
                    f"{', '.join(edited)} changed while {node.spec.name} ran. A launch runs it again."
                )
            node.binding = replace(
                node.bound, result=receipt.result, folder=command.root.result_folder(receipt.result), receipt=receipt
            )
        self._recorder.ended(node, attempt)
        if receipt:
            self.services.served(node)
            return Succeeded(node.id)
        if self._enlarge(node, attempt):
            return Deferred(node.id, 0)
        return Failed(node.id, lost=attempt.reason == "worker_lost")

    def _rekey(self, node: Node) -> Event:
        """The guard found other content in the inputs than was keyed, so the node is bound again."""
        changed = [item.pattern for item in node.bound.inputs if item.if_unchanged() is None]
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

    def _enlarge(self, node: Node, attempt: Attempt) -> bool:
        """Gives a stage that ran out of memory on a shared card a whole one, or all that its services leave of it."""
        share, name = attempt.gpu_share or 0, node.spec.name
        if attempt.failure_analysis != GPU_MEMORY.replace("{stage}", name) or not 0 < share < 1:
            return False
        demand = self.services.demand(node)
        sizes = [replace(demand.resources, gpus=n / 100, gpu_memory=0) for n in range(100, 0, -1) if n / 100 > share]
        larger = next((size for size in sizes if self._cluster.could_ever_run(replace(demand, resources=size))), None)
        # Its optional services would then be left out.
        if larger is None and self._cluster.could_ever_run(least_demand(replace(node.spec, resources=sizes[0]))):
            larger = sizes[0]
        if larger is None:
            return False
        node.spec = replace(node.spec, resources=larger)
        offer = "a whole one" if larger.gpus == 1 else "all that its services leave of one"
        self._recorder.notice(f"{name} ran out of memory on a shared GPU, and is tried again with {offer}.")
        return True


def _notices_about(attempt: Attempt, root: Root) -> Iterator[str]:
    """What the user should know about an ended attempt, beside its outcome."""
    result = ResultId.parse(attempt.result)
    yield from attempt.notices
    if attempt.edited:
        fate = "Its result gets a key of its own: this sweep and `rerun` use it, and a new launch runs the stage again."
        if attempt.reason:
            fate = f"Its next attempt starts afresh. Its files are in {root.result_folder(result)}."
        yield f"{', '.join(attempt.edited)} changed while {result.stage} ran. {fate}"
    if attempt.untouched and not attempt.reason:
        yield f"{result.stage} left {', '.join(attempt.untouched)} as it was before. Make sure that it is not stale."
