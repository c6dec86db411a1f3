"""A sweep's config as a person would look at it. No stage is built or checked, so an unfinished config shows too."""

import contextlib
import json
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from orchestrator.errors import UsageError, near_match, printable
from orchestrator.plan.checks import Hardware
from orchestrator.plan.composer import Composer
from orchestrator.plan.config_files import Config
from orchestrator.plan.overrides import ABSENT, Override, assigned, dotted, lookup, parse_override
from orchestrator.plan.planner import Planner
from orchestrator.plan.references import leaves, overlaps, reached
from orchestrator.plan.resolution import Resolved
from orchestrator.plan.secrets import refuse_secrets
from orchestrator.plan.symbols import filled
from orchestrator.redaction import redacted_json, secret_values

_VARIABLE = re.compile(r"\$\{\s*oc\.env:\s*['\"]?(\w*)")
_HOLDS_SECRETS = re.compile(r"(stages|services)\.[^.]+\.env(\.|$)|sweep\.notify(\.|$)")
_MOST_NAMED = 5


class Default(NamedTuple):
    """An entry of Hydra's defaults list."""

    name: str
    package: str
    parent: str
    file: str


class Inspection:
    """The config of the first trial. `has_gpus` is None for a cluster, which is not asked."""

    def __init__(self, planner: Planner, has_gpus: bool | None) -> None:
        planner.locate(lambda: bool(has_gpus), Hardware, {})
        self._composer, self._has_gpus = planner.composer, has_gpus
        self._params, self._overrides = planner.first_overrides()
        self._config = self._composer.with_overrides(self._overrides)

    def defaults(self) -> list[Default]:
        return [
            Default(name, package or "_global_", parent or "", self._composer.files.describe(name))
            for name, package, parent in self._composer.defaults_list(self._overrides)
        ]

    def as_yaml(self, key: str | None, *, resolve: bool) -> str:
        """Comments say which trial it is, and what could not be resolved."""
        files, key = self._composer.files, "" if key in (None, "_global_") else str(key)
        for name in files.used:
            refuse_secrets(f"{files.describe(name)}: ", files.loaded[name][0].items())
        config, unresolved = self._resolved() if resolve else (self._config, {})
        if (shown := lookup(config, key) if key else config) is ABSENT:
            keys = {name.rsplit(".", up)[0]: None for name, _ in dotted(config) for up in range(name.count(".") + 1)}
            raise UsageError(f"--package: there is no setting {key!r}.{near_match(key, keys, list_all=False)}")
        notes = [f"@package {key}"] if key else []
        if self._params:
            values = " ".join(f"{name}={_word(value)}" for name, value in self._params.items())
            notes.append(f"The first trial: {values}. To see another, give its values as overrides.")
        causes = list(dict.fromkeys(cause for name, cause in unresolved.items() if overlaps(name, [key])))
        notes += [f"Not resolved: {cause}" for cause in causes[:_MOST_NAMED]]
        if causes[_MOST_NAMED:]:
            notes.append(f"Not resolved: {len(causes) - _MOST_NAMED} more.")
        shown, notes = redacted_json([shown, notes], secret_values(also=self._secret_variables()))
        text = OmegaConf.to_yaml(shown) if isinstance(shown, dict | list) else _word(shown)
        return "".join(f"# {printable(note)}\n" for note in notes) + text

    def _resolved(self) -> tuple[Config, dict[str, str]]:
        """The resolved config, and why some keys are not. Secrets, and what only a launch knows, stay as written."""
        config, unresolved = dict(self._config), {}
        if config.get("device") == "auto" and self._has_gpus is not None:
            config["device"] = "cuda" if self._has_gpus else "cpu"
        resolved = Resolved(assigned(config, Override("trial.id", (r"\${trial.id}",), "trial", adds=True)))
        enabled = dict.fromkeys(config["stages"], True)
        with contextlib.suppress(UsageError, TypeError):
            enabled = resolved.enabled_stages()
        hidden = self._secret_places()

        def fill(node: Any, key: str) -> Any:
            if isinstance(node, dict):
                return {name: fill(value, f"{key}.{name}" if key else str(name)) for name, value in node.items()}
            if isinstance(node, list):
                return [fill(value, f"{key}.{number}") for number, value in enumerate(node)]
            if not isinstance(node, str) or "${" not in node:
                return node
            if hidden and any(overlaps(read, hidden) for read in reached(config, [key])):
                return node
            try:
                return filled(resolved.shown(key, enabled))
            except UsageError as error:
                unresolved[key] = str(error)
                return node

        return fill(config, ""), unresolved

    def _secret_places(self) -> dict[str, str]:
        """The settings that read a variable for an `env` or for `sweep.notify`, with their text."""
        settings = dict(leaves(self._config))
        read = reached(self._config, filter(_HOLDS_SECRETS.match, settings))
        return {k: v for k, v in settings.items() if isinstance(v, str) and _VARIABLE.search(v) and overlaps(k, read)}

    def _secret_variables(self) -> set[str]:
        return {name for text in self._secret_places().values() for name in _VARIABLE.findall(text)}


def setting_keys(sweep: str, overrides: list[str], saved_files: Mapping[str, str]) -> list[str]:
    """For completion, so an override that is not sound is passed over."""
    composer = Composer(sweep, saved_files)
    sound: list[Override] = []
    config = composer.with_overrides([])
    for text in overrides:
        with contextlib.suppress(UsageError):
            override = parse_override(text, composer.files.options)
            if override.values:
                config = composer.with_overrides([*sound, override])
                sound.append(override)
    return [key for key, _ in dotted(config) if not key.startswith("wiring.")]


def _word(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
