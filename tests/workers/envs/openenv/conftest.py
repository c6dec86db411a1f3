"""Real OpenEnv servers on loopback."""

import socket
import sys
import threading
from contextlib import contextmanager

import pytest

from tests.orchestrator.harness import until


@pytest.fixture(scope="session")
def games():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "gradio", None)  # OpenEnv does without it, and it takes seconds to import.
        pytest.importorskip("openenv")
        from tests.workers.envs.openenv import games
    return games


@contextmanager
def serving(app):
    import uvicorn

    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        until(lambda: server.started)

        def stop():
            server.should_exit = True
            thread.join()

        server.url, server.stop = f"http://127.0.0.1:{listener.getsockname()[1]}", stop
        try:
            yield server
        finally:
            stop()


@pytest.fixture(scope="session")
def url(games):
    """Each game is under a path of its own."""
    with serving(games.all_games()) as server:
        yield server.url


@pytest.fixture
def own_server(games):
    with serving(games.all_games()) as server:
        yield server
