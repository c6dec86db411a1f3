"""Overrides in Hydra's grammar (`key=value`, `+key=value`, `~key`, `key=a,b`): parsed, and applied to a config."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, cast

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, IntervalSweep
from hydra.core.override_parser.types import Override as HydraOverride
from hydra.errors import HydraException

from orchestrator.errors import UsageError, near_match
from orchestrator.plan.apps.arguments import name_in, split_key, with_argument, without_argument
from orchestrator.plan.config_files import Config
from orchestrator.plan.references import leaves, overlaps, read_keys, section_of
from orchestrator.plan.slurm import SlurmSettings
from orchestrator.plan.spellings import Spelling, spellings_in_override
from orchestrator.plan.stage import RESOURCE_FIELDS, SERVICE_FIELDS, STAGE_FIELDS

MOST_TRIALS = 100_000
ABSENT: Any = object()
_FOR_HYDRAS = {
    "launcher": "Stages run on Ray: set cluster=slurm or cluster.address=HOST:PORT, and stages.NAME.resources.",
    "sweeper": "Write the axes as KEY=A,B or in sweep.params, and a search as sweep.search.method=tpe.",
    "dir": "To choose where the results go, write root=FOLDER.",
    "env_set": "Write stages.NAME.env.VARIABLE=VALUE.",
    "name": "Write sweep.name=NAME.",
}


@dataclass(frozen=True)
class Override:
    key: str
    values: tuple[Any, ...]
    """One value, unless this is an axis. For an interval, its two ends."""
    source: str
    """Where the user wrote it."""
    is_axis: bool = False
    adds: int = 0
    """How many `+` it has. Only a Hydra app tells one from two."""
    deletes: bool = False
    spacing: Literal["listed", "ordered", "linear", "log"] = "listed"
    """A range is ordered, and an interval linear or log."""
    spellings: tuple[Spelling, ...] = ()

    @property
    def value(self) -> Any:
        return self.values[0]

    @property
    def is_interval(self) -> bool:
        return self.spacing in ("linear", "log")


def is_sweep_wide(key: str) -> bool:
    return key.partition(".")[0] in ("sweep", "cluster", "root")


def parse_override(text: str, options: Callable[[str], list[str]], source: str | None = None) -> Override:
    """`options` lists a config group, for `glob(...)`."""
    source = source or text
    key, equals, value = text.partition("=")
    if not equals and not key.startswith("~"):
        raise UsageError(f"{text!r} is not an override. Write KEY=VALUE.")
    try:
        parsed = OverridesParser.create().parse_override(text)
    except HydraException as error:
        if not _is_plain_text(key, value):
            reason = str(error).splitlines()[0]
            raise UsageError(f"{source}: {reason}. To pass it as text, quote it: \"{key}='...'\"") from None
        return Override(key.lstrip("+"), (value,), source, adds=key.count("+"))
    if parsed.is_sweep_override() and _is_sentence(value):
        raise UsageError(
            f"{source}: this reads as several values, split at the commas. For one text, write \"{key}='...'\"; "
            "for an axis, leave out the spaces after the commas."
        )
    override = Override(
        f"{parsed.key_or_group}@{parsed.package}" if parsed.package else parsed.key_or_group,
        _sweep_values(parsed, options, source) if parsed.is_sweep_override() else (parsed.value(),),
        source,
        is_axis=parsed.is_sweep_override(),
        adds=2 if parsed.is_force_add() else int(parsed.is_add()),
        deletes=parsed.is_delete(),
    )
    if isinstance(sweep := parsed.value(), IntervalSweep):
        return replace(override, spacing="log" if "log" in sweep.tags else "linear")
    if parsed.is_range_sweep():
        return replace(override, spacing="ordered")
    values = [leaf for value in override.values for leaf in leaves(value, override.key)]
    return replace(override, spellings=spellings_in_override(text, values, source))


def _is_sentence(value: str) -> bool:
    has_words = any(" " in part.strip() for part in value.split(","))
    return ", " in value and has_words and not any(character in value for character in "[{('\"")


def _is_plain_text(key: str, value: str) -> bool:
    """Hydra rejects much ordinary text (accents, apostrophes, `=`) that can only have been meant as text."""
    looks_like_grammar = value.startswith(("[", "'", '"')) or (value.partition("(")[0].isidentifier() and "(" in value)
    return key.lstrip("+").replace(".", "_").replace("-", "_").isidentifier() and not looks_like_grammar


def _sweep_values(parsed: HydraOverride, options: Callable[[str], list[str]], source: str) -> tuple[Any, ...]:
    if isinstance(interval := parsed.value(), IntervalSweep):
        low, high = cast(float, interval.start), cast(float, interval.end)
        if not -math.inf < low < high < math.inf:
            raise UsageError(f"{source}: an interval goes from a number to a higher one.")
        if "log" in interval.tags and low <= 0:
            raise UsageError(f"{source}: an interval on a log scale must start above 0.")
        return low, high
    if isinstance(glob := parsed.value(), Glob):
        return tuple(glob.filter(options(parsed.key_or_group)))
    try:
        values = list(itertools.islice(parsed.sweep_iterator(), MOST_TRIALS + 1))
    except (ValueError, ArithmeticError, HydraException) as error:
        raise UsageError(f"{source}: {error}") from None
    if parsed.is_range_sweep():
        # range(0.1,0.5,0.1) would otherwise hold 0.30000000000000004, and not share with a listed 0.3.
        values = [float(f"{value:.12g}") if isinstance(value, float) else value for value in values]
    return tuple(HydraOverride._convert_value(value) for value in values)


def lookup(config: Any, key: str) -> Any:
    if found := split_key(config, key):
        args = config["stages"][found[0]].get("args")
        return ABSENT if (name := name_in(args, found[1])) is None else args[name]
    for part in key.split("."):
        if isinstance(config, list) and part.isdigit() and int(part) < len(config):
            config = config[int(part)]
        elif isinstance(config, dict) and part in config:
            config = config[part]
        else:
            return ABSENT
    return config


def has(config: Config, key: str) -> bool:
    return lookup(config, key) is not ABSENT


def dotted(mapping: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The leaves of nested mappings, under dotted keys."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from dotted(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def assigned(config: Config, override: Override) -> Config:
    """A config with the override applied. The original is untouched, and shares what did not change."""
    if found := split_key(config, override.key):
        if override.deletes:
            return without_argument(config, *found)
        return with_argument(config, found[0], "+" * override.adds + found[1], override.value)
    if package := override.key.partition("@")[2]:
        raise UsageError(f"{override.source}: nothing reads @{package}. Write that in the sweep file's defaults list.")
    parts = override.key.split(".")
    if override.key in ("sweep", "stages", "cluster") and not isinstance(override.value, dict):
        raise UsageError(f"{override.source}: {override.key} is a section, which cannot be removed or replaced.")

    def descend(node: Any, depth: int) -> Any:
        part, here = parts[depth], ".".join(parts[:depth])
        if isinstance(node, list) and part.isdigit() and int(part) < len(node):
            copy: Any = list(node)
            index: Any = int(part)
        elif isinstance(node, dict) or node is None:
            copy, index = dict(node or {}), part
            if part not in copy:
                _refuse_unknown(config, override, parts[: depth + 1], list(copy))
                copy[part] = None
        else:
            raise UsageError(f"{override.source}: {here} is {node!r}, which has no {part!r}.")
        if depth < len(parts) - 1:
            copy[index] = descend(copy[index], depth + 1)
        elif override.deletes:
            del copy[index]
        else:
            copy[index] = _merged(copy[index], override.value)
        return copy

    result: Config = descend(config, 0)
    return result


def mentions(config: Any, key: str, *, or_below: bool = True) -> bool:
    """Whether an interpolation reads the key."""
    end = r"[\s}.,\[]" if or_below else r"[\s},]"
    return re.search(rf"\$\{{\s*(\.*|oc\.select:\s*){re.escape(key)}{end}", repr(config)) is not None


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict) and new:
        return {**old, **{key: _merged(old.get(key), value) for key, value in new.items()}}
    return new


def _refuse_unknown(config: Config, override: Override, path: list[str], siblings: list[str]) -> None:
    match path:
        case ["stages", _, _]:
            siblings = list(STAGE_FIELDS)
        case ["services", _, _]:
            siblings = list(SERVICE_FIELDS)
        case ["stages" | "services", _, "resources", _]:
            siblings = list(RESOURCE_FIELDS)
        case ["stages" | "services", _, "env", _] | ["stages" | "services", _, "resources", "custom", _]:
            siblings = []
        case ["cluster", "slurm"] | ["cluster", "slurm", "options", _]:
            siblings = []
        case ["cluster", "slurm", _]:
            siblings = list(SlurmSettings.model_fields)
    documented = not siblings or path[-1] in siblings
    if override.deletes or not (documented or override.adds or mentions(config, override.key)):
        prefix = "".join(f"{part}." for part in path[:-1])
        hint = near_match(path[-1], siblings, list_all=False).replace("mean ", f"mean {prefix}")
        if not hint and (path[0] in ("sweep", "cluster") or (path[0] == "stages" and len(path) == 3)):
            hint = near_match(path[-1], siblings)
        elif not hint and not override.deletes and _could_be_added(config, override):
            hint = f" To add it, write +{override.key}."
        hint = hint or in_its_place(config, override.key)
        raise UsageError(f"{override.source}: there is no setting {'.'.join(path)!r}.{hint}")


def _could_be_added(config: Config, override: Override) -> bool:
    """Whether it would have an effect. A stage with a `check` knows its own settings, and they are all listed."""
    parent = override.key.rpartition(".")[0]
    if any(section_of(stage) == parent and stage.get("check") for stage in config["stages"].values()):
        return False
    read = read_keys(assigned(config, replace(override, adds=True)))
    is_axis = "," in override.source or override.source.startswith("sweep.params")
    return override.key.startswith("stages.") or overlaps(override.key, read) or (is_axis and "trial.id" in read)


def in_its_place(config: Config, key: str) -> str:
    """A sentence on what to type in place of a setting that nothing reads."""
    parts = re.split(r"[./]", key)
    if parts[0] == "hydra":
        hints = [_FOR_HYDRAS[part] for part in parts if part in _FOR_HYDRAS]
        return f" {hints[0]}" if hints else " Take it out: Hydra's own settings do not apply."
    parent, _, name = key.rpartition(".")
    stages = {label: stage for label, stage in config["stages"].items() if isinstance(stage, dict)}
    for label, stage in stages.items():
        if section_of(stage) == parent and has(stage, f"args.{name}"):
            return f" The stage takes it from stages.{label}.args.{name}, which is {stage['args'][name]}."
    read = {k for k in read_keys(config) if not k.startswith(("stages.", "wiring."))}
    known = [k for k, _ in dotted(config) if k != key and overlaps(k, read)]
    if same := [k for k in known if k.rpartition(".")[2] == name and not is_sweep_wide(k)]:
        return f" Did you mean {' or '.join(same[:4])}?"
    beside = [k for k in known if parent and k.rpartition(".")[0] == parent]
    names = [k.rpartition(".")[2] for k in beside] or [k for k in known if "." not in k]
    if hint := near_match(name, names, list_all=False):
        return hint.replace("mean ", f"mean {parent}." if beside else "mean ")
    if beside:
        return f" Take it out, or choose from: {', '.join(beside[:24])}{', ...' * (len(beside) > 24)}."
    return f' Take it out, or pass it to a stage: args: {{{name}: "${{{key}}}"}}.'
