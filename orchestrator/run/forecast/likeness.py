"""Which finished stages are like a planned one: those that agree with it in all that may decide its time."""

import re
from collections.abc import Collection, Mapping

from orchestrator.plan.stage import StageSpec
from orchestrator.records import Json
from orchestrator.run.keys.growing import split_length
from orchestrator.store.digests import digest_of

Traits = dict[str, object]
"""By the name that a user knows each under."""

_NUMBER = re.compile(r"-?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FOLLOWS = "what it follows"


def settings_of(spec: StageSpec, identity: Json) -> dict[str, list[str]]:
    """The words of each keyed argument, of a stage like `spec`."""
    args: dict[str, list[str]] = split_length(spec, identity, ())[1]["args"]
    return args


def traits_of(spec: StageSpec, identity: Json, caps: Collection[str], needs: Mapping[str, str]) -> Traits:
    """A whole number counts something and a word names something, so they decide the time. A rate or a seed does not.

    `needs` has each need's `lineage`. Code may have been edited, but other inputs must be the same.
    """
    left_out = {*caps, *spec.grows}
    settings = {name: words for name, words in settings_of(spec, identity).items() if name not in left_out}
    variables = {name: [value] for name, value in identity.get("env", {}).items()}
    traits: Traits = {name: _as_counted(name, words) for name, words in (variables | settings).items()}
    traits |= {path: digest for path, digest in identity.get("contents", {}).items() if not is_code(spec, path)}
    traits |= {"the command": identity.get("cmd"), "the version": identity.get("version")}
    return traits | {"a service": identity.get("services"), _FOLLOWS: dict(needs)}


def lineage(spec: StageSpec, traits: Traits) -> str:
    """What of a stage decides the time of those that follow it. For one that trains, no number does."""
    kept = {name: value for name, value in traits.items() if not (spec.grows and _is_number(value))}
    return digest_of(kept)


def differences(ours: Traits, theirs: Traits) -> list[str]:
    return [name for name in ours | theirs if ours.get(name) != theirs.get(name)]


def is_code(spec: StageSpec, path: str) -> bool:
    return path in spec.scripts or path.endswith(".py")


def _value(words: list[str]) -> str:
    return words[-1].rpartition("=")[2] if 0 < len(words) <= 2 else ""


def _as_counted(name: str, words: list[str]) -> list[str]:
    """Zero is kept, since it often switches some work off."""
    if not _NUMBER.fullmatch(value := _value(words)):
        return words
    is_fraction = not value.lstrip("-").isdecimal() and float(value) != 0
    return ["0.5"] if is_fraction or "seed" in re.split(r"[\W_]+", name.lower()) else words


def _is_number(trait: object) -> bool:
    return isinstance(trait, list) and bool(_NUMBER.fullmatch(_value(trait)))
