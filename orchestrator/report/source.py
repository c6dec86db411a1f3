"""What one sweep or file brings to a page."""

from dataclasses import dataclass, field

from orchestrator.report.blocks import Block, Fact, Note
from orchestrator.report.curves import Line


@dataclass
class Source:
    title: str
    about: list[str]
    status: str = ""
    facts: list[Fact] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    sections: dict[str, list[Block]] = field(default_factory=dict)
    """Its own part of each section. The ranking, the axes and the curves are shared with the other sources."""
    lines: list[Line] = field(default_factory=list)
    runs: list[str] = field(default_factory=list)
    """The names under which charts highlight its trials, the best first."""
