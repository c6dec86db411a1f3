"""Puts together all that a guard needs to run one attempt, of a stage or of a service."""

import functools
import os
import secrets
import sys
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from orchestrator.plan.argv import named_scripts
from orchestrator.plan.stage import DEFAULT_RESULT, ServiceSpec
from orchestrator.plan.symbols import as_written, dereference, filled
from orchestrator.records import PartRow
from orchestrator.redaction import secret_values
from orchestrator.run.attempts.labels import label_variables
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.gpus import GpuClaims
from orchestrator.run.guard.command import TOKEN_VARIABLE, Command, ServiceRole, UsedService
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import result_to_grow
from orchestrator.run.recording.recorder import Recorder
from orchestrator.run.scheduling.placement import Placement
from orchestrator.store.parts import part_log
from orchestrator.store.receipts import Attempt


class Commands:
    def __init__(self, graph: Graph, cluster: Cluster, recorder: Recorder, claims: GpuClaims) -> None:
        self._graph = graph
        self._cluster = cluster
        self._recorder = recorder
        self._claims = claims
        self._token = secrets.token_hex(32)
        self._environment = dict(os.environ)
        self._secret_values = functools.cache(secret_values)

    def next_attempt(self, node: Node, placement: Placement, services: Mapping[str, UsedService]) -> Command:
        history, claims, number = self._graph.history, self._claims, self._recorder.next_attempt_number(node)
        spec, binding, segment, embedded = node.spec, node.bound, history.segments[-1].paths, self._cluster.embedded

        def fill(kind: str, name: str) -> str:
            if kind in ("port", "host"):
                return as_written(kind, name)  # Only its node can tell.
            if kind == "service":
                return services[name].address
            return dereference(name) if kind == "oc.env" else self._graph.symbol_path(node, kind, name)

        attempt_id = f"{binding.result}-{number}"
        needs = [need.bound for need in node.needs.values()]
        keyed_inputs = [item for used in services.values() if used.is_keyed for item in used.command.inputs]
        role = None
        if isinstance(spec, ServiceSpec):
            role = ServiceRole(binding.folder, spec.ready, spec.timeout, on_loopback=embedded or spec.local)
        if shorter := result_to_grow(self._graph, node):
            self._recorder.tell(f"{spec.name} goes on from the shorter {shorter.result}.")
        logs = [history.root.relative(part_log(segment, attempt_id, rank)) for rank in range(spec.resources.nodes)]
        if spec.preload and placement.others:
            self._recorder.tell(f"{spec.name} starts without its preload, which is for stages on one node.")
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
                log=logs[0],
                started_at=time.time(),
                gpu_share=placement.share if spec.resources.gpu_memory else spec.resources.gpus,
                service=role is not None,
                grew_from=str(shorter.result) if shorter else None,
                parts=[_unstarted_part(log) for log in logs] if placement.others else [],
            ),
            marker=os.urandom(8).hex(),
            root=history.root,
            segment=segment,
            cwd=Path.cwd(),
            python=sys.executable,
            launch_env=self._environment,
            stage_env=label_variables(self._graph, node) | self._offers(node, placement) | spec.environment(fill),
            secrets=[*self._secret_values(frozenset(spec.variables())), self._token],
            cpus=spec.resources.cpus,
            gpus=[claims.devices[index] for index in placement.gpus] if embedded else None,
            gpu_locks=[claims.lock_path(index) for index in placement.gpus] if embedded else [],
            timeout=None if role else spec.timeout,
            idle_timeout=spec.idle_timeout,
            grace=spec.grace,
            preload=() if placement.others else spec.preload,
            service=role,
            services=list(services.values()),
            identity=binding.identity,
            inputs=(*binding.inputs, *(i for need in needs if not need.receipt for i in need.inputs), *keyed_inputs),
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
            disposable=spec.disposable,
            metrics=Path(filled(spec.metrics, fill)),
            result_file=Path(filled(spec.result, fill)),
            result_file_setting=filled(spec.result),
            result_file_required=spec.result != DEFAULT_RESULT,
        )

    def parts_of(self, command: Command, node: Node, placement: Placement) -> list[Command]:
        """A command for each of its nodes, whose cards may differ."""
        first, *others = command.parts()
        offered = self._offers(node, placement).keys() - node.spec.env.keys()
        common = {name: value for name, value in command.stage_env.items() if name not in offered}
        places = zip(others, placement.others, strict=True)
        return [first, *(replace(part, stage_env=self._offers(node, place) | common) for part, place in places)]

    def _offers(self, node: Node, placement: Placement) -> dict[str, str]:
        """The variables that tell a command what it has been given."""
        offers = {TOKEN_VARIABLE: self._token} if node.spec.services or isinstance(node.spec, ServiceSpec) else {}
        if placement.gpus:
            offers["ORCHESTRATOR_GPU_SHARE"] = f"{placement.share:g}"
            sizes = (m.size_of(placement.gpus[0]) for m in self._cluster.machines if m.id == placement.machine)
            if size := next(sizes, 0):
                offers["ORCHESTRATOR_GPU_MEMORY"] = str(node.spec.resources.gpu_memory or int(size * placement.share))
        return offers


def _unstarted_part(log: str) -> PartRow:
    return PartRow(
        log=log, host=None, gpus=[], returncode=None, started_at=None, finished_at=None, elapsed_seconds=None
    )
