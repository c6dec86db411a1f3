"""Sets up a private Ray that listens on loopback and contacts nothing off the machine."""

import contextlib
import os
import secrets
import site
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.run.guard.diagnosis import last_lines

# Ray puts its sockets about 65 characters below its folder, and a socket's path may have 107.
_LONGEST_TEMP_FOLDER = 20
# Tasks pass only a few kilobytes, and Ray would otherwise set aside 30% of the memory.
OBJECT_STORE_BYTES = 100_000_000
HEAD_FILE = "head"
"""In Ray's folder. It has the head's address as soon as other nodes can join."""


def prepare_embedded(gpus: list[str]) -> tuple[Path, dict[str, str]]:
    """A folder for Ray's files, which the keeper removes, and the environment of Ray's own processes."""
    token = _token_setting()
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    scratch = Path(tempfile.mkdtemp(prefix="sweep-", dir=parent if len(parent) <= _LONGEST_TEMP_FOLDER else "/tmp"))
    # Without this file in its home, Ray's dashboard asks cloud metadata services where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    kept = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy") and k != "RAY_ADDRESS"}
    return scratch, {
        "RAY_AUTH_MODE": "token",  # Before 2.61, Ray by default lets any user of the machine run code on it.
        **kept,
        **token,
        "HOME": str(scratch),
        "PYTHONUSERBASE": site.getuserbase(),
        "TMPDIR": str(scratch),
        "RAY_TMPDIR": str(scratch),
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this is what binds every listener to loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",
        # The raylet often calls its object store before that listens, and would then sleep for a whole second.
        "RAY_raylet_client_connect_timeout_milliseconds": "20",
        "RAY_raylet_client_num_connect_attempts": "500",
    }


def _token_setting() -> dict[str, str]:
    """The token stays in the user's real home, where Ray's own tools look for it."""
    if {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}.intersection(os.environ) or not _wants_token():
        return {}
    path = Path.home() / ".ray" / "auth_token"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as file, contextlib.suppress(FileExistsError):
                print(secrets.token_hex(32), end="", file=file, flush=True)
                os.link(file.name, path)
        except OSError as error:
            raise UsageError(f"Cannot write Ray's token to {path}: {error.strerror}. Set RAY_AUTH_TOKEN.") from None
    return {"RAY_AUTH_TOKEN_PATH": str(path)}


def token_in(environment: Mapping[str, str]) -> str:
    return (environment.get("RAY_AUTH_TOKEN") or Path(environment["RAY_AUTH_TOKEN_PATH"]).read_text()).strip()


def print_ray_logs(scratch: Path) -> None:
    """Why Ray did not start is only in there, and that folder is about to be removed."""
    for name in ("gcs_server.err", "raylet.err", "raylet.out", "dashboard_agent.log"):
        for line in last_lines(scratch / "session_latest" / "logs" / name)[-10:]:
            print(f"{name}: {line}", file=sys.stderr, flush=True)


def _wants_token() -> bool:
    return os.environ.get("RAY_AUTH_MODE", "token").lower() == "token"


def login_hint() -> str:
    if not _wants_token():
        return "no login: RAY_AUTH_MODE turns it off"
    if "RAY_AUTH_TOKEN" in os.environ:
        return "log in with the token in $RAY_AUTH_TOKEN"
    return f"log in with the token from `cat {os.environ.get('RAY_AUTH_TOKEN_PATH', '~/.ray/auth_token')}`"
