"""Puts sections, scripts and the charting library into one file."""

import base64
import hashlib
import importlib.util
import time
from dataclasses import dataclass
from pathlib import Path

import jinja2
from markupsafe import Markup

from orchestrator.errors import UsageError
from orchestrator.report.blocks import Block
from orchestrator.report.source import Source
from orchestrator.report.words import date, tone

_TEMPLATES = Path(__file__).with_name("templates")
_SCRIPTS = ("tables.js", "charts.js", "axes.js", "timeline.js", "curves.js")
_SECTIONS = ("Ranking", "Evaluations", "Failures", "Curves", "Axes", "Before and after", "Timeline")
_ROWS_A_PAGE = 20
_MOST_LIT = 5
_COLOURS = 10


@dataclass
class Section:
    title: str
    parts: list[tuple[str, list[Block]]]
    """Under the name of their source, where that needs saying."""

    @property
    def anchor(self) -> str:
        return self.title.lower().replace(" ", "-")


def render(sources: list[Source], shared: dict[str, list[Block]]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.filters["tone"] = tone
    environment.globals["rows_a_page"] = _ROWS_A_PAGE
    scripts = [_plotly(), '{"use strict";\n' + "\n".join(map(_asset, _SCRIPTS)) + "}"]
    html = environment.get_template("page.html").render(
        title=", ".join(source.title for source in sources),
        sources=sources,
        sections=_sections(sources, shared),
        lit=_first_lit(sources),
        written=date(time.time()),
        style=Markup(_asset("style.css")),
        scripts=map(Markup, scripts),
        # The browser runs these scripts and no other, and fetches nothing.
        script_hashes=Markup(" ".join(map(_hash, scripts))),
    )
    return html.encode(errors="replace").decode()  # JSON can hold half of a surrogate pair, and UTF-8 cannot.


def _sections(sources: list[Source], shared: dict[str, list[Block]]) -> list[Section]:
    sections = []
    for title in dict.fromkeys((*_SECTIONS, *(title for source in sources for title in source.sections))):
        parts = [("", shared.get(title, []))]
        parts += [(source.title if sources[1:] else "", source.sections.get(title, [])) for source in sources]
        sections.append(Section(title, [part for part in parts if part[1]]))
    return [section for section in sections if section.parts]


def _first_lit(sources: list[Source]) -> list[str]:
    """All runs if the colours suffice, or else the best few of each source."""
    if len(runs := [run for source in sources for run in source.runs]) <= _COLOURS:
        return runs
    most = max(1, min(_MOST_LIT, _COLOURS // len(sources)))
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
