"""A stage, as one trial's config describes it."""

import os
import re
import shutil
from dataclasses import dataclass
from typing import Any, get_args

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.argv import argument_words, word
from orchestrator.plan.fields import Fields, flattened
from orchestrator.plan.resources import Resources
from orchestrator.plan.symbols import Filler, as_written, filled, symbol, symbols_in
from orchestrator.records import Scope

STAGE_FIELDS = (
    *("cmd", "args", "settings", "arg_format", "env", "unkeyed", "needs", "inputs", "outputs", "version", "from"),
    *("enabled", "scope", "resources", "retries", "timeout", "idle_timeout", "grace", "metrics", "result", "check"),
)
DEFAULT_RESULT = symbol("out") + "/result.json"
DEFAULT_METRICS = symbol("out") + "/metrics.jsonl"
_DEFAULT_GRACE_SECONDS = 10.0


@dataclass(frozen=True)
class StageSpec:
    """Its texts may hold symbols, which are filled in at launch."""

    name: str
    cmd: tuple[str, ...]
    args: dict[str, Any]
    arg_format: str | None
    env: dict[str, str]
    unkeyed: tuple[str, ...]
    needs: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    version: str | None
    from_folder: str | None
    """The stage's `from`: a folder that is taken as its result, so that nothing runs."""
    scope: Scope
    resources: Resources
    retries: int
    timeout: float | None
    idle_timeout: float | None
    grace: float
    metrics: str
    result: str
    check: tuple[str, ...]
    scripts: tuple[str, ...] = ()
    """The code that `cmd` names, unless `version` stands in for it."""
    written_by_stages: tuple[str, ...] = ()
    """Outputs that overlap its inputs. They count through `needs`, not by content."""

    def argv(self, fill: Filler = as_written) -> list[str]:
        return [*filled(self.cmd, fill), *(w for name in self.args for w in self._words(name, fill))]

    def identity(self) -> dict[str, Any]:
        """The part of the key that the config decides."""
        if self.from_folder:
            return {"stage": self.name, "from": True}
        args = {name: words for name in self.args if name not in self.unkeyed and (words := self._words(name))}
        return {
            "stage": self.name,
            "cmd": filled(self.cmd),
            # Flags mean the same in any order, but positional values do not.
            "args": args if "{name}" in (self.arg_format or "{name}") else list(args.values()),
            "env": {name: filled(value) for name, value in self.env.items() if name not in self.unkeyed},
            "outputs": sorted(filled(self.outputs)),
            "version": self.version,
        }

    def symbols(self) -> set[tuple[str, str]]:
        return set(symbols_in([self.cmd, self.args, self.env, self.inputs, self.outputs, self.metrics, self.result]))

    def variables(self) -> set[str]:
        """Those of the launching environment that `env` passes on."""
        return {name.partition(",")[0] for kind, name in symbols_in(self.env) if kind == "oc.env"}

    def read_paths(self) -> tuple[str, ...]:
        """The paths whose content is in the key."""
        return (
            (self.from_folder,)
            if self.from_folder
            else tuple(p for p in (*self.scripts, *self.inputs) if "\0" not in p)
        )

    def _words(self, name: str, fill: Filler = as_written) -> list[str]:
        return argument_words(name, filled(self.args[name], fill), self.arg_format)


def parse_stage(name: str, mapping: dict[str, Any]) -> StageSpec:
    """`mapping` is resolved."""
    fields = Fields(f"stages.{name}", mapping, STAGE_FIELDS)
    if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII):
        raise UsageError(f"{fields.place}: a stage's name has up to 64 letters, digits, _ and -.")
    args = {**_arguments(fields, "settings"), **_arguments(fields, "args")}
    env = Fields(f"{fields.place}.env", fields.values.get("env"))
    for variable in env.values:
        if variable == "CUDA_VISIBLE_DEVICES":
            raise UsageError(f"{env.place}.{variable}: it is set from resources.gpus. Export it to limit the sweep.")
        if not variable or "=" in variable:
            raise UsageError(f"{env.place}: {variable!r} cannot be the name of a variable.")
    names = [*args, *(fields.values.get("env") or {})]
    for unkeyed in fields.texts("unkeyed"):
        if unkeyed not in names:
            raise UsageError(f"{fields.place}.unkeyed: {unkeyed!r} is not in args or env.{near_match(unkeyed, names)}")
    if "{value}" not in (fields.text("arg_format") or "{value}"):
        raise fields.error("arg_format", 'a template such as "{name}={value}"')
    for limit in ("timeout", "idle_timeout"):
        if fields.seconds(limit) == 0:
            raise fields.error(limit, "a time above 0, or null for no limit")
    grace, from_folder = fields.seconds("grace"), fields.text("from")
    return StageSpec(
        name=name,
        cmd=() if from_folder else _command(fields),
        args=args,
        arg_format=fields.text("arg_format"),
        env={variable: word(value) for variable, value in env.values.items()},
        unkeyed=fields.texts("unkeyed"),
        needs=fields.texts("needs"),
        inputs=tuple(map(_path, fields.texts("inputs"))),
        outputs=tuple(map(_path, fields.texts("outputs"))),
        version=fields.text("version"),
        from_folder=_path(from_folder) if from_folder else None,
        scope=fields.choice("scope", get_args(Scope)),
        resources=Resources.parse(f"{fields.place}.resources", fields.values.get("resources")),
        retries=fields.count("retries") or 0,
        timeout=fields.seconds("timeout"),
        idle_timeout=fields.seconds("idle_timeout"),
        grace=_DEFAULT_GRACE_SECONDS if grace is None else grace,
        metrics=fields.text("metrics") or DEFAULT_METRICS,
        result=fields.text("result") or DEFAULT_RESULT,
        check=tuple(word(value) for value in flattened(fields.values.get("check", []))),
    )


def _arguments(fields: Fields, name: str) -> dict[str, Any]:
    mapping = fields.values.get(name, {})
    if not isinstance(mapping, dict):
        raise fields.error(name, "a mapping of names to values", " Plain words go in cmd.")
    return {str(key): value for key, value in mapping.items()}


def _command(fields: Fields) -> tuple[str, ...]:
    words = list(flattened(fields.values.get("cmd", [])))
    if not words or words[0] == "" or None in words:
        raise fields.error("cmd", "a command such as [python, train.py], with no null in it")
    program = word(words[0])
    if re.match(r"\w+=", program):
        raise fields.error("cmd", "a program first", " No shell runs it, so put variables in `env`.")
    if " " in program and "/" not in program.split()[0] and not shutil.which(program):
        raise fields.error("cmd", "one word in each item of the list", " Put commas between the words.")
    return tuple(map(word, words))


def _path(text: str) -> str:
    return os.path.normpath(os.path.expanduser(text))  # noqa: PTH111 - a Path would not keep a glob's text
