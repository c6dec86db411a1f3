"""Finds misspelt keys in a sweep file, which Hydra would accept as new settings."""

import difflib
from typing import Any

from orchestrator.errors import UsageError
from orchestrator.plan.assignment import dotted, lookup, mentions
from orchestrator.plan.composer import Composer, Config


def refuse_misspelt_keys(composer: Composer, config: Config) -> None:
    """A typo is a key that no other file has, that nothing reads, and that is close to a key beside it."""
    name = f"sweep/{composer.sweep}"
    others = [other for other_name, (other, _) in composer.files.loaded().items() if other_name != name]
    known = {part for other in others for key, _ in dotted(other) for part in key.split(".")}
    known |= {"defaults", "hydra", *composer.files.groups()}
    for key, _ in dotted(composer.files.load(name)[0]):
        parts = key.split(".")
        new = next((depth for depth, part in enumerate(parts) if part not in known), None)
        if new is None or parts[0] in ("stages", "sweep", "cluster", "hydra"):
            continue
        ancestors = [".".join(parts[:depth]) for depth in range(1, new + 1)]
        path = ".".join(parts[: new + 1])
        if mentions(config, path) or any(mentions(config, ancestor, or_below=False) for ancestor in ancestors):
            continue
        parent: Any = lookup(config, ancestors[-1]) if ancestors else {**config, "defaults": None}
        siblings = known.intersection(parent) if isinstance(parent, dict) else set()
        if matches := difflib.get_close_matches(parts[new], sorted(siblings), n=1, cutoff=0.75):
            suggestion = ".".join([*parts[:new], matches[0]])
            raise UsageError(f"{composer.files.describe(name)}: nothing reads {path!r}. Did you mean {suggestion}?")
