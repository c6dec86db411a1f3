"""Says why an attempt failed, and what to do about it."""

import re
import signal
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.records import Reason
from orchestrator.redaction import redacted, secret_values
from orchestrator.store.metrics import read_tail

_TAIL_BYTES = 1 << 14
_MOST_CHARACTERS = 600
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*\x07?)|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ERROR = re.compile(r"\s*(\[rank\d+\]: )?([\w.]*(Error|Exception)|error|ERROR|fatal)(:|$)")
_RANKS_ERROR = re.compile(r"\[rank\d+\]: [\w.]*(Error|Exception)(:|$)")
_LOST_PEER = re.compile(
    r"(closed|reset) by (remote )?peer|Connection refused|Broken pipe|remote process exited"
    r"|(DistNetwork|DistStore|RendezvousConnection|ncclRemote)Error"
)
_LAST_LINES = 4
_SMALLER = "rerun with a smaller batch (for a built-in stage, such as {stage}.micro_batch_tokens=2048)"

DISK_FULL = "The disk is full. Free some space and rerun; earlier results are not affected."
HOST_MEMORY = (
    f"Out of host memory. Pass stages.{{stage}}.resources.memory=SIZE so that fewer run at once, or {_SMALLER}."
)
GPU_MEMORY = f"Out of GPU memory. Use a larger GPU, or {_SMALLER}."
LOST = "The worker or its node was lost. The next attempt resumes from the stage's files."
MISSING_PROGRAM = "The program is missing or cannot be run. Check the first word of cmd, its permissions, and PATH."

# Within one line, the first pattern that matches wins.
_CAUSES: list[tuple[str, Reason, str]] = [
    (
        r"(CUDA|HIP|GPU)\b.{0,30}out of memory|\b(torch|cuda)\.OutOfMemoryError|CUBLAS_STATUS_ALLOC_FAILED",
        "oom",
        GPU_MEMORY,
    ),
    (r"MemoryError\b|(can't|cannot) allocate memory|std::bad_alloc|out of memory", "oom", HOST_MEMORY),
    (r"No space left on device|Disk quota exceeded", "exit", DISK_FULL),
    (
        r"No module named|ImportError",
        "exit",
        "A Python module is missing or broken. Install it for the orchestrator's interpreter, on every node.",
    ),
    (
        r"GatedRepoError|gated repo|\bis gated\b|Access to .* is restricted",
        "exit",
        "The model or data set is gated. Accept its terms on the Hub, export HF_TOKEN, and rerun.",
    ),
    (
        r"(RepositoryNotFound|LocalEntryNotFound|RevisionNotFound|HfHubHTTP)Error|OfflineModeIsEnabled"
        r"|not a valid model identifier|(could ?n[o']t|can ?not|can't) (connect to .*huggingface|(be )?download)"
        r"|cannot get the data set",
        "exit",
        "The Hub, or that repository on it, is unreachable. Check the id, HF_TOKEN and the network.",
    ),
    (
        r"non-finite (loss|gradient)|loss\W{1,3}(is |became |was )?(nan|inf)\b|\bnan loss",
        "exit",
        "The loss became non-finite. Lower the learning rate, and check the data for broken rows.",
    ),
    (
        r"Address already in use|EADDRINUSE",
        "exit",
        "A port is in use. Have the stage listen on $MASTER_PORT, which is free and its own.",
    ),
    (r"command not found|: \d+: .*: not found", "exit", MISSING_PROGRAM),
    (
        r"FileNotFoundError|No such file or directory",
        "exit",
        "A file is missing. Paths are relative to the launch folder; if another stage writes it, add that to needs.",
    ),
]


@dataclass(frozen=True)
class Diagnosis:
    reason: Reason
    error_message: str
    failure_analysis: str

    def for_stage(self, stage: str) -> "Diagnosis":
        return replace(self, failure_analysis=self.failure_analysis.replace("{stage}", stage))


def service_lost(name: str = "") -> Diagnosis:
    analysis = "See the service's log. It is started again for the stage's next attempt."
    return Diagnosis("worker_lost", f"Its service {name} died." if name else "A service of it died.", analysis)


def last_lines(log: Path, secrets: Iterable[str] = ()) -> list[str]:
    """Safe to print: no secrets, no control characters, and of a progress bar only its last state."""
    text = read_tail(log, _TAIL_BYTES).decode(errors="replace")
    lines = (_ESCAPES.sub("", line.rstrip("\r").rpartition("\r")[2]).rstrip() for line in text.split("\n"))
    return [line for line in redacted("\n".join(lines), [*secrets, *secret_values()]).split("\n") if line]


def has_lost_a_peer(lines: list[str]) -> bool:
    """Whether the log tells of nothing worse than a broken connection, as after another process's failure."""
    return any(map(_LOST_PEER.search, lines)) and not any(map(_is_a_ranks_own_error, lines))


def _is_a_ranks_own_error(line: str) -> bool:
    return bool(_RANKS_ERROR.match(line)) and not _LOST_PEER.search(line)


def diagnose_exit(returncode: int, lines: list[str], *, oom_killed: bool, disk_full: bool) -> Diagnosis:
    ending = f"Exit code {returncode}" if returncode >= 0 else f"Killed by {_signal_name(-returncode)}"
    if returncode in (-signal.SIGKILL, 128 + signal.SIGKILL) and oom_killed:
        return Diagnosis("oom", f"{ending}: the kernel ran out of memory.", HOST_MEMORY)
    if returncode == -signal.SIGKILL:
        analysis = "Something outside the sweep killed it. Most often that is a limit on host memory."
        return Diagnosis("exit", f"{ending}.", analysis)
    # Logs are full of harmless complaints. Only the errors count, and whatever came last.
    errors = [line for line in lines if _ERROR.match(line) and "ChildFailedError" not in line]
    if any(map(_is_a_ranks_own_error, errors)):
        errors = [line for line in errors if not _LOST_PEER.search(line)]
    ending_lines = lines[len(lines) - lines[::-1].index(errors[-1]) :] if errors else lines
    for line in reversed([*errors, *ending_lines[-_LAST_LINES:]]):
        for pattern, reason, analysis in _CAUSES:
            if re.search(pattern, line, re.IGNORECASE) and not re.search(r"\bwarn|\wWarning", line, re.IGNORECASE):
                return Diagnosis(reason, _quoting(ending, line), analysis)
    message = _quoting(ending, (errors or lines or [""])[-1])
    return Diagnosis("exit", message, DISK_FULL if disk_full else "The command itself failed. See its log.")


def _quoting(ending: str, line: str) -> str:
    return f"{ending}: {line.strip()[:_MOST_CHARACTERS]}" if line else f"{ending}, with no output."


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
