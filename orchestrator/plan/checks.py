"""Asks each stage's `check` command about its arguments and this machine's GPUs, for all trials at once."""

import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TypeVar, get_args

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import has
from orchestrator.plan.plan import Finding, FindingKind, Findings, Trial
from orchestrator.plan.resolution import origin
from orchestrator.plan.services import without_services
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.symbols import as_written
from orchestrator.plan.trials import trial_words
from orchestrator.records import Json
from orchestrator.redaction import redacted, secret_values

CONTEXT_VARIABLE = "ORCHESTRATOR_CHECK_CONTEXT"
_TIMEOUT_SECONDS = 300
_MAX_ERRORS = 8
_OTHER_KEYS = {"gpu_memory", "without", "cannot_grow", "inputs"}
# Of the right type, since they are known only when a service runs.
_EXAMPLES = {"port": "0", "host": "127.0.0.1", "service": "http://127.0.0.1:0"}

Argv = tuple[str, ...]
_Spec = TypeVar("_Spec", bound=StageSpec)


@dataclass(frozen=True)
class Hardware:
    gpus: list[Json] = field(default_factory=list)
    cards: int = 0
    """Logical ones too."""
    card_bytes: int | None = None
    """Of the smallest."""


@dataclass(frozen=True)
class _Use:
    """What a check is told beside an argv. Stages with one argv may differ in all of this."""

    gpus: float
    nodes: int
    gpu_memory: int | str | None
    upstream: tuple[tuple[str, Argv], ...]
    services: tuple[tuple[str, Argv], ...]
    watched_metric: str | None

    def as_json(self) -> Json:
        return asdict(self) | {"upstream": dict(self.upstream), "services": dict(self.services)}


_Checked = tuple[Trial, StageSpec]
_Requests = dict[Argv, dict[_Use, list[_Checked]]]


@dataclass
class _Answers:
    """All but the errors are by trial, and by stage or service."""

    errors: dict[str, str] = field(default_factory=dict)
    findings: Findings = field(default_factory=dict)
    gpu_memory: dict[tuple[str, str], int] = field(default_factory=dict)
    declined: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    cannot_grow: dict[tuple[str, str], dict[str, str]] = field(default_factory=dict)
    inputs: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    def add(self, complaint: Json, uses: list[list[_Checked]]) -> None:
        """An error is told once, of the first stage with the argv. The rest goes to each stage of its uses."""
        found = [Finding(kind, str(complaint[kind])) for kind in get_args(FindingKind) if kind in complaint]
        if "message" in complaint or not (found or complaint.keys() & _OTHER_KEYS):
            trial, spec = uses[complaint.get("use") or 0][0]
            place = place_of(trial.config, spec, complaint.get("argument"))
            self.errors.setdefault(f"{place}: {complaint['message']}", trial_words(trial.id))
            return
        for checked in uses if complaint.get("use") is None else [uses[complaint["use"]]]:
            for trial, spec in checked:
                self.findings.setdefault((trial.id, spec.name), []).extend(found)
                self.inputs.setdefault((trial.id, spec.name), []).extend(map(str, complaint.get("inputs", ())))
                if spec.asks_check_for_gpu_memory and complaint.get("gpu_memory"):
                    self.gpu_memory[trial.id, spec.name] = max(0, int(complaint["gpu_memory"]))
                if (why := complaint.get("cannot_grow")) and spec.grows:
                    names = [complaint["argument"]] if complaint.get("argument") else spec.grows
                    self.cannot_grow.setdefault((trial.id, spec.name), {}).update(dict.fromkeys(names, str(why)))
                if complaint.get("without") in [service.name for service in spec.services if service.optional]:
                    self.declined.setdefault((trial.id, spec.name), []).append(complaint["without"])

    def settle(self, trial: Trial) -> Trial:
        """Gives its stages the GPU memory, inputs and services that the checks chose, and their services' findings."""
        stages = {}
        for name, stage in trial.stages.items():
            if declined := self.declined.get((trial.id, name)):
                stage = without_services(stage, declined)
            if reasons := self.cannot_grow.get((trial.id, name)):
                stage = replace(stage, cannot_grow=reasons)
            if paths := self.inputs.get((trial.id, name)):
                stage = replace(stage, inputs=tuple(dict.fromkeys([*stage.inputs, *paths])))
            if stage.services:
                stage = replace(stage, services=tuple(self._sized(trial, service) for service in stage.services))
            for service in stage.services:
                found = self.findings.get((trial.id, service.name), [])
                ours = [Finding(f.kind, f.text if f.kind == "notice" else f"{service.place}: {f.text}") for f in found]
                self.findings.setdefault((trial.id, name), []).extend(ours)
            stages[name] = self._sized(trial, stage)
        return replace(trial, stages=stages)

    def _sized(self, trial: Trial, spec: _Spec) -> _Spec:
        size = self.gpu_memory.get((trial.id, spec.name))
        return replace(spec, resources=replace(spec.resources, gpu_memory=size)) if size else spec


def run_checks(
    trials: list[Trial], hardware: Callable[[], Hardware], watched: Mapping[str, str]
) -> tuple[list[Trial], Findings]:
    """Raises for an error in the arguments. Returns the trials as the checks leave them, and all else that they say.

    `watched` has the metric that pruning reads, by stage.
    """
    answers, by_check = _Answers(), _requests(trials, watched)
    wants_gpus = any(use.gpus for requests in by_check.values() for uses in requests.values() for use in uses)
    known = hardware() if wants_gpus else Hardware()
    for check, requests in by_check.items():
        failed = f"The check command `{' '.join(check)}` failed"
        try:
            for complaints, uses in zip(_run_check(check, requests, known), requests.values(), strict=True):
                for complaint in complaints:
                    answers.add(complaint, list(uses.values()))
        except subprocess.CalledProcessError as error:
            cause = redacted(error.stderr, secret_values()).strip().splitlines() or [str(error)]
            raise UsageError(f"{failed}: {cause[-1]}") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UsageError(f"{failed}: {error}") from None
        except (ValueError, TypeError, LookupError, AttributeError):
            rule = "it must print one JSON list of complaints for each argv that it reads"
            raise UsageError(f"{failed}: {rule}.") from None
    if answers.errors:
        raise UsageError("\n".join(line + where for line, where in list(answers.errors.items())[:_MAX_ERRORS]))
    return [answers.settle(trial) for trial in trials] if by_check else trials, answers.findings


def _requests(trials: Iterable[Trial], watched: Mapping[str, str]) -> dict[Argv, _Requests]:
    by_check: dict[Argv, _Requests] = defaultdict(dict)
    for trial in trials:
        services = {service.name: service for stage in trial.stages.values() for service in stage.services}
        specs: dict[str, StageSpec] = {**trial.stages, **services}
        if not any(spec.check for spec in specs.values()):
            continue
        argvs = {name: tuple(spec.argv(_example)) for name, spec in specs.items()}
        before: dict[str, set[str]] = {}
        for name, spec in specs.items():
            before[name] = set(spec.needs).union(*(before.get(need, ()) for need in spec.needs))
            if spec.check:
                gpus, nodes = (0, 1) if spec.from_folder else (spec.resources.gpus, spec.resources.nodes)
                upstream = before[name] if gpus or spec.services else ()
                use = _Use(
                    gpus,
                    nodes,
                    "auto" if spec.asks_check_for_gpu_memory else spec.resources.gpu_memory or None,
                    tuple((n, argvs[n]) for n in argvs if n in upstream and not specs[n].from_folder),
                    tuple((service.name, argvs[service.name]) for service in spec.services),
                    watched.get(name),
                )
                by_check[spec.check].setdefault(argvs[name], {}).setdefault(use, []).append((trial, spec))
    return by_check


def _example(kind: str, name: str) -> str:
    return _EXAMPLES.get(kind) or as_written(kind, name)


def _run_check(check: Argv, requests: _Requests, hardware: Hardware) -> list[list[Json]]:
    uses = [[use.as_json() for use in own] for own in requests.values()]
    with tempfile.NamedTemporaryFile("w", suffix=".json") as context:
        print(json.dumps({**asdict(hardware), "uses": uses}), file=context, flush=True)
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


def place_of(config: Config, spec: StageSpec, argument: str | None) -> str:
    """The setting that the user would change to mend the argument."""
    if spec.hydra and argument and has(config, key := f"{spec.place}.args.{argument}"):
        is_apps = origin(config, key) == key and not argument.startswith("+")
        return argument if is_apps and argument.partition(".")[0] not in config else origin(config, key)
    for part in ("args", "settings") if argument else ():
        mapping = origin(config, f"{spec.place}.{part}")
        if has(config, f"{mapping}.{str(argument).partition('.')[0]}"):
            return origin(config, f"{mapping}.{argument}")
    return spec.place + (f": {argument}" if argument else "")
