"""Takes values as they come, and makes no block of what is not there."""

from typing import Any

from orchestrator.report.blocks import Block, Cell, Fact, Fold, Pairs, Table
from orchestrator.report.words import finite, flattened, text
from orchestrator.store.documents import Json


def table_of(columns: list[str], rows: list[list[Cell]]) -> list[Block]:
    return [Table(columns, rows)] if rows else []


def pairs_of(settings: Any) -> list[Block]:
    pairs = [(name, text(value)) for name, value in flattened(as_object(settings)) if value is not None]
    return [Pairs(pairs)] if pairs else []


def folded(title: str, blocks: list[Block], *, open: bool = False) -> list[Block]:
    return [Fold(title, blocks, open)] if blocks else []


def known(facts: list[Fact]) -> list[Fact]:
    return [fact for fact in facts if fact.value]


def as_number(value: Any) -> float | None:
    """Of a number in quotes too."""
    try:
        return finite(float(value) if isinstance(value, str) else value)
    except ValueError:
        return None


def as_text(value: Any) -> str:
    return "" if value is None else text(value)


def as_texts(value: Any) -> list[str]:
    return [text(item) for item in value] if isinstance(value, list) else []


def as_object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def as_objects(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
