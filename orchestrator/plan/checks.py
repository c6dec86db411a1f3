"""Asks each stage's `check` command about its arguments and this machine's GPUs, for all trials at once."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import get_args

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import has
from orchestrator.plan.plan import Finding, FindingKind, Findings, Trial
from orchestrator.plan.resolution import origin
from orchestrator.plan.trials import trial_words
from orchestrator.records import Json
from orchestrator.redaction import redacted, secret_values

CONTEXT_VARIABLE = "ORCHESTRATOR_CHECK_CONTEXT"
_TIMEOUT_SECONDS = 300
_MAX_ERRORS = 8

Argv = tuple[str, ...]


@dataclass(frozen=True)
class _Use:
    """What a check is told beside an argv. Stages with one argv may differ in their GPUs and upstream stages."""

    gpus: float
    upstream: tuple[tuple[str, Argv], ...]


_TrialStage = tuple[Trial, str]
_Requests = dict[Argv, dict[_Use, list[_TrialStage]]]


def run_checks(trials: Iterable[Trial], gpus: Sequence[Mapping[str, object]] = ()) -> Findings:
    """Raises for an error in the arguments, and returns all else that the checks say."""
    errors: dict[str, str] = {}
    findings: Findings = {}
    for check, requests in _requests(trials).items():
        failed = f"The check command `{' '.join(check)}` failed"
        try:
            for complaints, uses in zip(_run_check(check, requests, gpus), requests.values(), strict=True):
                for complaint in complaints:
                    _collect(complaint, list(uses.values()), errors, findings)
        except subprocess.CalledProcessError as error:
            cause = redacted(error.stderr, secret_values()).strip().splitlines() or [str(error)]
            raise UsageError(f"{failed}: {cause[-1]}") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UsageError(f"{failed}: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError):
            rule = "it must print one JSON list of complaints for each argv that it reads"
            raise UsageError(f"{failed}: {rule}.") from None
    if errors:
        raise UsageError("\n".join(line + where for line, where in list(errors.items())[:_MAX_ERRORS]))
    return findings


def _requests(trials: Iterable[Trial]) -> dict[Argv, _Requests]:
    by_check: dict[Argv, _Requests] = defaultdict(dict)
    for trial in trials:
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
                uses.setdefault(use, []).append((trial, name))
    return by_check


def _run_check(check: Argv, requests: _Requests, gpus: Sequence[Mapping[str, object]]) -> list[list[Json]]:
    uses = [[{"gpus": use.gpus, "upstream": dict(use.upstream)} for use in own] for own in requests.values()]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as context:
        print(json.dumps({"gpus": gpus, "uses": uses}), file=context, flush=True)
        process = subprocess.run(
            [sys.executable if check[0] == "python" else check[0], *check[1:]],
            input=json.dumps(list(requests)),
            env=os.environ | {CONTEXT_VARIABLE: context.name},
            capture_output=True,
            text=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        )
    return list(json.loads(process.stdout))


def _collect(complaint: Json, uses: list[list[_TrialStage]], errors: dict[str, str], findings: Findings) -> None:
    """An error is told once, of the first stage with the argv. A finding goes to each stage of the uses it is for."""
    found = [Finding(kind, str(complaint[kind])) for kind in get_args(FindingKind) if kind in complaint]
    if "message" in complaint or not found:
        trial, stage = uses[0][0]
        place = _place(trial.config, stage, complaint.get("argument"))
        errors.setdefault(f"{place}: {complaint['message']}", trial_words(trial.id))
        return
    for stages in uses if complaint.get("use") is None else [uses[complaint["use"]]]:
        for trial, stage in stages:
            findings.setdefault((trial.id, stage), []).extend(found)


def _place(config: Config, stage: str, argument: str | None) -> str:
    """The setting that the user would change to mend the argument."""
    for field in ("args", "settings") if argument else ():
        mapping = origin(config, f"stages.{stage}.{field}")
        if has(config, f"{mapping}.{str(argument).partition('.')[0]}"):
            return origin(config, f"{mapping}.{argument}")
    return f"stages.{stage}" + (f": {argument}" if argument else "")
