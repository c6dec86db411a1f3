"""Turns a bound stage into the command that a guard runs."""

import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from orchestrator.plan.stage import DEFAULT_RESULT
from orchestrator.plan.symbols import dereference, filled, secret_values
from orchestrator.run.cluster.gpus import GpuClaims
from orchestrator.run.guard.command import Command
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.scheduling.placement import Placement
from orchestrator.store.history import History
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Attempt


def build_command(
    graph: Graph, node: Node, history: History, number: int, placement: Placement, claims: GpuClaims | None
) -> Command:
    """`claims` is None on a cluster, where Ray chooses the GPUs."""
    spec, binding, segment = node.spec, node.bound, history.segments[-1].paths

    def fill(kind: str, name: str) -> str:
        return dereference(name) if kind == "oc.env" else graph.fill(node, kind, name)

    attempt_id = f"{binding.result}-{number}"
    needs = [need.bound for need in node.needs.values()]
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
        on_cluster=claims is None,
        cpus=spec.resources.cpus,
        gpus=[claims.devices[index] for index in placement.gpus] if claims else None,
        gpu_locks=[claims.lock_path(index) for index in placement.gpus] if claims else [],
        timeout=spec.timeout,
        idle_timeout=spec.idle_timeout,
        grace=spec.grace,
        identity=binding.identity,
        watched=(*binding.watched, *(item for need in needs if not need.receipt for item in need.watched)),
        needed_outputs={k: v for need in needs if need.receipt for k, v in need.receipt.outputs.items()},
        seed=binding.seed,
        outputs=[Path(path) for path in filled(spec.outputs, fill)],
        metrics=Path(filled(spec.metrics, fill)),
        figures=Path(filled(spec.result, fill)),
        figures_source=filled(spec.result),
        figures_required=spec.result != DEFAULT_RESULT,
    )


def remarks_on(attempt: Attempt, root: Root) -> Iterator[str]:
    result = ResultId.parse(attempt.result)
    if attempt.edited:
        fate = "Its result gets a key of its own: this sweep and `rerun` use it, and a new launch runs the stage again."
        if attempt.reason:
            fate = f"Its next attempt starts afresh. Its files are in {root.result_folder(result)}."
        yield f"{', '.join(attempt.edited)} changed while {result.stage} ran. {fate}"
    if attempt.untouched and not attempt.reason:
        yield f"{result.stage} left {', '.join(attempt.untouched)} as it was before. Make sure that it is not stale."
