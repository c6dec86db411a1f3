"""Names the settings that nothing reads, and what to type in their place."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import cached_property

from orchestrator.errors import UsageError
from orchestrator.plan.composer import Composer
from orchestrator.plan.config_files import BASE, ConfigFiles
from orchestrator.plan.overrides import Override, dotted, has, in_its_place, is_sweep_wide
from orchestrator.plan.plan import Trial
from orchestrator.plan.references import leaves, named_in, overlaps, read_keys

_MOST_NOTICES = 8


class Readers:
    """A setting counts as read if any trial, any stage (enabled or not) or any case reads it."""

    def __init__(
        self,
        composer: Composer,
        trials: list[Trial],
        conditions: Iterable[str],
        labels: Iterable[str],
        axes: Iterable[str],
    ) -> None:
        self._composer, self._files, self._config = composer, composer.files, trials[0].config
        self._labels, self._axes = set(labels), set(axes)
        self._keys = {*conditions, *read_keys(self._config)}
        self._unseen = trials[1:]

    def reads(self, key: str) -> bool:
        key = self._composer.routing.place(key)
        while not key.startswith("stages.") and not overlaps(key, self._keys):
            if not self._unseen:
                return False
            self._keys |= read_keys(self._unseen.pop().config)
        return True

    def review_overrides(self, overrides: Iterable[Override]) -> Iterator[str]:
        """Those of the command line, and axes. Raises, or yields a notice where the sweep is right all the same."""
        for override in overrides:
            if override.deletes or is_sweep_wide(override.key):
                continue
            if self._composer.chooses_group(override):
                if has(self._config, override.key) and not self.reads(override.key):
                    yield f"{override.source}: nothing reads {override.key}, so it changes no command."
                continue
            if override.key == "hydra/launcher" and override.values in (("ray",), ("basic",)):
                yield f"{override.source} is not needed: every sweep runs on Ray."
                continue
            keys = {key: None for value in override.values for key, _ in dotted({override.key: value})}
            for key in (key for key in keys if key not in self._labels and not self.reads(key)):
                is_axis = override.key in self._axes
                if self._is_foreign(key) or (not is_axis and not self._read_elsewhere(key)):
                    raise UsageError(self._complaint(override.source, key))
                if not is_axis or not self.reads("trial.id"):
                    yield self._complaint(override.source, key)

    def review_files(self, assignments: Iterable[Override]) -> list[str]:
        """A file may hold notes, or settings for another sweep, so most of what it sets only gets a notice."""
        given = [(o.source, o.key) for o in assignments if not self._composer.chooses_group(o)]
        notices = []
        for name in self._files.used:
            if self._files.is_shipped(name):
                continue
            config, place, package = self._files.loaded[name][0], self._files.describe(name), self._files.package(name)
            for key, _ in dotted(config):
                if key.startswith("hydra.") and not key.startswith("hydra.sweeper.params"):
                    notices.append(self._complaint(place, key))
                elif has(self._config, f"{package}{key}") and not overlaps(key, self._files.anchored(name)):
                    given.append((place, f"{package}{key}"))
            entries = config.get("defaults")
            for entry in entries if isinstance(entries, list) else ():
                for group, option in entry.items() if isinstance(entry, dict) else ():
                    if "hydra/" in str(group) and option not in ("ray", "basic"):
                        notices.append(self._complaint(place, group.split()[-1].lstrip("/")))
        for place, key in given:
            if key in self._labels or key in self._axes or self.reads(key) or self._read_elsewhere(key):
                continue
            if self._is_foreign(key) and (place.startswith("sweep") or not self._files.is_group(key.split(".")[0])):
                raise UsageError(self._complaint(place, key))
            if not self._is_shipped(key):
                notices.append(self._complaint(place, key))
        more = len(notices) - _MOST_NOTICES
        return notices[:_MOST_NOTICES] + [f"Nothing reads {more} more settings."] * (more > 0)

    def _is_shipped(self, key: str) -> bool:
        return any(
            f"{key}.".startswith(package := self._files.package(name))
            and (f"{key}." == package or has(config, key.removeprefix(package)))
            for name, (config, _) in self._files.loaded.items()
            if name != BASE and self._files.is_shipped(name)
        )

    def _is_foreign(self, key: str) -> bool:
        """Added to the built-in pipeline, or to Hydra, where it looks as if it had an effect."""
        section = key.replace("/", ".").partition(".")[0]
        if section == "hydra" or not self._files.built_in() or self._is_shipped(key):
            return section == "hydra"
        if key != section:
            return self._is_shipped(section)
        return any(has(self._config, f"{stage}.{key}") for stage in self._config["stages"])

    def _read_elsewhere(self, key: str) -> bool:
        return overlaps(key, self._named_by_other_options)

    @cached_property
    def _named_by_other_options(self) -> set[str]:
        """What the user's config groups read in the options that this launch has not chosen."""
        files, names = ConfigFiles({}), set[str]()
        for name in (f"{group}/{option}" for group in files.groups() for option in files.options(group)):
            with contextlib.suppress(UsageError):
                if name not in self._files.loaded and not files.is_shipped(name):
                    for key, value in leaves(files.load(name)[0]):
                        names.update(named_in(files.package(name) + key, str(value)))
        return names

    def _complaint(self, place: str, key: str) -> str:
        return f"{place}: nothing reads {key!r}.{in_its_place(self._config, key)}"
