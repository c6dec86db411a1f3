import contextlib
import os
import pickle
import sys
from multiprocessing.connection import Connection

from orchestrator.run.guard.attempt import make_attempt
from orchestrator.run.guard.supervision import Supervisor
from orchestrator.store.receipts import Attempt


def serve(ray_worker: Connection) -> None:
    supervisor = Supervisor(ray_worker.fileno())
    with contextlib.suppress(EOFError, ConnectionError), contextlib.closing(supervisor.fork_servers):
        while not supervisor.terminated:
            if supervisor.wait(None):
                payload, node, address, gpus = ray_worker.recv()
                outcome = make_attempt(pickle.loads(payload), node, address, gpus, supervisor)
                ray_worker.send(
                    (pickle.dumps(outcome), outcome.error_message if isinstance(outcome, Attempt) else None)
                )


# The fork takes the guard out of the worker's family, which Ray kills along with the worker.
if os.fork() == 0:
    serve(Connection(int(sys.argv[1])))
else:
    os._exit(0)
