"""The `check` command of the built-in stages: finds bad settings before anything runs.

Reads a JSON list of argvs on standard input, and prints a list of complaints for each.
"""

import argparse
import dataclasses
import importlib
import json
import sys

from workers.command import BadSettings, Complaint, parse


def complaints_about(argv: list[str]) -> list[Complaint]:
    # A user may replace a built-in stage's `cmd` with a script of their own, whose flags are not ours to judge.
    if "-m" not in argv[:-1] or not (module := argv[argv.index("-m") + 1]).startswith("workers."):
        return []
    try:
        parse(importlib.import_module(module).Settings, argv[argv.index("-m") + 2 :])
    except BadSettings as error:
        return error.complaints
    return []


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    json.dump([[dataclasses.asdict(c) for c in complaints_about(argv)] for argv in json.load(sys.stdin)], sys.stdout)
