"""Finds and reads the YAML files that a sweep is composed from."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

import chardet
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from orchestrator.errors import UsageError
from orchestrator.plan import search_path
from orchestrator.plan.hidden_urls import hidden_in_file
from orchestrator.plan.search_path import SHIPPED as SHIPPED
from orchestrator.plan.search_path import SUFFIXES as SUFFIXES
from orchestrator.plan.spellings import Spelling, spellings_in_file
from orchestrator.records import Json

Config = Json
"""A config as plain data, with its interpolations unresolved."""

BASE = "_base_"
"""Our config.yaml. The name keeps it apart from the config.yaml of a user's own Hydra project."""
_GENERATED = "Written by `make generate`"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")

MAX_BYTES = 1 << 20
MAX_NESTING = 32
MAX_VALUES = 100_000


class ConfigFiles:
    """Configs by name, such as `model/qwen2_5_3b`: first a saved launch's, then the user's, then the shipped ones."""

    def __init__(self, saved: Mapping[str, str]) -> None:
        self.used: dict[str, str] = {}
        """The text of each file read, for a rerun to start from."""
        self._saved = saved
        self.loaded: dict[str, tuple[Config, str]] = {}
        self._spellings: dict[str, list[Spelling]] = {}

    def exists(self, name: str) -> bool:
        return name in self._saved or self._find(name) is not None

    def is_group(self, name: str) -> bool:
        return bool(self.options(name)) or any(folder.is_dir() for folder in search_path.places(name))

    def options(self, group: str) -> list[str]:
        on_disk = set(search_path.options(group))
        return sorted(on_disk | {name.rpartition("/")[2] for name in self._saved if name.rpartition("/")[0] == group})

    def groups(self) -> list[str]:
        return search_path.groups()

    def load(self, name: str) -> tuple[Config, str]:
        """The config, unresolved, and its text."""
        if name not in self.loaded:
            path = None if name in self._saved else self._find(name)
            text = self._saved[name] if path is None else _read_text(path)
            self.loaded[name] = (_parse(text, self.describe(name)), text)
            # A built-in stage's file holds the version of its code, so the two are upgraded together.
            if path is None or not path.is_relative_to(SHIPPED / "conf" / "stage"):
                self.used[name] = text
        return self.loaded[name]

    def is_shipped(self, name: str) -> bool:
        path = self._find(name)
        return path is not None and path.is_relative_to(SHIPPED / "conf")

    def built_in(self) -> list[Config]:
        """The files read so far that declare the built-in stages and their settings."""
        return [config for name, (config, text) in self.loaded.items() if _GENERATED in text and self.is_shipped(name)]

    def package(self, name: str) -> str:
        """What Hydra usually puts before a file's keys, such as `model.`."""
        header = re.search(r"^#\s*@package\s+(\S+)", self.load(name)[1][:512], re.MULTILINE)
        package = header[1] if header and header[1] != "_group_" else name.rpartition("/")[0].replace("/", ".")
        return "" if name == BASE or name.startswith("sweep/") or package == "_global_" else f"{package}."

    def spellings(self, name: str) -> list[Spelling]:
        if name not in self._spellings:
            config, text = self.load(name)
            is_own = name != BASE and not self.is_shipped(name)
            self._spellings[name] = spellings_in_file(text, config, self.describe(name)) if is_own else []
        return self._spellings[name]

    def anchored(self, name: str) -> list[str]:
        """The top-level keys that hold a YAML anchor, and so may be there only to be copied."""
        text = self.load(name)[1]
        if "&" not in text or not isinstance(root := yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            return []
        starts = [token.start_mark.index for token in yaml.scan(text) if isinstance(token, yaml.AnchorToken)]
        return [k.value for k, v in root.value if any(k.start_mark.index <= at < v.end_mark.index for at in starts)]

    def edited_since_saved(self) -> list[str]:
        def is_edited(name: str) -> bool:
            try:
                return (path := self._find(name)) is not None and _read_text(path) != self._saved[name]
            except UsageError:
                return True

        return [self.describe(name) for name in self._saved if is_edited(name)]

    def describe(self, name: str) -> str:
        path = self._find(name)
        if path is None:
            return f"{name}.yaml"
        return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)

    def _find(self, name: str) -> Path | None:
        if name == BASE:
            return SHIPPED / "conf" / "config.yaml"
        for place in search_path.places(name):
            found = [path for suffix in SUFFIXES if (path := Path(f"{place}{suffix}")).is_file()]
            if len(found) > 1:
                raise UsageError(f"Both {found[0]} and {found[1].name} exist. Keep one of them.")
            if found:
                return found[0]
        return None


def _read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UsageError(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a config file.")
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    encoding = chardet.detect(data, max_bytes=MAX_BYTES, include_encodings=_ENCODINGS)["encoding"]
    try:
        return hidden_in_file(io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8").read())
    except UnicodeError:
        raise UsageError(f"{path} is not text in a known encoding. Save it as UTF-8.") from None


def _parse(text: str, where: str) -> Config:
    try:
        _refuse_oversized(text, where)
        config = OmegaConf.to_container(OmegaConf.load(io.StringIO(text)))
    except yaml.MarkedYAMLError as error:
        raise UsageError(_yaml_error(error, text, where)) from None
    except OmegaConfBaseException as error:
        raise UsageError(f"{where}: {error.full_key}: {str(error).splitlines()[0]}") from None
    except (yaml.YAMLError, OSError, RecursionError) as error:
        raise UsageError(f"{where} is not a YAML mapping: {str(error).splitlines()[0]}") from None
    if not isinstance(config, dict):
        raise UsageError(f"{where} must be a mapping of settings, not a list.")
    return {str(key): value for key, value in config.items()}


def _refuse_oversized(text: str, where: str) -> None:
    """Measured on the event stream, before aliases can multiply anything."""
    open_collections: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    values = 0
    for event in yaml.parse(text, Loader=yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchored[anchor] = values - before
        values += anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_NESTING:
            raise UsageError(f"{where} is nested more than {MAX_NESTING} levels deep, which is the limit.")
        if values > MAX_VALUES:
            raise UsageError(f"{where} expands to more than {MAX_VALUES:,} values, which is the limit.")


def _yaml_error(error: yaml.MarkedYAMLError, text: str, where: str) -> str:
    number = error.problem_mark.line if error.problem_mark else 0
    line = [*text.split("\n"), ""][number]
    hint = ""
    if "\t" in line:
        hint = " Indent with spaces, not tabs."
    elif "${" in line:
        hint = ' Inside [...] or {...}, put quotes around "${...}".'
    return f"{where}, line {number + 1}: {error.problem}.{hint}\n    {line.strip()[:200]}"
