# PYTHON_ARGCOMPLETE_OK
import contextlib
import os
import sys

# As with the console script, a user's `random.py` must not take the place of Python's.
with contextlib.suppress(OSError):
    if sys.path[0] == os.getcwd():  # noqa: PTH109
        del sys.path[0]

from orchestrator.cli.main import program

sys.exit(program())
