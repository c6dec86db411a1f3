"""What is set in each trial (combinations and cases), and what each is called."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import MOST_TRIALS, Override, dotted, is_sweep_wide
from orchestrator.plan.plan import Params
from orchestrator.plan.resolvers import slug
from orchestrator.plan.schema import Flag, entries, read, read_mapping

_MAX_ID_LENGTH = 120
_UNSAFE = re.compile(r"[^A-Za-z0-9._+-]+")


@dataclass(frozen=True)
class Case:
    place: str
    when: Config
    overrides: list[Override]
    skip: bool


def matches(value: Any, wanted: Any) -> bool:
    return bool(value == wanted or (isinstance(wanted, list) and value in wanted))


def combinations(axes: list[Override]) -> Iterator[Params]:
    for axis in axes:
        if axis.is_interval:
            raise UsageError(
                f"{axis.source}: a grid cannot cover an interval. List the values, use range(start, stop, step), "
                "or search it with sweep.search."
            )
    if math.prod(len(axis.values) for axis in axes) > MOST_TRIALS:
        raise UsageError(f"sweep.params: these axes make more than {MOST_TRIALS:,} trials, which is the limit.")
    keys = [axis.key for axis in axes]
    return (dict(zip(keys, values, strict=True)) for values in itertools.product(*(axis.values for axis in axes)))


def read_cases(cases: Any) -> list[Case]:
    if not isinstance(cases, list | None):
        raise UsageError("sweep.cases: expected a list, each entry with `when` and `set`.")
    return [_case(f"sweep.cases[{n}]", case) for n, case in enumerate(cases or [])]


def read_assignments(place: str, mapping: Any) -> list[Override]:
    mapping = read_mapping(place, mapping)
    overrides = [Override(k.lstrip("+"), (v,), place, adds=k.count("+")) for k, v in dotted(mapping)]
    for override in overrides:
        if is_sweep_wide(override.key):
            raise UsageError(f"{place}: {override.key} is one for the whole sweep, and cannot be set here.")
    return overrides


def _case(place: str, mapping: Any) -> Case:
    case = entries(read_mapping(place, mapping, ("when", "set", "skip")))
    skip = read(Flag, f"{place}.skip", case.get("skip", False))
    when = {override.key: override.value for override in read_assignments(f"{place}.when", case.get("when"))}
    if not when or ("set" in case) == skip:
        raise UsageError(f"{place}: a case has `when`, and either `set` or `skip: true`.")
    return Case(place, when, read_assignments(f"{place}.set", case.get("set")), skip)


def params_text(params: Mapping[str, Any]) -> str:
    return json.dumps(params, sort_keys=True)


def trial_ids(trials: list[tuple[Params, str | None]], earlier: Mapping[str, str]) -> list[str]:
    """Ids that are readable, safe as folders, and the same whatever other trials there are.

    Each trial is its axes' values and its `model.id`. `earlier` maps `params_text` to the ids of past launches.
    """
    plain = [_plain_id(params, model_id) for params, model_id in trials]
    owners: dict[str, str] = {}
    texts = [params_text(params) for params, _ in trials]
    for text, name in (*earlier.items(), *zip(texts, plain, strict=True)):
        owners.setdefault(name, text)
    return [name if owners[name] == text else f"{name}-{_hash(text)}" for text, name in zip(texts, plain, strict=True)]


def _plain_id(params: Params, model_id: str | None) -> str:
    model_axes = {"model", "model.id"}.intersection(params) if model_id and slug(model_id) else set()
    parts = [slug(model_id)] if model_axes else []
    parts += [f"{_UNSAFE.sub('-', name)}-{_label(value)}" for name, value in params.items() if name not in model_axes]
    name = "_".join(parts) or "default"
    return name if len(name) <= _MAX_ID_LENGTH else f"{name[:_MAX_ID_LENGTH]}-{_hash(params_text(params))}"


def _label(value: Any) -> str:
    """A value that loses characters could collide with one added later, so it carries a hash from the start."""
    text = value if isinstance(value, str) else json.dumps(value)
    if text and not _UNSAFE.search(text):
        return text
    return f"{_UNSAFE.sub('-', text)[:40].strip('-')}-{_hash(text)}".lstrip("-")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def trial_words(trial_id: str) -> str:
    """The end of an error message, which says in which trial it arose."""
    return "" if trial_id == "default" else f" (in trial {trial_id})"
