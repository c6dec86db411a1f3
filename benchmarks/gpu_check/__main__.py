"""Checks the trainer on this machine's GPU, offline, on random weights of the real shapes. Exits 1 on a mismatch.

It needs only torch, transformers and peft.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.gpu_check import CHECKS
from benchmarks.gpu_check.table import Row, render
from benchmarks.gpu_check.worker import Worker, describe, run_check
from benchmarks.trainer_inputs import SIZES

# The free bytes that a size needs, most of them for the naive pass in fp32.
_LARGER_SIZES = {"3b": 30e9, "1.5b": 13e9}
# A larger model has other shapes, but the same checkpoints.
_FIRST_SIZE_ONLY = {"resume", "sharding"}
# No check may take more of the time than this, so one that hangs leaves some for the others.
_LARGEST_SHARE = 0.5


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries it on a miniature")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, help="unset: 0.5b, then 1.5b or 3b if the card holds it")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--minutes", type=float, default=9, help="when to stop and print the table")
    options = parser.parse_args()
    if not 0 < options.minutes <= 1440:
        parser.error(f"--minutes must be above 0 and at most 1440, not {options.minutes:g}")
    os.environ |= {
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTHONUNBUFFERED": "1",
    }
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as name:
        (log := Path(name) / "log").touch()
        worker = Worker(log)
        try:
            try:
                [(machine, free_bytes)] = worker.stream(60 * options.minutes, describe, options.device)
            except (ChildProcessError, TimeoutError) as error:
                parser.exit(2, f"{_cannot_start(options.device, _tail(log, 0, 12) or str(error))}\n")
            print(machine, flush=True)
            options.sizes = options.sizes or _sizes_for(options.device, free_bytes)
            rows = list(_run_all(worker, options, log, started + 60 * options.minutes))
        finally:
            worker.stop()
    failures = sum(row.failed for _, _, row in rows)
    print(f"\n{render(rows)}\n\n{failures} of {len(rows)} rows failed, in {time.monotonic() - started:.0f} s.")
    sys.exit(1 if failures else 0)


def _sizes_for(device: str, free_bytes: int) -> list[str]:
    if device == "cpu":
        return ["tiny"]
    return ["0.5b", *[size for size, needed in _LARGER_SIZES.items() if free_bytes >= needed][:1]]


def _run_all(worker: Worker, options: argparse.Namespace, log: Path, deadline: float) -> Iterator[tuple[str, str, Row]]:
    longest = 60 * options.minutes * _LARGEST_SHARE
    for size in dict.fromkeys(options.sizes):
        first, folder = size == options.sizes[0], log.with_name(size)
        for check in dict.fromkeys(options.checks):
            if check in _FIRST_SIZE_ONLY and not first:
                continue
            started, logged, rows = time.monotonic(), log.stat().st_size, []
            try:
                if started >= deadline:
                    raise TimeoutError("not started")
                seconds = min(longest, deadline - started)
                for row in worker.stream(seconds, run_check, check, size, folder, options.device, first):
                    rows.append(row)
            except ChildProcessError as error:
                rows.append(Row("", "ERROR", note=str(error)))
            except TimeoutError as error:
                # Further sizes get the time that the first leaves.
                excused = not first and time.monotonic() >= deadline
                rows.append(Row("", "skipped" if excused else "ERROR", note=f"{error}: raise --minutes"))
                worker.stop()
            print(f"{size} {check}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
            if any(row.verdict == "ERROR" for row in rows):
                worker.stop()
                print(_tail(log, logged, 60), file=sys.stderr, flush=True)
            yield from ((size, check, row) for row in rows)
        shutil.rmtree(folder, ignore_errors=True)


def _tail(log: Path, start: int, lines: int) -> str:
    return "\n".join(log.read_bytes()[start:].decode(errors="replace").splitlines()[-lines:])


def _cannot_start(device: str, cause: str) -> str:
    advice = "It needs torch 2.11 or later, transformers and peft"
    if device == "cuda":
        advice += (
            ", and a GPU that this torch can use: see that nvidia-smi shows one, and that torch is a CUDA build no "
            "newer than the driver. To try the check without a GPU, add --device cpu"
        )
    return f"{cause}\n\nThe check cannot start on {device}. {advice}."


if __name__ == "__main__":
    main()
