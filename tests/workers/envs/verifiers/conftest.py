"""The tests that ask for `python` need the real verifiers. `.ci/verifiers` runs them, with no network but loopback."""

import os
import shutil
import socket
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def python():
    if not (path := os.environ.get("VERIFIERS_PYTHON")):
        pytest.skip("needs verifiers: run .ci/verifiers")
    assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
    return path


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A folder in which the faulty environments are importable, as installed ones are."""
    folder = shutil.copytree(Path(__file__).parent / "faulty", tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder
