"""A stage and its services, as one trial's config describes them."""

import os
import re
import shutil
from dataclasses import dataclass, field, fields, replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, StrictInt

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.apps.words import callback_variables, is_replaced, override_word, run_words
from orchestrator.plan.argv import HF_FORMAT, argument_words, possible_paths, word
from orchestrator.plan.config_files import Config
from orchestrator.plan.resources import Resources
from orchestrator.plan.schema import (
    Amount,
    Flag,
    Seconds,
    Section,
    Size,
    Text,
    Texts,
    at_least,
    entries,
    expecting,
    flattened,
    not_a_choice,
    read,
    unexpected,
)
from orchestrator.plan.symbols import Filler, as_written, filled, symbol, symbols_in
from orchestrator.records import Json, Scope

DEFAULT_RESULT = symbol("out") + "/result.json"
DEFAULT_METRICS = symbol("out") + "/metrics.jsonl"
_SCOPES = ("trial", "best", "sweep")
_READY_SECONDS = 1800.0
_SMALLEST_AMOUNT = 0.0001  # that Ray can reserve
_MOST_NODES = 10_000

_Share = Annotated[
    Amount, expecting("a whole number, or a fraction of one", lambda n: _SMALLEST_AMOUNT <= n < 1 or not n % 1)
]
_Limit = Annotated[Seconds, expecting("seconds above 0, a time such as 90s, 30m or 2h, or null for no limit", bool)]
_Template = Annotated[
    Text,
    expecting('hf, or a template such as "{name}={value}"', lambda text: "{value}" in text or text in ("", HF_FORMAT)),
]
_Arguments = Annotated[dict[Any, Any], expecting("a mapping of names to values", hint=" Plain words go in cmd.")]
_Modules = Annotated[
    Texts,
    expecting("modules, such as [torch]", lambda names: all(p.isidentifier() for n in names for p in n.split("."))),
]
_HttpPath = Annotated[Text, expecting("an HTTP path such as /health", re.compile(r"/[!-~]*").fullmatch)]
_Words = Annotated[tuple[str, ...], BeforeValidator(lambda value: tuple(map(word, flattened(value))))]


def _normalized(path: str) -> str:
    return os.path.normpath(os.path.expanduser(path))  # noqa: PTH111 - a Path would not keep a glob's text


_Paths = Annotated[Texts, AfterValidator(lambda paths: tuple(map(_normalized, paths)))]


def _inside_the_folder(globs: tuple[str, ...]) -> tuple[str, ...]:
    relative = tuple(os.path.normpath(glob.removeprefix(f"{symbol('out')}/")) for glob in globs)
    for glob in relative:
        if glob.startswith(("/", "../", "~")) or "\0" in glob:
            raise ValueError(f"{filled(glob)!r} is not inside the stage's folder. Write a glob such as checkpoints/*.")
    return relative


_Globs = Annotated[Texts, AfterValidator(_inside_the_folder)]


class _Resources(Section):
    cpus: _Share = 1
    gpus: _Share = 0
    gpu_memory: Annotated[Literal["auto"] | Size, expecting("a size such as 12GB, or auto")] = 0
    memory: Size = 0
    accelerator: Text | None = None
    custom: Annotated[dict[str, _Share], BeforeValidator(entries)] = Field(default_factory=dict)
    nodes: Annotated[
        StrictInt, expecting(f"a whole number from 1 to {_MOST_NODES}", lambda n: 0 < n <= _MOST_NODES)
    ] = 1


def _resources(mapping: Any) -> Resources:
    section = _Resources.model_validate(mapping)
    for name in {"CPU", "GPU", "memory"}.intersection(section.custom):
        raise ValueError(f"custom is for resources of your own, not {name}. Use cpus, gpus or memory.")
    custom = tuple(sorted(section.custom.items()))
    gpu_memory = 0 if section.gpu_memory == "auto" else int(section.gpu_memory)
    if gpu_memory and section.gpus not in (0, 1):
        raise ValueError(f"gpu_memory is a part of one card, but gpus is {section.gpus:g}. Leave one of them out.")
    is_implied = gpu_memory or (section.gpu_memory == "auto" and "gpus" not in section.model_fields_set)
    gpus = 1 if is_implied else section.gpus
    return Resources(section.cpus, gpus, int(section.memory), section.accelerator, custom, gpu_memory, section.nodes)


def _environment(mapping: Any) -> dict[str, str]:
    variables = entries(mapping)
    for name in variables:
        if name == "CUDA_VISIBLE_DEVICES":
            raise ValueError(f"{name} is set from resources.gpus. Export it to limit the sweep.")
        if not name or "=" in name:
            raise ValueError(f"{name!r} cannot be the name of a variable.")
    return {name: word(value) for name, value in variables.items()}


@dataclass(frozen=True)
class StageSpec:
    """pydantic reads it from a sweep file by these annotations. Its texts may hold symbols, filled in at launch."""

    name: str
    cmd: _Words = ()
    args: Config = field(default_factory=dict)
    arg_format: _Template | None = None
    hydra: Flag = False
    """It is a `@hydra.main` app, and `args` are its overrides."""
    env: Annotated[dict[str, str], PlainValidator(_environment)] = field(default_factory=dict)
    unkeyed: Texts = ()
    needs: Texts = ()
    inputs: _Paths = ()
    outputs: _Paths = ()
    uses: Annotated[dict[str, _Globs], BeforeValidator(entries)] = field(default_factory=dict)
    """Of these needs, the files whose content is keyed in place of the result."""
    disposable: _Globs = ()
    grows: Texts = ()
    """The names in `args` that only say how far to go."""
    version: Text | None = None
    version_covers: Texts = ()
    """The folders whose code `version` stands in for, if that is not all code."""
    from_folder: Annotated[Annotated[Text, AfterValidator(_normalized)] | None, Field(alias="from")] = None
    """The stage's `from`: a folder that is taken as its result, so that nothing runs."""
    scope: Scope = "trial"
    resources: Annotated[Resources, PlainValidator(_resources)] = field(default_factory=Resources)
    retries: Annotated[StrictInt, at_least(0)] = 0
    timeout: _Limit | None = None
    idle_timeout: _Limit | None = None
    grace: Seconds = 10.0
    metrics: Text = DEFAULT_METRICS
    result: Text = DEFAULT_RESULT
    check: _Words = ()
    preload: _Modules = ()
    asks_check_for_gpu_memory: bool = False
    cannot_grow: dict[str, str] = field(default_factory=dict)
    """Those of `grows` that its check has ruled out, and why."""
    services: Annotated[tuple["ServiceSpec", ...], PlainValidator(tuple)] = ()
    """Those that it names."""
    unkeyed_needs: tuple[str, ...] = ()
    """Those that it has only for services which are not in its key."""
    scripts: tuple[str, ...] = ()
    """The code that `cmd` names, unless `version` stands in for it."""
    written_by_stages: tuple[str, ...] = ()
    """Outputs that overlap its inputs. They count through `needs`, not by content."""
    of_best: bool = False
    """It has `scope: best`: a sweep stage that is the best trial's own."""
    typed_cmd: tuple[str, ...] = ()
    """What runs, where `cmd` has an ordinary number in another spelling than was typed."""

    @property
    def place(self) -> str:
        return f"stages.{self.name}"

    def argv(self, fill: Filler = as_written) -> list[str]:
        words = [*filled(self.typed_cmd or self.cmd, fill), *(w for name in self.args for w in self._words(name, fill))]
        return [*words, *run_words(fill("out", ""))] if self.hydra else words

    def environment(self, fill: Filler) -> dict[str, str]:
        variables: dict[str, str] = filled(self.env, fill)
        return variables | callback_variables(variables) if self.hydra else variables

    def identity(self) -> Json:
        """The part of the key that the config decides."""
        if self.from_folder:
            return {"stage": self.name, "from": True}
        args = {name: words for name in self.args if name not in self.unkeyed and (words := self._words(name))}
        services = {service.name: service.identity() for service in self.keyed_services()}
        is_named = self.arg_format == HF_FORMAT or "{name}" in (self.arg_format or "{name}")
        appended = [name for name in args if name.startswith("+")]
        return {
            # Hydra merges the groups that are appended in the order in which they are given.
            **({"hydra": appended if appended[1:] else True} if self.hydra else {}),
            **({"services": services} if services else {}),
            "stage": self.name,
            "cmd": filled(self.cmd),
            # Flags mean the same in any order, but positional values do not.
            "args": args if is_named else list(args.values()),
            "env": {name: filled(value) for name, value in self.env.items() if name not in self.unkeyed},
            "outputs": sorted(filled(self.outputs)),
            "version": self.version,
        }

    def keyed_needs(self) -> list[str]:
        return [need for need in self.needs if need not in self.unkeyed_needs]

    def keyed_services(self) -> list["ServiceSpec"]:
        """Those that it names in more than `unkeyed` settings."""
        if not self.services:
            return []
        keyed = [value for name, value in (*self.args.items(), *self.env.items()) if name not in self.unkeyed]
        named = set(symbols_in([self.cmd, keyed]))
        return [service for service in self.services if ("service", service.name) in named]

    def symbols(self) -> set[tuple[str, str]]:
        return set(symbols_in([self.cmd, self.args, self.env, self.inputs, self.outputs, self.metrics, self.result]))

    def variables(self) -> set[str]:
        """Those of the launching environment that `env` passes on."""
        passed = symbols_in([self.env, *(service.env for service in self.services)])
        return {name.partition(",")[0] for kind, name in passed if kind == "oc.env"}

    def read_paths(self) -> tuple[str, ...]:
        """The paths whose content is in the key."""
        if self.from_folder:
            return (self.from_folder,)
        return tuple(path for path in (*self.scripts, *self.inputs) if "\0" not in path)

    def named_paths(self, fill: Filler) -> list[str]:
        """All in its keyed arguments that could be the name of a file."""
        values = [value for name, value in self.args.items() if name not in self.unkeyed]
        return possible_paths(filled([self.typed_cmd or self.cmd, values], fill))

    def unkeyed_paths(self, containing: str = "") -> list[str]:
        """The same of the `unkeyed` settings whose names contain the word."""
        settings = [*filled(self.args).items(), *self.env.items()]
        return possible_paths([v for name, v in settings if name in self.unkeyed and containing in name.lower()])

    def _words(self, name: str, fill: Filler = as_written) -> list[str]:
        if self.hydra:
            return [override_word(name, filled(self.args[name], fill))]
        return argument_words(name, filled(self.args[name], fill), self.arg_format)


@dataclass(frozen=True)
class ServiceSpec(StageSpec):
    """A command that runs for as long as stages need it. Its `timeout` is for becoming ready."""

    timeout: _Limit | None = _READY_SECONDS
    ready: _HttpPath | None = None
    optional: Flag = False
    """Its users can do without it."""
    local: Flag = False
    """It stays on loopback on a cluster too, and its users run on its node."""

    @property
    def place(self) -> str:
        return f"services.{self.name}"


_Spec = TypeVar("_Spec", bound=StageSpec)
_NOT_KEYS = (
    *("name", "from_folder", "scripts", "written_by_stages", "typed_cmd", "of_best"),
    *("asks_check_for_gpu_memory", "cannot_grow", "services", "unkeyed_needs"),
)
STAGE_FIELDS = (*(f.name for f in fields(StageSpec) if f.name not in _NOT_KEYS), "from", "settings", "enabled")
SERVICE_FIELDS = (
    *("cmd", "args", "settings", "arg_format", "env", "unkeyed", "needs", "inputs", "version", "version_covers"),
    *("resources", "retries", "timeout", "grace", "check", "preload", "enabled", "ready", "optional", "local"),
)
RESOURCE_FIELDS = tuple(_Resources.model_fields)


def parse_spec(kind: type[_Spec], name: str, mapping: Config) -> _Spec:
    """`mapping` is resolved, and its keys are among `STAGE_FIELDS` or `SERVICE_FIELDS`."""
    place = kind(name).place
    if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
        whose = "service" if kind is ServiceSpec else "stage"
        raise UsageError(f"{place}: a {whose}'s name has up to 64 letters, digits, _ and -.")
    given = {k: v for k, v in entries(mapping).items() if v != "" or k not in ("from", "metrics", "result")}
    parts = [read(_Arguments, f"{place}.{key}", given.get(key, {})) for key in ("settings", "args")]
    args = {str(key): value for part in parts for key, value in part.items()}
    if (scope := given.get("scope", "trial")) not in _SCOPES:
        raise not_a_choice(f"{place}.scope", scope, _SCOPES)
    given |= {"scope": "sweep", "of_best": True} if scope == "best" else {}
    stage: _Spec = read(kind, place, given | {"name": name, "args": args})
    if kind is ServiceSpec and stage.resources.nodes > 1:
        raise UsageError(f"{place}.resources.nodes: a service runs on one node. Only a stage can have several.")
    if given.get("resources", {}).get("gpu_memory") == "auto" and stage.resources.gpus == stage.resources.nodes == 1:
        stage = replace(stage, asks_check_for_gpu_memory=True)
    names = [*args, *given.get("env", {})]
    for unkeyed in stage.unkeyed:
        if unkeyed not in names and not stage.hydra:  # An app's setting may be given in some launches only.
            raise UsageError(f"{place}.unkeyed: {unkeyed!r} is not in args or env.{near_match(unkeyed, names)}")
    for grown in stage.grows:
        if grown not in args or grown in stage.unkeyed:
            raise UsageError(f"{place}.grows: {grown!r} is not a keyed name in args.{near_match(grown, args)}")
    for empty in [name for name, value in args.items() if value == [] and stage.arg_format == HF_FORMAT]:
        raise UsageError(
            f"{place}.args.{empty}: HfArgumentParser takes no empty list. Write null for the script's default, or "
            "the word that it has for nothing, such as none."
        )
    if stage.hydra:
        _check_app(stage)
    if not stage.from_folder:
        _check_command(f"{place}.cmd", given.get("cmd"))
    return stage


def _check_app(stage: StageSpec) -> None:
    if stage.arg_format is not None:
        raise UsageError(f"{stage.place}.arg_format: with hydra: true, args are Hydra's overrides. Take it out.")
    for name in stage.args:
        if name.startswith("-"):
            raise UsageError(f"{stage.place}.args.{name}: args are the app's overrides. A flag goes in cmd.")
    named = [*stage.args, *(word.partition("=")[0] for word in stage.cmd[1:] if "=" in word)]
    for name in [*(n for n in named if is_replaced(n.lstrip("+~"))), *{"--multirun"}.intersection(stage.cmd)]:
        raise UsageError(
            f"{stage.place}: take out {name}. The sweep runs the app once for each trial, in the stage's own folder."
        )


def _check_command(place: str, cmd: Any) -> None:
    words = list(flattened(cmd))
    if not words or words[0] == "" or None in words:
        hint = " If you meant a stage that the sweep already has, check its name." * (cmd is None)
        raise unexpected(place, cmd, "a command such as [python, train.py], with no null in it", hint)
    program = word(words[0])
    if re.match(r"\w+=", program):
        raise unexpected(place, cmd, "a program first", " No shell runs it, so put variables in `env`.")
    if " " in program and "/" not in program.split()[0] and not shutil.which(program):
        raise unexpected(place, cmd, "one word in each item of the list", " Put commas between the words.")
