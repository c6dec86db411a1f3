"""What a page is made of. Blocks hold plain text and numbers: only the templates make HTML."""

from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.store.documents import Json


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
class Charts:
    kind: str
    """The script that draws them."""
    charts: list[Json]


@dataclass
class Curves:
    data: Json


@dataclass
class Pairs:
    pairs: list[tuple[str, str]]


@dataclass
class Fold:
    title: str
    blocks: list["Block"]
    open: bool = False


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
    replies: list[Fact]


Block = Note | Table | Charts | Curves | Pairs | Fold | Failure | Sample
