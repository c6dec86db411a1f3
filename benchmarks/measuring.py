"""What the benchmarks share: the peers' environment, and the time and memory of a command."""

import os
import subprocess
import sys
import tempfile
import time
import venv
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

CORES = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
PEERS = Path(__file__).resolve().parent / "peers"
_ENVIRONMENT = PEERS.parents[1] / ".venv-peers"
_NO_TELEMETRY = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "RAY_USAGE_STATS_ENABLED": "0"}


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_bytes: int
    """The peak resident size of the largest process among the command and those that it waited for."""


def peer_python(*, with_vllm: bool = False) -> Path:
    """The interpreter of the peers' environment, which is made when it is missing or its requirements changed."""
    folder = _ENVIRONMENT / "with-vllm" if with_vllm else _ENVIRONMENT
    python, requirements = folder / "bin" / "python", PEERS / ("with-vllm.txt" if with_vllm else "requirements.txt")
    installed = folder / requirements.name
    if not installed.exists() or installed.read_bytes() != requirements.read_bytes():
        print(f"Installing the peers in {folder}", flush=True)
        venv.create(folder, symlinks=True, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--requirement", requirements], check=True)
        installed.write_bytes(requirements.read_bytes())
    return python


@contextmanager
def work_folder(kept: Path | None) -> Iterator[Path]:
    """An empty folder: `kept`, or else a temporary one."""
    if kept and kept.exists():
        sys.exit(f"{kept} exists, and results in it would be reused. Give another --work.")
    with tempfile.TemporaryDirectory() as scratch:
        folder = (kept or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def measure(
    argv: Sequence[str | Path], log: Path, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> Measurement:
    """Run a command with its output in `log`, `env` added to its environment, and telemetry off. Exits if it fails."""
    environment = {**os.environ, **_NO_TELEMETRY, **(env or {})}
    with log.open("wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(argv, cwd=cwd, env=environment, stdout=output, stderr=subprocess.STDOUT)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        tail = "\n".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-30:])
        sys.exit(f"{tail}\n\n{' '.join(map(str, argv))} exited with code {process.returncode}")
    return Measurement(seconds, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
