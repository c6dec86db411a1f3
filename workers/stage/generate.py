"""Writes conf/stage/ and the reference page of settings, from the settings classes and conf/wiring.yaml."""

import importlib
import json
import math
import pkgutil
import re
import types
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from workers.stage.settings import ADDED, UNKEYED, InConfig, Options

Yaml = dict[str, Any]
_NOTICE = "Written by `make generate`, from the settings classes and conf/wiring.yaml. Edit those."
_INTRODUCTION = """# Settings of the built-in stages

Set one in a sweep file, on the command line (`rl.learning_rate=1e-5`) or as an axis. Changing a **keyed** setting gives
the stage a new result. The others only change how it runs. A default such as `${evaluate.seed}` follows that setting.
Each stage's command takes the same settings as flags: `python -m workers.rl --help`.
"""
_TYPE_NAMES = {bool: "boolean", int: "integer", float: "number", str: "text", list: "list", dict: "mapping"}


@dataclass(frozen=True)
class Setting:
    """A key of the config, such as rl.eval.interval."""

    key: str
    type: str
    default: object
    help: str
    keyed: bool
    means_null: bool = False
    """Without its flag the stage gets null, and not some default."""


def generated_files(repository: Path) -> dict[Path, str]:
    wiring = yaml.safe_load((repository / "conf" / "wiring.yaml").read_text())
    files: dict[str, tuple[Yaml, list[Setting]]] = {}
    for kind in ("stages", "services"):
        for name, own in wiring[kind].items():
            config, settings = files.setdefault(f"stage/{own.get('file', name)}", ({}, []))
            config |= own.get("config", {})
            config.setdefault(kind, {})[name] = stage = _stage(name, wiring)
            settings += _section(name, stage, wiring)
    for file, sections in wiring["sections"].items():
        files[file] = _, settings = {}, []
        for key, own in sections.items():
            cls, given = pkgutil.resolve_name(own["class"]), own.get("section", {})
            for name in cls.model_fields:
                settings += (replace(s, **given.get(name, {})) for s in _settings(key, cls, name, own["keyed"]))
    texts = {f"conf/{name}.yaml": _config_file(*file, wiring["names"]) for name, file in files.items()}
    texts["docs/reference/settings.md"] = _reference([settings for _, settings in files.values() if settings])
    return {repository / path: text for path, text in texts.items()}


def _declared(name: str, wiring: Yaml) -> Yaml:
    """A service is written as a stage is."""
    own: Yaml = (wiring["stages"] | wiring["services"])[name]
    return own


def _settings_class(name: str, wiring: Yaml) -> type[Options]:
    cls: type[Options] = importlib.import_module(f"workers.{_declared(name, wiring).get('command', name)}").Settings
    return cls


def _stage(name: str, wiring: Yaml) -> Yaml:
    own, cls = dict(_declared(name, wiring)), _settings_class(name, wiring)
    for instruction in ("command", "follows", "own", "section", "file", "config"):
        own.pop(instruction, None)
    args = {arg: value.replace("STAGE", name) for arg, value in wiring["args"].items() if arg in cls.model_fields}
    args |= own.pop("args", {})
    stage: Yaml = {
        "enabled": True,
        "cmd": ["python", "-m", cls.__module__],
        "check": ["python", "-m", "workers.validate"],
        "version_covers": ["workers"],
    }
    if set(cls.model_fields) - set(args):
        stage["settings"] = f"${{{name}}}"
    unkeyed = [n for n, field in cls.model_fields.items() if UNKEYED in field.metadata]
    stage |= {"args": args | _added_groups(name, cls), "unkeyed": unkeyed}
    for fields in (*(fields for arg, fields in wiring["with_arg"].items() if arg in args), own):
        inputs = [*stage.get("inputs", ()), *fields.get("inputs", ())]
        stage |= fields | {"inputs": inputs, "resources": stage.get("resources", {}) | fields.get("resources", {})}
    return {field: value for field, value in stage.items() if value not in ([], {}, None)}


def _added_groups(name: str, cls: type[Options]) -> dict[str, str]:
    """An argument for each `ADDED` group, which passes no flag while the group is at its defaults."""
    groups = {}
    for field, declared in cls.model_fields.items():
        if ADDED in declared.metadata and isinstance(declared.default, Options):
            defaults = json.dumps(declared.default.model_dump(), separators=(",", ":")).replace('"', "")
            groups[field] = f"${{if:${{eq:${{{name}.{field}}},{defaults}}},null,${{{name}.{field}}}}}"
    return groups


def _section(name: str, stage: Yaml, wiring: Yaml) -> Iterator[Setting]:
    own, cls = _declared(name, wiring), _settings_class(name, wiring)
    given = own.get("section", {})
    wired = stage["args"].keys() - _added_groups(name, cls).keys()
    names = [n for n in cls.model_fields if n not in wired] if "settings" not in own else []
    if leader := own.get("follows"):
        shared = set(_settings_class(leader, wiring).model_fields).intersection(names) - set(own.get("own", ()))
        given = {n: {"default": f"${{{leader}.{n}}}"} for n in shared} | given
    for field in dict.fromkeys([*names, *own.get("section", ())]):
        # The stages name a service only in unkeyed arguments.
        keyed = name in wiring["stages"] and field not in stage.get("unkeyed", ())
        if "help" in given.get(field, ()):
            yield Setting(f"{name}.{field}", "text", keyed=keyed, **given[field])
        else:
            yield from (replace(setting, **given.get(field, {})) for setting in _settings(name, cls, field, keyed))


def _settings(
    section: str, cls: type[Options], name: str, keyed: bool, within: Options | None = None
) -> Iterator[Setting]:
    """A field's setting, or those of the group that it holds. `within` is the default of the group that it is in."""
    key, field = f"{section}.{name}", cls.model_fields[name]
    if field.is_required():
        raise SystemExit(f"{key} has no default. Give it one, or pass it in `args` in conf/wiring.yaml.")
    default = usual = field.get_default(call_default_factory=True) if within is None else getattr(within, name)
    for marker in field.metadata:
        if isinstance(marker, InConfig):
            default = marker.value
        elif marker is ADDED and not isinstance(default, Options):
            default = None
    if isinstance(default, Options):
        for member in type(default).model_fields:
            yield from _settings(key, type(default), member, keyed, default)
        return
    if not field.description:
        raise SystemExit(f"{key} has no help. Write a docstring under it in {cls.__module__}.")
    unset = f" Unset, {_flow(usual)}." if default is None and isinstance(usual, str | int | float) else ""
    text = " ".join(field.description.split()) + unset
    yield Setting(key, _type_name(field.annotation), default, text, keyed, means_null=usual is None)


def _type_name(annotation: Any) -> str:
    origin, members = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _type_name(members[0])
    if origin in (Union, types.UnionType):
        return " or ".join(_type_name(member) for member in members if member is not types.NoneType)
    if origin is Literal:
        return ", ".join(f"`{member}`" for member in members)
    if origin is list:
        return f"list of {_type_name(members[0])}"
    return _TYPE_NAMES.get(origin or annotation, "text")


def _flow(value: object) -> str:
    return yaml.safe_dump([value], default_flow_style=True, width=math.inf)[1:-2]


def _config_file(config: Yaml, settings: list[Setting], names: Yaml) -> str:
    config = dict(config)
    for setting in settings:
        *groups, name = setting.key.split(".")
        section = config
        for group in groups:
            section = section.setdefault(group, {})
        section[name] = setting.default
    # Each file holds the names that it reads, so that it works in any pipeline and beside any saved launch's files.
    while missing := set(re.findall(r"\$\{wiring\.(\w+)", repr(config))) - set(config.get("wiring", ())):
        config["wiring"] = {n: value for n, value in names.items() if n in missing or n in config.get("wiring", ())}
    # The planner refuses null for any other setting that has a default.
    if nullable := [setting.key for setting in settings if setting.means_null and setting.default is not None]:
        config["wiring"] = {**config.get("wiring", {}), "may_be_null": nullable}
    return f"# @package _global_\n# {_NOTICE}\n" + yaml.safe_dump(config, sort_keys=False, width=math.inf)


def _reference(sections: list[list[Setting]]) -> str:
    lines = [f"<!-- {_NOTICE} -->", _INTRODUCTION]
    for settings in sections:
        lines += [f"## {settings[0].key.partition('.')[0]}", "", "| setting | type | default | keyed | meaning |"]
        lines.append("| --- " * 5 + "|")
        for s in sorted(settings, key=lambda setting: not setting.keyed):
            default, keyed = _flow(s.default).strip("'"), "yes" if s.keyed else "no"
            lines.append(f"| `{s.key}` | {s.type} | `{default}` | {keyed} | {s.help} |")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    for path, text in generated_files(Path.cwd()).items():
        path.write_text(text)
