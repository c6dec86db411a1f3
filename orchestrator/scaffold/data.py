"""A sweep for a data file. The built-in stages know what suits one, so a command of theirs is asked."""

import json
import subprocess
import sys
from pathlib import Path

from orchestrator.errors import UsageError


def sweep_for_data(data: Path, *, has_gpu: bool) -> tuple[str, list[str]]:
    """Its text, and sentences that say what was guessed."""
    argv = [sys.executable, "-m", "workers.suggest", f"--data={data}", *["--gpu"] * has_gpu]
    process = subprocess.run(argv, capture_output=True, text=True, errors="replace", check=False)
    if process.returncode:
        raise UsageError(process.stderr.strip().rpartition("error: ")[2])
    answer = json.loads(process.stdout)
    return answer["sweep"], [*dict.fromkeys(process.stderr.splitlines()), *answer["notes"]]
