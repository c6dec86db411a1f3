"""The program's name as its user types it, for the commands that messages suggest."""

import os
import shlex
import sys

SCRIPT = "orchestrator"


def _as_typed(started: str) -> str:
    folder, _, name = started.rpartition(os.sep)
    if name != SCRIPT:
        return "python -m orchestrator"
    return SCRIPT if folder in os.get_exec_path() else shlex.quote(started)


PROGRAM = _as_typed(sys.argv[0] if sys.argv else "")
