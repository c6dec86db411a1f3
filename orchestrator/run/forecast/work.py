"""Reads the file in which a stage says how much work it did, and scales its time to another amount."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, NonNegativeFloat, PositiveFloat

from orchestrator.run.preview_records import Span
from orchestrator.store.documents import read_document
from orchestrator.store.layout import ResultId, Root

_Three = tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat]


def _as_three(value: Any) -> Any:
    return (value, value, value) if isinstance(value, int | float) else value


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Part(_Strict):
    name: str = ""
    seconds: NonNegativeFloat
    done: PositiveFloat
    total: NonNegativeFloat | None = None
    uncapped: Annotated[_Three | None, BeforeValidator(_as_three)] = None
    grows: str | None = None

    def time(self, *, without_caps: bool, times: float) -> Span:
        """Of `times` the run's units."""
        total = self.done if self.total is None else self.total
        units = Span(*sorted(self.uncapped)) if without_caps and self.uncapped else Span.exactly(total)
        return units * (times * self.seconds / self.done)


class WorkFile(_Strict):
    schema_version: Literal[1] = 1
    caps: tuple[str, ...] = ()
    shortened: bool = False
    work: tuple[Part, ...] = ()

    def fixed_seconds(self, elapsed: float) -> float:
        """What no part accounts for, such as loading a model. Every run pays it once."""
        return max(0, elapsed - sum(part.seconds for part in self.work))


def read_work(root: Root, result: ResultId) -> WorkFile | None:
    """None if the stage wrote none. Raises ValueError for one that cannot be used."""
    if not (path := root.note(result, "work.json")).exists():
        return None
    if (document := read_document(path)) is None:
        raise ValueError("it is not a JSON object")
    return WorkFile.model_validate(document)
