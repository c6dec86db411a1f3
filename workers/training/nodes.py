"""How the copies of a training command, one on each node, agree on a file through which their ranks can meet.

torch's TCP store has no password, so the ranks meet through a file in the stage's folder that only the user can open.
Node 0 makes a new one at each attempt and tells the others its name, so that none finds an earlier attempt's state.
"""

import ipaddress
import os
import re
import socket
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from workers.stage.errors import StageError

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_PREFIX = ".ranks-"
_JOIN_SECONDS, _ANSWER_SECONDS = 900, 60


@dataclass(frozen=True)
class Rendezvous:
    file: Path
    interface: str = LOOPBACK
    """The network interface on which the other ranks reach this node's."""
    node: int = 0
    nodes: int = 1


@contextmanager
def rendezvous(nodes: int, folder: Path) -> Iterator[Rendezvous]:
    """Waits for all the nodes. `folder` is the stage's."""
    if nodes == 1:
        with TemporaryDirectory(prefix="ranks-") as own:
            yield Rendezvous(Path(own) / "ranks")
        return
    try:
        node, master = int(os.environ["NODE_RANK"]), (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    except (KeyError, ValueError):
        node = -1
    if not 0 <= node < nodes:
        raise StageError(
            f"--nodes {nodes} needs this command on each node, with NODE_RANK (0 to {nodes - 1}), MASTER_ADDR and "
            "MASTER_PORT. In a sweep, the stage's resources.nodes sets them."
        )
    with _join(master, node, folder.resolve()) if node else _host(master, nodes, folder.resolve()) as (file, address):
        yield Rendezvous(file, _interface_of(address), node, nodes)


@contextmanager
def _host(master: tuple[str, int], nodes: int, folder: Path) -> Iterator[tuple[Path, str]]:
    folder.mkdir(parents=True, exist_ok=True)
    for earlier in folder.glob(f"{_PREFIX}*"):
        earlier.unlink()
    file = folder / f"{_PREFIX}{uuid.uuid4().hex}"
    file.touch(0o600)
    with ExitStack() as stack:
        stack.callback(file.unlink, missing_ok=True)
        joined: dict[bytes, socket.socket] = {}
        expected = {b"%d\n" % node for node in range(1, nodes)}
        try:
            with socket.create_server(master, family=socket.AF_INET6 if ":" in master[0] else socket.AF_INET) as server:
                server.settimeout(_JOIN_SECONDS)
                while len(joined) < len(expected):
                    connection = stack.enter_context(server.accept()[0])
                    connection.settimeout(_ANSWER_SECONDS)
                    with suppress(OSError):  # It may be no node at all, but a port scanner.
                        connection.sendall(f"{file.name}\n".encode())
                        if (answer := _read_line(connection)) in expected:
                            joined[answer] = connection
        except OSError as error:
            raise StageError(
                f"only {len(joined) + 1} of {nodes} nodes met at {master[0]}, port {master[1]}: {error}"
            ) from None
        yield file, joined[b"1\n"].getsockname()[0]
        for connection in joined.values():  # The file must outlast the other nodes' ranks.
            connection.settimeout(_JOIN_SECONDS)
            with suppress(OSError):
                connection.recv(1)


@contextmanager
def _join(master: tuple[str, int], node: int, folder: Path) -> Iterator[tuple[Path, str]]:
    with ExitStack() as stack:
        try:
            connection = stack.enter_context(_connect(master))
            name = _read_line(connection).decode(errors="replace").strip()
            if not re.fullmatch(rf"{re.escape(_PREFIX)}[0-9a-f]+", name):
                raise OSError("what answers there is not this stage")
            if not (folder / name).exists():
                raise StageError(f"node {node} and node 0 do not share {folder}. Put it on storage that both mount.")
            connection.sendall(b"%d\n" % node)
        except OSError as error:
            raise StageError(f"node {node} cannot reach node 0 at {master[0]}, port {master[1]}: {error}") from None
        yield folder / name, connection.getsockname()[0]


def _connect(master: tuple[str, int]) -> socket.socket:
    deadline = time.monotonic() + _JOIN_SECONDS
    while True:
        try:
            return socket.create_connection(master, _JOIN_SECONDS)
        except ConnectionRefusedError:  # Node 0 may start later.
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _read_line(connection: socket.socket) -> bytes:
    with connection.makefile("rb") as stream:
        return stream.readline(100)


def _interface_of(address: str) -> str:
    if ipaddress.ip_address(address).is_loopback:
        return LOOPBACK
    import psutil

    return next(name for name, own in psutil.net_if_addrs().items() if any(each.address == address for each in own))
