"""The versions of the installed libraries that a result used."""

import contextlib
import functools
import sysconfig
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

Libraries = dict[str, dict[str, str]]
"""Versions by distribution, for each folder that they are installed in."""


def versions_of(packages: Iterable[Path]) -> Libraries:
    """`packages` are top-level packages and modules."""
    by_site: dict[Path, set[str]] = defaultdict(set)
    for package in packages:
        by_site[package.parent].add(package.name)
    found = {
        str(site): {name: version for name, version, info in _installed(site) if not names.isdisjoint(_provided(info))}
        for site, names in by_site.items()
    }
    return {site: versions for site, versions in found.items() if versions}


def changed_versions(used: Iterable[Libraries]) -> list[tuple[str, str, str]]:
    """Each library that has another version by now, with the old and the new one."""
    versions = {(site, name, version) for own in used for site in own for name, version in own[site].items()}
    present = {}
    for site in {site for site, _, _ in versions}:
        folder = Path(site if Path(site).is_dir() else sysconfig.get_path("purelib"))
        present[site] = {name: version for name, version, _ in _installed(folder)}
    return sorted({(name, old, new) for site, name, old in versions if (new := present[site].get(name, old)) != old})


def _installed(site: Path) -> Iterator[tuple[str, str, Path]]:
    """From folders' names, since reading every library's metadata would add half a second to a stage."""
    for info in site.glob("*-*.dist-info"):
        name, _, version = info.stem.partition("-")
        yield name.lower(), version, info


@functools.cache
def _provided(info: Path) -> frozenset[str]:
    name = info.stem.partition("-")[0].lower()
    with contextlib.suppress(OSError):
        if not (info.parent / name).is_dir():
            lines = (info / "RECORD").read_text(errors="replace").splitlines()
            return frozenset(line.partition(",")[0].partition("/")[0] for line in lines)
    return frozenset({name, f"{name}.py"})
