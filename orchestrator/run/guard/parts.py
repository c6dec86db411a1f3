"""The guards of a stage on several nodes.

The first does all that a lone command's guard does, and its command has ended only when those of all have. The others
only run theirs, each under a lock of its own. Their mailbox holds, in this order:

    open       the first has the result's lock
    N.joined   part N has its own, and has checked the inputs
    start      all have joined and the folder is ready: the first's address and port
    failure    the part that failed first, which then stops the others
    N.ended    part N has no process left
"""

import contextlib
import os
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Literal

import psutil

from orchestrator.records import Json, LockNote, PartRow
from orchestrator.run.guard.command import Command, Outcome, reserved_port
from orchestrator.run.guard.diagnosis import LOST, Diagnosis, has_lost_a_peer, last_lines
from orchestrator.run.guard.execution import Execution
from orchestrator.run.guard.heartbeat import Heartbeats, heartbeat
from orchestrator.run.guard.supervision import ANOTHER_PART_FAILED, WORKER_LOST, Supervisor
from orchestrator.run.guard.tracing import Trace
from orchestrator.run.guard.upstream import protection_of_results
from orchestrator.run.keys.inputs import EditWatch
from orchestrator.store.coordination import Lock, is_held, request_stop
from orchestrator.store.receipts import Attempt

_POLL_SECONDS = 0.05
_PEER_SECONDS = 10.0
"""How long a part that has lost its connection to another leaves it to that one to say why."""
_VANISHED = Diagnosis("worker_lost", "Its guard or its node died.", LOST)
_Meanwhile = Callable[[], Diagnosis | None]


class Part(Execution):
    def __init__(self, command: Command, supervisor: Supervisor, record: Attempt, address: str) -> None:
        super().__init__(command, supervisor, record)
        self._address = address
        self._mailbox = command.mailbox

    def stop_all(self) -> None:
        with contextlib.suppress(OSError):  # The driver asks for that too.
            request_stop(self.command.segment, self.command.marker, "part_failed")

    def _failing(self, failure: Diagnosis, rank: int | None = None) -> None:
        if failure != ANOTHER_PART_FAILED:
            with contextlib.suppress(OSError):
                self._mailbox.post("failure", {"rank": self.command.rank if rank is None else rank, **asdict(failure)})
            self.stop_all()

    def _join(self, *, edited: bool = False) -> None:
        place = {"host": self.record.host, "gpus": self.record.gpus}
        self._mailbox.post(f"{self.command.rank}.joined", {"row": place, "edited": edited})

    def _wait_for(self, *names: str) -> bool:
        """False if it has to stop."""
        while not self.stop_wanted():
            if self._mailbox.names().issuperset(names):
                return True
            self._supervisor.wait(_POLL_SECONDS)
        return False

    def _run_own(self, lock: Lock, trace: Trace, more: dict[str, str], meanwhile: _Meanwhile) -> Diagnosis | None:
        command = self.command
        failure = Execution.run(self, lock, trace, more | self._variables(), meanwhile)
        if failure:
            # A process closes its connections before it exits, so one that only suffers from that may be quicker.
            is_victim = failure.reason == "exit" and has_lost_a_peer(last_lines(command.log))
            deadline, stop = time.monotonic() + _PEER_SECONDS, None
            while is_victim and time.monotonic() < deadline and not (stop := self.stop_wanted()):
                self._supervisor.wait(_POLL_SECONDS)
            self._failing(stop or failure)
        row = {name: getattr(self.record, name) for name in PartRow.__annotations__ if name != "log"}
        self._mailbox.post(f"{command.rank}.ended", {"row": row, "failure": failure and asdict(failure)})
        return failure

    def _variables(self) -> dict[str, str]:
        """torchrun reads its options from those with PET_. The stage's own `env` wins."""
        command, start = self.command, self._mailbox.read("start")
        if start is None:
            raise FileNotFoundError(f"{self._mailbox.folder} is gone")
        ours = {"NNODES": command.nodes, "NODE_RANK": command.rank}
        ours |= {"MASTER_ADDR": start["address"], "MASTER_PORT": start["port"]}
        variables = {name: command.stage_env.get(name, str(value)) for name, value in ours.items()}
        variables |= {f"PET_{name}": value for name, value in variables.items()}
        variables["PET_NPROC_PER_NODE"] = str(len(self.record.gpus) or 1)
        variables["ORCHESTRATOR_NODE_ADDRESS"] = self._address
        # gloo would listen where the host's name leads, which is often loopback.
        if "GLOO_SOCKET_IFNAME" not in os.environ and (interface := _interface_of(self._address)):
            variables["GLOO_SOCKET_IFNAME"] = interface
        return {name: command.stage_env.get(name, value) for name, value in variables.items()}


class FirstPart(Part):
    def gather(self) -> Literal["withdrawn", "edited"] | None:
        """Waits until every part is ready to start. Returns why none will, if so."""
        self._join()
        self._mailbox.post("open", {})
        names = [f"{rank}.joined" for rank in range(self.command.nodes)]
        if not self._wait_for(*names):
            return "withdrawn"
        self.record = replace(self.record, parts=part_rows(self.command))
        return "edited" if any(message.get("edited") for message in self._mailbox.read_all().values()) else None

    def run(self, lock: Lock, trace: Trace, more: dict[str, str], meanwhile: _Meanwhile) -> Diagnosis | None:
        """None if every part exited 0 by itself."""
        started = time.monotonic()
        with reserved_port(on_every_address=True) as port:
            self._mailbox.post("start", {"address": self._address, "port": port})
            self._run_own(lock, trace, more, meanwhile)
            ends = self._await_ends(meanwhile)
        rows, elapsed = part_rows(self.command), round(time.monotonic() - started, 3)
        self.record = replace(self.record, parts=rows, elapsed_seconds=elapsed, finished_at=time.time())
        if (cause := self._cause(ends)) is None:
            return None
        rank, failure = cause
        if failure.reason in ("cancelled", "pruned"):
            return failure
        self.record = replace(self.record, log=rows[rank]["log"], returncode=rows[rank]["returncode"])
        return of_part(rank, rows[rank]["host"], failure)

    def _await_ends(self, meanwhile: _Meanwhile) -> list[Json | None]:
        """What each part says at its end. None for one that died, or that is frozen when it should stop."""
        ends: dict[int, Json | None] = {}
        heartbeats, stop = Heartbeats(), None
        while True:
            if not stop and (stop := self.stop_wanted()):
                self._failing(stop)
            for part in (part for part in self.command.parts() if part.rank not in ends):
                # Asked first, since a guard lets go of its lock only after its last message.
                is_gone = not is_held(part.lock) or bool(stop and heartbeats.is_silent(part.lock))
                if (end := self._mailbox.read(f"{part.rank}.ended")) or is_gone:
                    ends[part.rank] = end
                if is_gone and not end:
                    self._failing(_VANISHED, part.rank)
            if len(ends) == self.command.nodes:
                return [ends[rank] for rank in sorted(ends)]
            meanwhile()
            self._supervisor.wait(_POLL_SECONDS, for_ray_worker=False)

    def _cause(self, ends: list[Json | None]) -> tuple[int, Diagnosis] | None:
        """A part that has vanished comes before any error, which may be how the others noticed that."""
        if all(end and not end["failure"] for end in ends):
            return None
        posted = [self._mailbox.read("failure")]
        posted += [{"rank": rank, **end["failure"]} for rank, end in enumerate(ends) if end and end["failure"]]
        causes = ((p["rank"], Diagnosis(p["reason"], p["error_message"], p["failure_analysis"])) for p in posted if p)
        rank, failure = next((cause for cause in causes if cause[1] != ANOTHER_PART_FAILED), (0, WORKER_LOST))
        if None in ends and failure.reason not in ("cancelled", "pruned"):
            return ends.index(None), _VANISHED
        return rank, failure


class OtherPart(Part):
    def follow(self, note: LockNote) -> Outcome:
        """What it returns has no return code if it could not take part."""
        command = self.command
        try:
            os.chdir(command.cwd)
            if not self._wait_for("open"):
                return "withdrawn"
            if (lock := Lock.acquire(command.lock, patience=_PEER_SECONDS)) is None:
                raise BlockingIOError(f"{command.lock} is taken")
            with lock, heartbeat(lock, note):
                self._join(edited=bool(EditWatch(command.inputs).check()))
                if not self._wait_for("start"):
                    if "start" in self._mailbox.names():
                        self._decline()
                    return "withdrawn"
                failure = self._run_own(lock, Trace(command), protection_of_results(command), lambda: None)
        except OSError as error:
            failure = replace(WORKER_LOST, error_message=f"The stage's files could not be written or read: {error}")
        if failure:
            self.fail(failure)
        return self.record

    def _decline(self) -> None:
        """It was stopped just as the others started, and must not pass for one that has vanished."""
        self._failing(stop := self.stop_wanted() or WORKER_LOST)
        self._mailbox.post(f"{self.command.rank}.ended", {"row": {}, "failure": asdict(stop)})


def part_rows(command: Command) -> list[PartRow]:
    """As far as their guards have told."""
    rows = [row.copy() for row in command.attempt.parts]
    messages = command.mailbox.read_all() if rows else {}
    for rank, row in enumerate(rows):
        for message in filter(None, map(messages.get, (f"{rank}.joined", f"{rank}.ended"))):
            row.update(message["row"])
    return rows


def of_part(rank: int, host: str | None, failure: Diagnosis) -> Diagnosis:
    where = f" on {host}" if host else ""
    fate = "was lost" if failure.reason == "worker_lost" else "failed first"
    return replace(failure, error_message=f"Part {rank}{where} {fate}. {failure.error_message}")


def _interface_of(address: str) -> str | None:
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(at.address == address for at in addresses)), None)
