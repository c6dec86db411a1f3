"""Does for one stage what the scheduler asks, records it, and says which event follows."""

import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.plan.argv import named_scripts
from orchestrator.plan.stage import DEFAULT_RESULT
from orchestrator.plan.symbols import dereference, filled
from orchestrator.redaction import secret_values
from orchestrator.run.attempts.running import ResultLocks, RunningAttempts
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.gpus import GpuClaims
from orchestrator.run.guard.command import Command, Outcome
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import shorter_result
from orchestrator.run.recording.recorder import Recorder
from orchestrator.run.scheduling.placement import Placement
from orchestrator.run.scheduling.scheduler import CacheMiss, Deferred, Event, Failed, Succeeded
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.reads import EDITED
from orchestrator.store.receipts import Attempt, Receipt

_LOOK_AGAIN_SECONDS = 0.5
_MOST_EDITS_IN_A_ROW = 5


class Executor:
    def __init__(self, graph: Graph, cluster: Cluster, recorder: Recorder) -> None:
        self._graph = graph
        self._embedded = cluster.embedded
        self._history = graph.history
        self._recorder = recorder
        self._locks = ResultLocks(self._history.root)
        self._edits: Counter[str] = Counter()
        self.running = RunningAttempts(cluster, self._locks)
        self.held_back: dict[str, str] = {}
        """Why each stage that is ready is not in the queue."""
        self.claims = GpuClaims(cluster.local_gpus() if cluster.connected else [], self._history.sweep.name)
        """Of no GPUs on a cluster, where Ray chooses them."""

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
            return CacheMiss(node.id)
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
        return Succeeded(node.id) if receipt else Failed(node.id, lost=attempt.reason == "worker_lost")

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

    def next_attempt(self, node: Node, placement: Placement) -> Command:
        history, claims, number = self._history, self.claims, self._recorder.next_attempt_number(node)
        spec, binding, segment = node.spec, node.bound, history.segments[-1].paths

        def fill(kind: str, name: str) -> str:
            return dereference(name) if kind == "oc.env" else self._graph.symbol_path(node, kind, name)

        attempt_id = f"{binding.result}-{number}"
        needs = [need.bound for need in node.needs.values()]
        if shorter := shorter_result(self._graph.binder, node):
            self._recorder.tell(f"{spec.name} goes on from {shorter.result}, which had a smaller {spec.grows}.")
        return Command(
            attempt=Attempt(
                id=attempt_id,
                result=str(binding.result),
                sweep=history.sweep.name,
                segment=segment.number,
                number=number,
                run_ids=node.trials,
                args=spec.argv(fill),
                overrides=node.overrides,
                log=history.root.relative(segment.log(attempt_id)),
                started_at=time.time(),
                gpu_share=spec.resources.gpus,
            ),
            marker=os.urandom(8).hex(),
            root=history.root,
            segment=segment,
            cwd=Path.cwd(),
            python=sys.executable,
            launch_env=dict(os.environ),
            stage_env=filled(spec.env, fill),
            secrets=secret_values(also=spec.variables()),
            cpus=spec.resources.cpus,
            gpus=[claims.devices[index] for index in placement.gpus] if self._embedded else None,
            gpu_locks=[claims.lock_path(index) for index in placement.gpus] if self._embedded else [],
            timeout=spec.timeout,
            idle_timeout=spec.idle_timeout,
            grace=spec.grace,
            identity=binding.identity,
            inputs=(*binding.inputs, *(item for need in needs if not need.receipt for item in need.inputs)),
            needed_outputs={k: v for need in needs if need.receipt for k, v in need.receipt.outputs.items()},
            resume_from=binding.resume_from,
            grows_from=shorter,
            upstream=[(n.bound.receipt, n.spec.disposable) for n in self._graph.built_on(node) if n.bound.receipt],
            used_folders={name: folder for name, folder in node.folders().items() if name in spec.uses},
            named_paths=spec.named_paths(fill),
            unkeyed_paths=spec.unkeyed_paths(),
            cache_paths=spec.unkeyed_paths(containing="cache"),
            scripts=named_scripts(spec.cmd),
            version_covers=None if spec.version is None else spec.version_covers,
            outputs=[Path(path) for path in filled(spec.outputs, fill)],
            metrics=Path(filled(spec.metrics, fill)),
            result_file=Path(filled(spec.result, fill)),
            result_file_setting=filled(spec.result),
            result_file_required=spec.result != DEFAULT_RESULT,
        )


def _notices_about(attempt: Attempt, root: Root) -> Iterator[str]:
    """What the user should know about an ended attempt, beside its outcome."""
    result = ResultId.parse(attempt.result)
    if attempt.edited:
        fate = "Its result gets a key of its own: this sweep and `rerun` use it, and a new launch runs the stage again."
        if attempt.reason:
            fate = f"Its next attempt starts afresh. Its files are in {root.result_folder(result)}."
        yield f"{', '.join(attempt.edited)} changed while {result.stage} ran. {fate}"
    if attempt.untouched and not attempt.reason:
        yield f"{result.stage} left {', '.join(attempt.untouched)} as it was before. Make sure that it is not stale."
