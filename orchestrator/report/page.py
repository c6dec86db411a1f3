"""From manifests and files to one page on disk, which holds its scripts and the charting library."""

import base64
import functools
import gc
import hashlib
import importlib.util
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, cast

import jinja2
from markupsafe import Markup

from orchestrator.errors import UsageError
from orchestrator.formatting import date
from orchestrator.records import Json, Manifest
from orchestrator.report.blocks import Block, Source, tone
from orchestrator.report.curves import curve_blocks
from orchestrator.report.files import file_source, read_file
from orchestrator.report.ranking import ranking_sections
from orchestrator.report.sweep import MOST_METRICS_BYTES, Sweep
from orchestrator.store.documents import replace_text
from orchestrator.store.layout import Root

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("state.js", "tables.js", "charts.js", "axes.js", "parallel.js", "timeline.js", "curves.js")
_SECTIONS = ("Ranking", "What mattered", "Evaluations", "Failures", "Curves", "Axes", "Before and after", "Timeline")
_MANIFEST_KEYS = {"commands", "trials", "stages"}
_MOST_HIGHLIGHTED = 5
_COLOURS = 10
_Part = tuple[str, list[Block]]
"""Blocks, under the name of their source where that needs saying."""


class Content(NamedTuple):
    """The part of a page that changes as its sweeps go on."""

    title: str
    html: str


def render(sources: list[Source], shared: dict[str, list[Block]]) -> Content:
    title = ", ".join(source.title for source in sources)
    sections, lit = dict(_sections(sources, shared)), _first_highlighted(sources)
    return Content(title, _rendered("content.html", title=title, sources=sources, sections=sections, lit=lit))


def page_of(content: Content, version: str | None = None) -> str:
    """With the content's `version`, the page asks its server for later ones."""
    names = [*_SCRIPTS, *(["follow.js"] if version else [])]
    scripts = [_plotly(), '{"use strict";\n' + "\n".join(map(_asset, names)) + "\nkeyParts();\nstart();}"]
    return _rendered(
        "page.html",
        title=content.title,
        content=Markup(content.html),
        version=version,
        written=date(time.time()),
        style=Markup(_asset("style.css")),
        scripts=map(Markup, scripts),
        # The browser runs these scripts and no other, and fetches nothing but a served page's content.
        script_hashes=Markup(" ".join(map(_hash, scripts))),
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["tone"] = tone
    return environment


def _rendered(template: str, **values: object) -> str:
    html = _environment().get_template(template).render(values)
    return html.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, and UTF-8 cannot.


def _sections(sources: list[Source], shared: dict[str, list[Block]]) -> Iterator[tuple[str, list[_Part]]]:
    """The title and the parts of each section that is not empty."""
    for title in dict.fromkeys((*_SECTIONS, *(title for source in sources for title in source.sections))):
        parts = [("", shared.get(title, []))]
        parts += [(source.title if sources[1:] else "", source.sections.get(title, [])) for source in sources]
        if parts := [(heading, blocks) for heading, blocks in parts if blocks]:
            yield title, parts


def _first_highlighted(sources: list[Source]) -> list[str]:
    """All runs if the colours suffice, or else the best few of each source."""
    if len(runs := [run for source in sources for run in source.runs]) <= _COLOURS:
        return runs
    most = max(1, min(_MOST_HIGHLIGHTED, _COLOURS // len(sources)))
    return [run for source in sources for run in source.runs[:most]]


def _asset(name: str) -> str:
    return (_TEMPLATES / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """Found without an import, which would cost more than all the rest."""
    spec = importlib.util.find_spec("plotly")
    if spec is None or spec.origin is None:
        raise UsageError("The report needs Plotly's JavaScript: pip install plotly")
    script = Path(spec.origin).with_name("package_data").joinpath("plotly.min.js").read_text(encoding="utf-8")
    return script.replace("</script", "<\\/script")


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def write_sweep_report(root: Root, manifest: Manifest) -> Path:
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


def write_report(subjects: list[Manifest | Path], output: Path) -> None:
    replace_text(output, page_of(content_of(subjects)))


@_collector_paused()
def content_of(subjects: list[Manifest | Path]) -> Content:
    """Each subject is a sweep's manifest or a file."""
    documents = [read_file(subject) if isinstance(subject, Path) else cast(Json, subject) for subject in subjects]
    sweep_count = sum(document.keys() >= _MANIFEST_KEYS for document in documents)
    sweeps, sources = list[Sweep](), list[Source]()
    for subject, document, title in zip(subjects, documents, _titles(subjects), strict=True):
        if isinstance(subject, Path) and not document.keys() >= _MANIFEST_KEYS:
            sources.append(file_source(document, subject, title))
            continue
        try:
            sweeps.append(Sweep(cast(Manifest, document), title, alone=len(subjects) == 1))
            sources.append(sweeps[-1].source(MOST_METRICS_BYTES // sweep_count))
            if isinstance(subject, Path):
                ranking_sections(sweeps[-1:])  # Here its faults can still be put down to the file.
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            if not isinstance(subject, Path):
                raise
            raise UsageError(f"{subject} is a sweep's status.json, but has been changed: {error!r}.") from None
    curves = curve_blocks([line for source in sources for line in source.lines], {sweep.metric_key for sweep in sweeps})
    return render(sources, {**ranking_sections(sweeps), "Curves": curves})


def _titles(subjects: list[Manifest | Path]) -> list[str]:
    """Names, with as many of their folders as it takes to tell them apart."""
    paths = [s.absolute() if isinstance(s, Path) else Path(s["root"], s["sweep"]) for s in subjects]

    def title(path: Path) -> str:
        others = [other.parts for other in paths if other is not path]
        depths = (n for n in range(1, len(path.parts)) if all(other[-n:] != path.parts[-n:] for other in others))
        return str(Path(*path.parts[-next(depths, len(path.parts)) :]))

    return list(map(title, paths))
