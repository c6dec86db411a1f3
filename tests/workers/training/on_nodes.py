"""Starts a command once for each node of a stage, all on loopback, as `resources.nodes` does."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager


@contextmanager
def on_nodes(*commands):
    """The process of each node, whose command is Python's arguments."""
    with socket.socket() as held, ExitStack() as stack:
        held.setsockopt(
            socket.SOL_SOCKET, socket.SO_REUSEADDR, 1
        )  # Node 0 may listen on it, and no other test gets it.
        held.bind(("127.0.0.1", 0))
        common = {"NNODES": len(commands), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": held.getsockname()[1]}
        processes = []
        for node, command in enumerate(commands):
            own = common | {"NODE_RANK": node}
            own |= {f"PET_{name}": value for name, value in own.items()} | {"PET_NPROC_PER_NODE": 1}
            own |= {"ORCHESTRATOR_NODE_ADDRESS": "127.0.0.1", "OMP_NUM_THREADS": 1}
            process = subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=os.environ | {name: str(value) for name, value in own.items()},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        yield processes


def outputs_of(processes):
    """All are read at once, since a node whose pipe is full would hold up the others."""
    with ThreadPoolExecutor(len(processes)) as pool:
        return list(pool.map(lambda process: process.communicate()[0], processes))
