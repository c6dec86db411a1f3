"""What only a running driver can say about its stages: how far each has come, and why each waits."""

import time
from collections import Counter
from typing import get_args

from orchestrator.plan.resources import describe_amounts
from orchestrator.records import HEADLINE_METRICS, Json, Manifest, Progress, StageEntry, StageState
from orchestrator.run.attempts.executor import Executor
from orchestrator.run.attempts.running import RunningAttempt
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.cluster.messages import Gauges, Shortage
from orchestrator.run.guard.parts import part_rows
from orchestrator.run.keys.graph import Graph
from orchestrator.run.scheduling.placement import Demand, could_ever_run, fitting, propose, undeclared_accelerator
from orchestrator.run.scheduling.scheduler import Scheduler
from orchestrator.store.metrics import is_number, latest_metrics

_SLOW_START_SECONDS = 5.0
_MOST_DEMANDED = 100
_MOST_METRICS_A_STAGE = 40


class LiveView:
    def __init__(self, graph: Graph, scheduler: Scheduler, executor: Executor, cluster: Cluster) -> None:
        self._graph = graph
        self._scheduler = scheduler
        self._executor = executor
        self._cluster = cluster
        self._first_steps: dict[str, tuple[float, float]] = {}

    def entries(self) -> dict[str, StageEntry]:
        """By job, what to lay over the journal's entries in the manifest."""
        live: dict[str, StageEntry] = {}
        for node in self._graph.to_run():
            if node.id not in self._scheduler.final_states and node.binding is None:
                unfinished = [name for name, need in node.needs.items() if not need.finished] or ["all trials"]
                live[node.id] = {"queue_reason": f"needs {', '.join(unfinished)}"}
            if node.spec.grows and all(n.finished for n in node.needs.values()) and self._scheduler.waits_for(node.id):
                live[node.id] = {"state": "pending", "queue_reason": "grows from a shorter run, once that has ended"}
        live.update((job, {"state": "queued", "queue_reason": why}) for job, why in self._executor.held_back.items())
        reasons: dict[object, str] = {}
        for ahead, (job, demand) in enumerate(self._scheduler.in_order()):
            if (alike := self._scheduler.services.likeness(demand)) not in reasons:
                reasons[alike] = self.why_waiting(demand)
            live[job] = {"state": "queued", "queue_reason": reasons[alike], "runs_ahead": ahead}
        for job in self._scheduler.waiting:
            live[job] = {"state": "queued", "queue_reason": "waits for its service to be ready"}
        live.update((job, self._of_attempt(attempt)) for job, attempt in self._executor.running.by_job.items())
        return live

    def why_waiting(self, demand: Demand) -> str:
        services, request = self._scheduler.services, demand.resources
        if not could_ever_run(demand, self._cluster.machines):
            coming = "the autoscaler to add" if self._cluster.node_types is not None else "the return of"
            wanted = " beside ".join(each.describe() for each in (request, *(s.resources for s in demand.services)))
            # KubeRay does not say what it can add, so nothing has been refused.
            hint = (
                f". {undeclared_accelerator(request)}" if request.accelerator and self._cluster.node_types == [] else ""
            )
            return f"waits for {coming} {'a node with ' * (request.nodes == 1)}{wanted}{hint}"
        capacities = [c for c in self._scheduler.capacities().values() if c.machine.could_run(request)]
        lacking = min((capacity.lacking(request) for capacity in capacities), key=len, default=[])
        if (demand.services or "GPU" in lacking) and demand.wants_gpus and (claims := self._executor.claims).holders:
            index, holder = min(claims.holders.items())
            return f"GPU {claims.devices[index]} is held by {holder}"
        if services.is_between_runs(demand):
            return "waits for its service to start anew"
        if (up := services.up()) and not propose(demand, services.room_beside(up), up):
            return "waits for services that other stages still need"
        if request.nodes > 1 and (free := len(fitting(request, self._scheduler.capacities()))) < request.nodes:
            return f"waits for {request.describe()}, and {free} {'has' if free == 1 else 'have'} room"
        if not lacking:
            return "waits for room for its service" if set(demand.services) - set(up) else "waits behind a larger stage"
        if request.gpu_memory and lacking == ["GPU"]:
            return f"waits for {describe_amounts({'gpu_memory': request.gpu_memory})}"
        return f"waits for {describe_amounts({name: request.amounts()[name] for name in lacking})}"

    def export_to_ray(self, manifest: Manifest) -> None:
        counts = Counter(stage["state"] for stage in manifest["stages"])
        metrics = {
            (trial, stage["stage"], name): value
            for stage in manifest["stages"]
            if stage["progress"]
            for trial in stage["run_ids"][:1]
            for name, value in stage["progress"]["metrics"].items()
        }
        self._cluster.send(Gauges(manifest["sweep"], {state: counts[state] for state in get_args(StageState)}, metrics))
        if self._cluster.node_types is not None:
            waiting = [demand for _, demand in self._scheduler.in_order()[:_MOST_DEMANDED]]
            new = {service for demand in waiting for service in demand.services} - self._scheduler.services.runs.keys()
            self._cluster.send(Shortage([d.resources for d in waiting] + [service.resources for service in new]))

    def _of_attempt(self, attempt: RunningAttempt) -> StageEntry:
        command, now = attempt.command, time.monotonic()
        if attempt.lost:
            return {"queue_reason": "its worker was lost; making sure that the command has ended"}
        note = attempt.guard_note()
        if note is None and now - attempt.submitted_at > _SLOW_START_SECONDS and not command.log.exists():
            return {"state": "queued", "queue_reason": "waits for Ray: other jobs may hold the resources"}
        row = latest_metrics(command.metrics)
        return {
            "host": note["host"] if note else None,
            "gpus": note["gpus"] if note else None,
            "parts": part_rows(command) or None,
            "elapsed_seconds": round(now - attempt.submitted_at, 1),
            "progress": self._progress(attempt, row, now) if row else None,
            "cost_usd": row.get("cost_usd") if row else None,
        }

    def _progress(self, attempt: RunningAttempt, row: Json, now: float) -> Progress:
        step, total = row["step"], row["total_steps"] if is_number(row.get("total_steps")) else None
        # Measured from a step seen in this attempt, so that neither loading nor resuming skews it.
        first_step, first_seen = self._first_steps.setdefault(attempt.command.marker, (step, now))
        if step < first_step:
            self._first_steps[attempt.command.marker] = (step, now)
        left = (total - step) * (now - first_seen) / (step - first_step) if total and step > first_step else None
        numbers = sorted((name for name in row if is_number(row[name])), key=lambda name: (name.count("/"), name))
        first = [name for name in numbers if name in HEADLINE_METRICS]
        return {
            "step": step,
            "total_steps": total,
            "seconds_left": None if left is None else round(max(left, 0), 1),
            "metrics": {name: row[name] for name in [*first, *numbers][:_MOST_METRICS_A_STAGE]},
        }
