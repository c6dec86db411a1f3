"""Asks each stage's `check` command about its arguments and this machine's GPUs, for all trials at once."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import ABSENT, lookup
from orchestrator.plan.plan import FINDING_KINDS, Finding, Findings, Trial
from orchestrator.plan.resolution import origin
from orchestrator.plan.trials import trial_words
from orchestrator.records import Json

CONTEXT_VARIABLE = "ORCHESTRATOR_CHECK_CONTEXT"
_TIMEOUT_SECONDS = 300
_MAX_ERRORS = 8

Argv = tuple[str, ...]


@dataclass(frozen=True)
class _Use:
    """What a check is told beside an argv. Stages with one argv may differ in their GPUs and upstream stages."""

    gpus: float
    upstream: tuple[tuple[str, Argv], ...]


@dataclass(frozen=True)
class _TrialStage:
    trial: str
    stage: str
    config: Config


@dataclass(frozen=True)
class _Response:
    errors: list[tuple[str | None, str]]
    findings: list[tuple[_Use, Finding]]


_Requests = dict[Argv, dict[_Use, list[_TrialStage]]]


def run_checks(trials: Iterable[tuple[Trial, Config]], gpus: Sequence[Mapping[str, object]] = ()) -> Findings:
    """Raises for an error in the arguments, and returns all else that the checks say."""
    lines: dict[str, str] = {}
    findings: Findings = {}
    for check, requests in _requests(trials).items():
        for uses, response in zip(requests.values(), _run_check(check, requests, gpus), strict=True):
            first = next(iter(uses.values()))[0]
            for argument, message in response.errors:
                lines.setdefault(f"{_place(first.config, first.stage, argument)}: {message}", trial_words(first.trial))
            for use, finding in response.findings:
                for checked in uses[use]:
                    findings.setdefault((checked.trial, checked.stage), []).append(finding)
    if lines:
        raise UsageError("\n".join(line + where for line, where in list(lines.items())[:_MAX_ERRORS]))
    return findings


def _requests(trials: Iterable[tuple[Trial, Config]]) -> dict[Argv, _Requests]:
    by_check: dict[Argv, _Requests] = defaultdict(dict)
    for trial, config in trials:
        if not any(stage.check for stage in trial.stages.values()):
            continue
        argvs = {name: tuple(stage.argv()) for name, stage in trial.stages.items()}
        before: dict[str, set[str]] = {}
        for name, stage in trial.stages.items():
            before[name] = set(stage.needs).union(*(before.get(need, ()) for need in stage.needs))
            if stage.check:
                gpus = 0 if stage.from_folder else stage.resources.gpus
                known = (n for n in argvs if gpus and n in before[name] and not trial.stages[n].from_folder)
                use = _Use(gpus, tuple((n, argvs[n]) for n in known))
                uses = by_check[stage.check].setdefault(argvs[name], {})
                uses.setdefault(use, []).append(_TrialStage(trial.id, name, config))
    return by_check


def _run_check(check: Argv, requests: _Requests, gpus: Sequence[Mapping[str, object]]) -> list[_Response]:
    command = [sys.executable if check[0] == "python" else check[0], *check[1:]]
    failed = f"The check command `{' '.join(check)}` failed"
    uses = [[{"gpus": use.gpus, "upstream": dict(use.upstream)} for use in own] for own in requests.values()]
    try:
        with tempfile.NamedTemporaryFile("w", suffix=".json") as context:
            print(json.dumps({"gpus": gpus, "uses": uses}), file=context, flush=True)
            process = subprocess.run(
                command,
                input=json.dumps(list(requests)),
                env=os.environ | {CONTEXT_VARIABLE: context.name},
                capture_output=True,
                text=True,
                timeout=_TIMEOUT_SECONDS,
                check=True,
            )
        printed = zip(json.loads(process.stdout), requests.values(), strict=True)
        return [_read(entries, list(own)) for entries, own in printed]
    except subprocess.CalledProcessError as error:
        raise UsageError(f"{failed}: {(error.stderr.strip().splitlines() or [error])[-1]}") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"{failed}: {error}") from None
    except (ValueError, TypeError, LookupError, AttributeError):
        raise UsageError(f"{failed}: it must print one JSON list of complaints for each argv that it reads.") from None


def _read(entries: list[Json], uses: list[_Use]) -> _Response:
    response = _Response([], [])
    for entry in entries:
        kinds = [kind for kind in FINDING_KINDS if kind in entry]
        if "message" in entry or not kinds:
            response.errors.append((entry.get("argument"), str(entry["message"])))
            continue
        meant = uses if entry.get("use") is None else [uses[entry["use"]]]
        response.findings.extend((use, Finding(kind, str(entry[kind]))) for use in meant for kind in kinds)
    return response


def _place(config: Config, stage: str, argument: str | None) -> str:
    """The setting that the checked would change."""
    for field in ("args", "settings") if argument else ():
        mapping = origin(config, f"stages.{stage}.{field}")
        if lookup(config, f"{mapping}.{str(argument).partition('.')[0]}") is not ABSENT:
            return origin(config, f"{mapping}.{argument}")
    return f"stages.{stage}" + (f": {argument}" if argument else "")
