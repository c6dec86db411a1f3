"""The cluster's nodes: those that can run stages now, and those that an autoscaler can add."""

import math
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from orchestrator.run.cluster.messages import PACKAGE_PARENT, Connect
from orchestrator.run.cluster.tasks import inspect_autoscaler, inspect_node
from orchestrator.run.placement import Machine

_INSPECTION_SECONDS = 60


class Nodes:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect
        self._inspect = ray.remote(inspect_node)
        self._fit: dict[str, bool] = {}

    def survey(self) -> tuple[list[Machine], list[str]]:
        """The usable nodes, and what is wrong with any new ones that are not."""
        # A node without CPUs, such as a head kept free, runs no stage and need see nothing.
        alive = [_machine(node) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]  # type: ignore[no-untyped-call]
        if self._connect.settings.address is None:
            return alive, []
        asked = [(machine, self._ask(machine)) for machine in alive if machine.id not in self._fit]
        complaints = []
        for machine, answer in asked:
            try:
                problem = ray.get(answer, timeout=_INSPECTION_SECONDS)
                self._fit[machine.id] = problem is None
            except ray.exceptions.RayError as error:
                problem = f"did not answer ({str(error).strip().splitlines()[0]})"
            if problem:
                complaints.append(f"node {machine.name} {problem}")
        return [machine for machine in alive if self._fit.get(machine.id)], complaints

    def node_types(self) -> list[Machine] | None:
        wanted = self._connect.settings.autoscale
        if wanted is False or self._connect.settings.address is None:
            return None
        port = str(ray.get_runtime_context().gcs_address).rpartition(":")[2]
        ask: Any = ray.remote(inspect_autoscaler).options(
            name="check for an autoscaler", num_cpus=0, resources={"node:__internal_head__": 0.001}, max_retries=0
        )
        try:
            types = ray.get(ask.remote(port), timeout=_INSPECTION_SECONDS)
        except ray.exceptions.RayError:
            types = None
        if types is None:
            return [] if wanted else None
        # A node type seldom says how much memory it has.
        return [Machine("", name, {"memory": math.inf, **amounts}) for name, amounts in types.items()]

    def _ask(self, machine: Machine) -> Any:
        return self._inspect.options(
            name="check that the node sees the sweep",
            num_cpus=0,
            max_retries=0,
            scheduling_strategy=NodeAffinitySchedulingStrategy(machine.id, soft=False),
        ).remote(self._connect.python, PACKAGE_PARENT, self._connect.paths)


def _machine(node: dict[str, Any]) -> Machine:
    address = node["NodeManagerAddress"]
    name = node["NodeName"] if node.get("NodeName") not in (None, "", address) else node["NodeManagerHostname"]
    return Machine(node["NodeID"], f"{name} ({address})", dict(node["Resources"]))
