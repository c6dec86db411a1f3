"""Gets a task's rows from its sources, and stores each source as problems."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from workers.data.generators import GeneratorName
from workers.data.records import SourceSummary
from workers.data.settings import Columns, Source, Sources, SplitName
from workers.data.sources import SourceReader, check_available
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import write_jsonl, write_result

REHEARSAL_ROWS = 32


class Settings(Columns):
    output_dir: Path
    rehearsal: GeneratorName | None = None
    """A generator that stands in for every source."""
    train: list[Source] = Field(default_factory=list, validate_default=True)
    """Files, globs, or JSON mappings with one of path, hub, generator and reasoning_gym."""
    validation: list[Source] = Field(default_factory=list)
    """Sources of validation rows. With none, the corpus carves them out of the training rows."""
    test: list[Source] = Field(default_factory=list)
    """Sources of test rows. With none, the corpus carves them out of the training rows."""
    splits: dict[SplitName, Sources] = Field(default_factory=dict)
    """Further held-out splits: a JSON mapping of names to sources."""
    skip_bad_rows: bool = False
    """Count and skip broken rows, where the default is to stop at the first."""
    seed: int = 0
    """Seeds the generators."""

    @field_validator("train", "validation", "test", "splits")
    @classmethod
    def _can_be_read(cls, given: list[Source] | dict[str, list[Source]], info: ValidationInfo) -> Any:
        if info.data.get("rehearsal") is not None:
            return given
        if info.field_name == "train" and not given:
            raise ValueError("the task has no training data. Give it some: task.train=train.csv")
        for source in chain(*given.values()) if isinstance(given, dict) else given:
            try:
                check_available(source)
            except StageError as error:
                raise ValueError(str(error)) from None
        return given

    def sources(self) -> dict[str, list[Source]]:
        given = {"train": self.train, "validation": self.validation, "test": self.test, **self.splits}
        if self.rehearsal is not None:
            return {split: [Source(generator=self.rehearsal, rows=REHEARSAL_ROWS)] for split in given}
        return given


def run(settings: Settings) -> None:
    alerts: list[str] = []
    stored = [
        _store(settings, split, source, f"{split}-{index}.jsonl", alerts)
        for split, sources in settings.sources().items()
        for index, source in enumerate(sources)
    ]
    rows = sum(source["rows"] for source in stored)
    result = {"rows": rows, "rehearsal": settings.rehearsal is not None, "sources": stored}
    write_result(settings.output_dir, result | ({"alerts": alerts} if alerts else {}))


def _store(settings: Settings, split: str, source: Source, file: str, alerts: list[str]) -> SourceSummary:
    reader = SourceReader(source, split, settings, settings.seed, settings.skip_bad_rows)
    rows = 0

    def lines() -> Iterator[object]:
        nonlocal rows
        for place, problem in reader:
            rows += 1
            yield {**problem.as_row(), "id": place}

    write_jsonl(settings.output_dir / file, lines())
    dropped = "".join(
        f"\n  {count:,} left out as {reason}, first at {reader.dropped.places[reason][0]}"
        for reason, count in reader.dropped.counts.items()
    )
    findings = reader.findings
    said = "".join(f"\n  {line}" for line in findings.describe())
    if not rows:
        raise StageError(f"{source.label} has no usable rows{dropped}{said}")
    print(f"{split}: {rows:,} rows from {source.label}{dropped}{said}")
    if reader.guesses_prompt and (long := findings.long_columns()):
        alerts.append(
            f"The model never sees the text in {', '.join(long)} of {source.label}. "
            "Say what belongs in the prompt with task.prompt, and in the reply with task.demonstration"
        )
        print(f"  {alerts[-1]}")
    summary: SourceSummary = {
        "split": split,
        "source": source.label,
        "revision": reader.revision,
        "weight": source.weight,
        "file": file,
        "rows": rows,
        "dropped": reader.dropped.counts,
        "dropped_at": reader.dropped.places,
    }
    if layouts := findings.layouts():
        summary |= {"layouts": layouts, "unused_columns": findings.unused_columns(), "notes": findings.notes()}
    return summary


if __name__ == "__main__":
    main(Settings, run, __doc__)
