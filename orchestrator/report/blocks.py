"""What a page is made of. Blocks hold plain text and numbers: only the templates make HTML."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.formatting import finite, number

ChartData = dict[str, object]
"""What a script of the page draws, as JSON."""

_TONES = {
    **dict.fromkeys(("ok", "completed"), "good"),
    **dict.fromkeys(("failed", "interrupted"), "bad"),
    **dict.fromkeys(("queued", "running", "cancelled", "stopped", "stopped early"), "warn"),
}
_VERDICTS = {True: ("passed", "good"), False: ("failed", "bad"), None: ("not measured", "")}


class Fact(NamedTuple):
    label: str
    value: str
    detail: str = ""
    tone: str = ""
    """`good`, `bad`, `warn` or none."""


class Cell(NamedTuple):
    text: str
    order: float | None = None
    """What it sorts by, if it is a number."""
    style: str = ""
    detail: str = ""
    bar: tuple[float, float, float] | None = None
    """The low end, the value and the high end, in percent of the column's range."""
    runs: list[str] | None = None
    """What its tick box highlights in the charts."""


@dataclass
class Table:
    columns: list[str]
    rows: list[list[Cell]]

    def __post_init__(self) -> None:
        """A column that is empty in every row is left out."""
        kept = [index for index in range(len(self.columns)) if any(row[index].text for row in self.rows)]
        self.columns = [self.columns[index] for index in kept]
        self.rows = [[row[index] for index in kept] for row in self.rows]
        self.numeric = {index for index in range(len(kept)) if any(row[index].style == "number" for row in self.rows)}


@dataclass
class Note:
    text: str
    tone: str = ""


@dataclass
class Findings:
    findings: list[tuple[str, str]]
    """Each verdict, with what it rests on."""


@dataclass
class Charts:
    kind: str
    """The script that draws them."""
    charts: list[ChartData]


@dataclass
class Curves:
    data: ChartData


@dataclass
class Pairs:
    pairs: list[tuple[str, str]]


@dataclass
class Fold:
    title: str
    blocks: list["Block"]
    open: bool = False
    key: str = ""
    """What a followed page knows it by, if its title changes as the sweep goes on."""


@dataclass
class Failure:
    title: str
    badge: str
    tone: str
    where: str = ""
    message: str | None = None
    advice: str | None = None
    details: list[str] = field(default_factory=list)


@dataclass
class Sample:
    context: str
    prompt: str
    answer: str
    replies: list[tuple[Fact, list[Fact]]]
    """Each with the steps of its episode, such as tool calls and their results."""


Block = Note | Findings | Table | Charts | Curves | Pairs | Fold | Failure | Sample


def number_cell(value: Any, written: str | None = None) -> Cell:
    return Cell("") if finite(value) is None else Cell(written or number(value), value, "number")


def tone(state: str) -> str:
    return _TONES.get(state.lower(), "")


def gate_fact(name: str, verdict: bool | None, *, required: bool = False, whose: str = "all trials") -> Fact:
    words, colour = _VERDICTS[verdict]
    detail = f"{'required gate' if required else 'gate'}, {whose}"
    return Fact(name, words, detail, colour or ("bad" if required else ""))


Series = tuple[list[float], list[float | None]]
"""Steps in rising order, and values. One None stands for each run of nulls."""


@dataclass
class Line:
    """The metrics of one stage or file."""

    name: str
    runs: list[str]
    stage: str
    """Empty for a file, whose curves join those of the same name from any stage."""
    series: dict[str, Series]
    unit: str = "step"
    is_parent: bool = False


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
