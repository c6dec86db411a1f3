"""The `check` command of the built-in stages: finds bad settings, and GPUs that will not do, before anything runs.

Reads a JSON list of argvs on standard input, and prints a list of complaints and other findings for each.
"""

import argparse
import dataclasses
import functools
import importlib
import json
import sys
from collections.abc import Iterator

from workers.models.settings import ModelStageSettings
from workers.preflight.context import Context, Use, read_context
from workers.preflight.gpu_memory import memory_findings
from workers.preflight.torch_build import installed_build, why_unusable
from workers.stage.command import BadSettings, parse
from workers.stage.files import JsonObject
from workers.stage.settings import Options

_installed_build = functools.cache(installed_build)


def settings_in(argv: list[str]) -> Options | None:
    # A user may replace a built-in stage's `cmd` with a script of their own, whose flags are not ours to judge.
    if "-m" not in argv[:-1] or not (module := argv[argv.index("-m") + 1]).startswith("workers."):
        return None
    settings: Options = parse(importlib.import_module(module).Settings, argv[argv.index("-m") + 2 :])
    return settings


def findings_about(argv: list[str], uses: list[Use], context: Context) -> Iterator[JsonObject]:
    try:
        settings = settings_in(argv)
    except BadSettings as error:
        yield from map(dataclasses.asdict, error.complaints)
        return
    if not isinstance(settings, ModelStageSettings) or settings.device == "cpu":
        return
    for number, use in enumerate(uses):
        if use.gpus:
            yield {"use": number, **memory_findings(settings, use, context.gpus)}
            # Another interpreter has another torch.
            if context.gpus and argv[0] == "python" and (why := why_unusable(_installed_build(), context.gpus)):
                yield {"use": number, "refusal": why}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    argvs, context = json.load(sys.stdin), read_context()
    asked = zip(argvs, context.uses or [[] for _ in argvs], strict=True)
    json.dump([list(findings_about(argv, uses, context)) for argv, uses in asked], sys.stdout)


if __name__ == "__main__":
    main()
