"""The process that is Ray's job: it turns the driver's requests into tasks, and reports on them and on the nodes."""

import contextlib
import functools
import math
import os
import re
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import psutil
import ray
from ray.util.metrics import Gauge
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from orchestrator.plan.resources import Resources
from orchestrator.records import Json
from orchestrator.run.cluster import messages, tasks
from orchestrator.run.cluster.groups import GroupPlaceholder, reservation
from orchestrator.run.cluster.starting import start_embedded
from orchestrator.run.guard.command import ATTEMPT_VARIABLE
from orchestrator.run.scheduling.placement import Machine

_NODE_POLL_SECONDS = 1.0
_INSPECTION_SECONDS = 60
_GROUP_SECONDS = 5
_TOKEN_HINT = (
    "Put the cluster's token in RAY_AUTH_TOKEN, or in ~/.ray/auth_token. "
    "If it runs without authentication, export RAY_AUTH_MODE=disabled."
)


class Nodes:
    """Those that can run stages now, and those that an autoscaler can add."""

    def __init__(self, connect: messages.Connect) -> None:
        self._connect = connect
        self._inspect = ray.remote(tasks.inspect_node)
        self._usable: dict[str, bool] = {}
        self._card_bytes: dict[str, int] = {}

    def poll(self) -> tuple[list[Machine], list[str]]:
        """The usable nodes, and what is wrong with any new ones that are not."""
        # A node without CPUs, such as a head kept free, runs no stage and need see nothing.
        alive = [_machine(node) for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]  # type: ignore[no-untyped-call]
        if self._connect.settings.address is None:
            return [replace(machine, card_bytes=self._connect.cards) for machine in alive], []
        asked = [(machine, self._ask(machine)) for machine in alive if machine.id not in self._usable]
        problems = []
        for machine, answer in asked:
            try:
                problem = ray.get(answer, timeout=_INSPECTION_SECONDS)
                if machine.cards and not self._connect.settings.gpu_memory:
                    asking = _on(machine, ray.remote(tasks.smallest_card), "measure the node's GPUs")
                    self._card_bytes[machine.id] = ray.get(asking.remote(), timeout=_INSPECTION_SECONDS)
                self._usable[machine.id] = problem is None
            except ray.exceptions.RayError as error:
                problem = f"did not answer ({str(error).strip().splitlines()[0]})"
            if problem:
                problems.append(f"node {machine.name} {problem}")
        return [self._with_cards(machine) for machine in alive if self._usable.get(machine.id)], problems

    def node_types(self) -> list[Machine] | None:
        wanted = self._connect.settings.autoscale
        if wanted is False or self._connect.settings.address is None:
            return None
        port = str(ray.get_runtime_context().gcs_address).rpartition(":")[2]
        ask: Any = ray.remote(tasks.inspect_autoscaler).options(
            name="check for an autoscaler", num_cpus=0, resources={"node:__internal_head__": 0.001}, max_retries=0
        )
        try:
            types = ray.get(ask.remote(port), timeout=_INSPECTION_SECONDS)
        except ray.exceptions.RayError:
            types = None
        if types is None:
            return [] if wanted else None
        # A node type seldom says how much memory it has.
        machines = (Machine("", name, {"memory": math.inf, **has}, most=most) for name, (has, most) in types.items())
        return list(map(self._with_cards, machines))

    def _ask(self, machine: Machine) -> Any:
        asking = _on(machine, self._inspect, "check that the node sees the sweep")
        return asking.remote(sys.executable, messages.PACKAGE_PARENT, self._connect.paths)

    def _with_cards(self, machine: Machine) -> Machine:
        size = self._connect.settings.gpu_memory or self._card_bytes.get(machine.id, 0)
        return replace(machine, card_bytes=(size,) * machine.cards)


def _on(machine: Machine, task: Any, name: str) -> Any:
    strategy = NodeAffinitySchedulingStrategy(machine.id, soft=False)
    return task.options(name=name, num_cpus=0, max_retries=0, scheduling_strategy=strategy)


def _machine(node: Json) -> Machine:
    address = node["NodeManagerAddress"]
    name = node["NodeName"] if node.get("NodeName") not in (None, "", address) else node["NodeManagerHostname"]
    return Machine(node["NodeID"], f"{name} ({address})", dict(node["Resources"]))


class Relay:
    def __init__(self, driver: Connection, connect: messages.Connect, machines: list[Machine]) -> None:
        self._machines = machines
        self._driver = driver
        self._connect = connect
        self._sending = threading.Lock()
        # By default Ray starts a new worker for each GPU task, but here only the command touches the GPU.
        self._run_stage: Any = ray.remote(max_calls=0)(tasks.run_stage)
        self._placeholder = ray.remote(tasks.placeholder)
        self._references: dict[str, ray.ObjectRef[Any]] = {}
        self._placeholders: dict[Any, Resources] = {}
        self._group_placeholders: dict[tuple[Resources, int], GroupPlaceholder] = {}
        self._group_ends: dict[str, threading.Event] = {}
        """By the id of its first part."""
        self._stages = Gauge("orchestrator_stages", "Stages in each state.", ("sweep", "state"))
        self._metric = Gauge("orchestrator_metric", "A stage's latest metrics.", ("sweep", "trial", "stage", "name"))

    def serve(self) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                match request := self._driver.recv():
                    case messages.Submit():
                        self._submit(request)
                    case messages.SubmitTogether(parts):
                        self._group_ends[parts[0].id] = threading.Event()
                        threading.Thread(target=self._run_together, args=(parts,), daemon=True).start()
                    case messages.Abort(task):
                        self._end_group(task)
                        if reference := self._references.get(task):
                            ray.cancel(reference, force=True)
                    case messages.Shortage(requests):
                        self._show_demand([request for request in requests if request.nodes == 1])
                        self._show_groups([request for request in requests if request.nodes > 1])
                    case messages.Gauges():
                        self._export(request)

    def watch_nodes(self, nodes: Nodes) -> None:
        try:
            while self._machines or self._connect.settings.address is not None:
                time.sleep(_NODE_POLL_SECONDS)
                machines, problems = nodes.poll()
                if machines != self._machines or problems:
                    self._machines = machines
                    self._send(messages.MachinesChanged(machines, problems))
        finally:
            os._exit(1)  # Ray is past use. The driver starts or joins it anew.

    def _submit(self, submit: messages.Submit) -> None:
        options = _options(submit.resources)
        if self._connect.settings.address is None:
            # The scheduler has chosen the card. Ray would count the share on another, and might find none free.
            options["num_gpus"] = math.floor(options["num_gpus"])
        else:
            # Soft where it can be, because other jobs may be using the node that the scheduler takes to be free.
            soft = not submit.is_pinned
            strategy = NodeAffinitySchedulingStrategy(submit.machine, soft=soft, _spill_on_unavailable=soft)
            options["scheduling_strategy"] = strategy
        self._start(submit, options)

    def _run_together(self, parts: list[messages.Submit]) -> None:
        """On the nodes that the scheduler chose or, if other jobs hold those, on any that can be used."""
        first, over = parts[0], self._group_ends[parts[0].id]
        among = [[part.machine] for part in parts]
        try:
            while not over.is_set():
                with reservation(first.resources, over, among, None if first.is_pinned else _GROUP_SECONDS) as group:
                    if group:
                        references = [self._start_part(part, group, rank) for rank, part in enumerate(parts)]
                        over.wait()
                        # Ray kills the workers of a group that is removed.
                        ray.wait(references, num_returns=len(references), timeout=_GROUP_SECONDS)
                among = [[*{part.machine, *(machine.id for machine in self._machines)}] for part in parts]
        except Exception as error:
            self._send(messages.TaskLost(first.id, _first_sentence(error)))
        finally:
            del self._group_ends[first.id]

    def _start_part(self, part: messages.Submit, group: PlacementGroup, rank: int) -> "ray.ObjectRef[Any]":
        options = _options(part.resources) | {"scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank)}
        return self._start(replace(part, name=f"{part.name} part {rank}"), options)

    def _end_group(self, task: str) -> None:
        if over := self._group_ends.get(task):
            over.set()

    def _start(self, submit: messages.Submit, options: Json) -> "ray.ObjectRef[Any]":
        reference: ray.ObjectRef[Any] = self._run_stage.options(name=submit.name, **options).remote(
            sys.executable, messages.PACKAGE_PARENT, submit.payload, submit.log, f"{ATTEMPT_VARIABLE}={submit.id}"
        )
        self._references[submit.id] = reference
        reference.future().add_done_callback(functools.partial(self._finished, submit.id))
        return reference

    def _finished(self, task: str, future: Future[bytes]) -> None:
        self._references.pop(task, None)
        self._end_group(task)
        try:
            self._send(messages.TaskReturned(task, future.result()))
        except BaseException as error:
            cause = getattr(error, "cause", None) or error
            if outcome := getattr(cause, "outcome", None):
                self._send(messages.TaskReturned(task, outcome))
            else:
                out_of_memory = isinstance(error, ray.exceptions.OutOfMemoryError)
                self._send(messages.TaskLost(task, _first_sentence(cause), out_of_memory))

    def _show_demand(self, requests: list[Resources]) -> None:
        """Waiting tasks vanish with this job, whereas `request_resources` would keep nodes up after a crash."""
        references = list(self._placeholders)
        waiting = ray.wait(references, num_returns=len(references), timeout=0)[1] if references else []
        wanted, placeholders = Counter(requests), {}
        for reference in waiting:
            if wanted[self._placeholders[reference]] > 0:
                wanted[self._placeholders[reference]] -= 1
                placeholders[reference] = self._placeholders[reference]
            else:
                ray.cancel(reference)
        for request in wanted.elements():
            placeholders[self._placeholder.options(name="ask for a node", **_options(request)).remote()] = request
        self._placeholders = placeholders

    def _show_groups(self, requests: list[Resources]) -> None:
        wanted = {(request, n) for request, count in Counter(requests).items() for n in range(count)}
        for key, placeholder in list(self._group_placeholders.items()):
            if key not in wanted or not placeholder.is_alive():
                self._group_placeholders.pop(key).unwanted.set()
        for key in wanted - self._group_placeholders.keys():
            self._group_placeholders[key] = GroupPlaceholder(key[0])

    def _export(self, gauges: messages.Gauges) -> None:
        for state, count in gauges.stage_counts.items():
            self._stages.set(count, {"sweep": gauges.sweep, "state": state})
        for (trial, stage, name), value in gauges.metrics.items():
            self._metric.set(value, {"sweep": gauges.sweep, "trial": trial, "stage": stage, "name": name})

    def _send(self, update: messages.Update) -> None:
        with self._sending, contextlib.suppress(OSError):
            self._driver.send(update)


def _options(request: Resources) -> Json:
    return {
        "num_cpus": request.cpus,
        "num_gpus": request.gpus,
        "memory": request.memory or None,
        "accelerator_type": request.accelerator,
        "resources": dict(request.custom),
        "max_retries": 0,  # The scheduler retries, and records each attempt.
    }


def _first_sentence(error: BaseException) -> str:
    return re.split(r"(?<=\.) |\n", str(error).strip() or type(error).__name__)[0]


def _exit_with(process: psutil.Process) -> None:
    """Ray takes 15 s or more to notice that its own raylet or control store has died."""
    process.wait()
    os._exit(1)


def main(driver: Connection) -> None:
    connect: messages.Connect = driver.recv()
    ray.cloudpickle.register_pickle_by_value(tasks)  # type: ignore[no-untyped-call]
    try:
        if connect.scratch:
            dashboard = start_embedded(connect)
        else:
            dashboard = ray.init(connect.settings.address, log_to_driver=False).dashboard_url
    except ray.exceptions.AuthenticationError:
        cause = "the authentication token is missing or wrong, or the cluster takes none"  # Ray raises alike for all.
        return driver.send(messages.Refused(f"{cause}. {_TOKEN_HINT}"))
    except Exception as error:
        cause = " ".join(str(error).split()) or type(error).__name__
        if connect.settings.address and isinstance(error, ConnectionError):  # Ray 2.58 says no more of a wrong token.
            cause += f". The authentication token may be missing or wrong. {_TOKEN_HINT}"
        return driver.send(messages.Refused(cause))
    nodes = Nodes(connect)
    machines, problems = nodes.poll()
    if problems:
        rule = "Every node needs the root, the launch folder and the interpreter at the same paths."
        return driver.send(messages.Refused(f"{'; '.join(problems)}. {rule}"))
    driver.send(messages.Ready(f"http://{dashboard}" if dashboard else None, machines, nodes.node_types()))
    relay = Relay(driver, connect, machines)
    threading.Thread(target=relay.watch_nodes, args=(nodes,), daemon=True).start()
    for child in psutil.Process().children():
        if child.name() in ("raylet", "gcs_server"):
            threading.Thread(target=_exit_with, args=(child,), daemon=True).start()
    return relay.serve()


if __name__ == "__main__":
    main(Connection(int(sys.argv[1])))
