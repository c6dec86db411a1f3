"""From manifests and files to a page on disk."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.report.curves import curve_blocks
from orchestrator.report.files import file_source, read_file
from orchestrator.report.page import render
from orchestrator.report.ranking import ranking_sections
from orchestrator.report.source import Source
from orchestrator.report.sweep import MOST_METRICS_BYTES, Sweep
from orchestrator.store.documents import Json, replace_text
from orchestrator.store.layout import Root


def write_sweep_report(root: Root, manifest: Json) -> Path:
    path = root.sweep(manifest["sweep"]).report
    write_report([manifest], path)
    return path


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A page is a million small objects without cycles, which the collector would search again and again."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_collector_paused()
def write_report(subjects: list[Json | Path], output: Path) -> None:
    """Each subject is a sweep's manifest or a file."""
    documents = [read_file(subject) if isinstance(subject, Path) else subject for subject in subjects]
    titles, sweep_count = _titles(subjects), sum(map(_is_manifest, documents))
    sweeps, sources = list[Sweep](), list[Source]()
    for subject, document, title in zip(subjects, documents, titles, strict=True):
        if isinstance(subject, Path) and not _is_manifest(document):
            sources.append(file_source(document, subject, title))
            continue
        try:
            sweeps.append(Sweep(document, title, alone=len(subjects) == 1))
            sources.append(sweeps[-1].source(MOST_METRICS_BYTES // sweep_count))
            if isinstance(subject, Path):
                ranking_sections(sweeps[-1:])  # Here its faults can still be put down to the file.
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            if not isinstance(subject, Path):
                raise
            raise UsageError(f"{subject} is a sweep's status.json, but has been changed: {error!r}.") from None
    curves = curve_blocks([line for source in sources for line in source.lines], {sweep.figure for sweep in sweeps})
    replace_text(output, render(sources, {**ranking_sections(sweeps), "Curves": curves}))


def _is_manifest(document: Json) -> bool:
    return {"commands", "trials", "stages"} <= document.keys()


def _titles(subjects: list[Json | Path]) -> list[str]:
    """Names, with as many of their folders as it takes to tell them apart."""
    paths = [s.absolute() if isinstance(s, Path) else Path(s["root"], s["sweep"]) for s in subjects]

    def title(path: Path) -> str:
        others = [other.parts for other in paths if other is not path]
        depths = (n for n in range(1, len(path.parts)) if all(other[-n:] != path.parts[-n:] for other in others))
        return str(Path(*path.parts[-next(depths, len(path.parts)) :]))

    return list(map(title, paths))
