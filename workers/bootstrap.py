"""Gets a task's rows from its sources, and stores each source as problems."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from workers.data.generators import GeneratorName
from workers.data.records import SourceSummary
from workers.data.settings import Columns, Source, Sources, SplitName
from workers.data.sources import GENERATED_ROWS, SourceReader, check_available
from workers.envs.outside_sources import OutsideReader, within
from workers.envs.verifiers.settings import VerifiersOptions
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import write_jsonl, write_result
from workers.stage.settings import ADDED

REHEARSAL_ROWS = 32


class Settings(Columns):
    output_dir: Path
    rehearsal: GeneratorName | None = None
    """A generator that stands in for every source."""
    openenv: Annotated[bool, ADDED] = False
    """The task is played on an OpenEnv server. Its problems are seeds, unless training rows have their own."""
    verifiers: Annotated[VerifiersOptions | None, ADDED] = None
    """The task's verifiers environment, as JSON. Its tasks are the problems, unless a training source names others."""
    held_out_only: Annotated[bool, ADDED] = False
    """Nothing will be trained, so held-out rows are enough."""
    train: list[Source] = Field(default_factory=list, validate_default=True)
    """Files, globs, or JSON mappings with one of path, hub, generator, reasoning_gym, seeds and verifiers."""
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
        # A field that is absent here has been refused already.
        has_verifiers = info.data.get("verifiers", True) is not None
        does_without = info.data.get("openenv") or has_verifiers or info.data.get("held_out_only")
        if info.field_name == "train" and not (given or does_without):
            raise ValueError("the task has no training data. Give it some: task.train=train.csv")
        for source in chain(*given.values()) if isinstance(given, dict) else given:
            if source.seeds and not info.data.get("openenv"):
                raise ValueError("seeds are for an OpenEnv server. Set 'task.environment={openenv: URL}'")
            if source.verifiers and not has_verifiers:
                raise ValueError("a verifiers source needs 'task.environment={verifiers: owner/name}' to play it")
            try:
                check_available(source)
            except StageError as error:
                raise ValueError(str(error)) from None
            if source.verifiers and info.data.get("verifiers"):
                within(info.data["verifiers"], source)
        return given

    @model_validator(mode="after")
    def _columns_have_rows(self) -> Self:
        named = [name for name in Columns.model_fields if getattr(self, name)]
        own = (source.seeds or source.verifiers for source in chain(*self.sources().values()))
        if named and (self.openenv or self.verifiers) and all(own):
            raise ValueError(
                f"task.{named[0]} reads your rows, but the environment supplies all the problems. Unset it. "
                "For an instruction to the model, set task.system"
            )
        return self

    @model_validator(mode="after")
    def _has_rows_to_measure(self) -> Self:
        if self.held_out_only and not (self.train or self.validation or self.test or self.rehearsal):
            raise ValueError("the task has no data. Give it some: task.test=test.csv")
        return self

    def sources(self) -> dict[str, list[Source]]:
        given = {"train": self.train, "validation": self.validation, "test": self.test, **self.splits}
        if self.rehearsal is not None:
            return {split: [Source(generator=self.rehearsal, rows=REHEARSAL_ROWS)] for split in given}
        return given

    def supplied(self) -> dict[str, Source]:
        """The environment's own problems, for a task whose training rows have none that it can play."""
        if self.verifiers:
            return {"train": Source(verifiers=self.verifiers.model_dump(exclude_unset=True))}
        splits = [split for split in GENERATED_ROWS if split == "train" or not getattr(self, split)]
        return {split: Source(seeds=GENERATED_ROWS[split]) for split in splits}

    def reader(self, source: Source, split: str) -> SourceReader:
        if source.verifiers and self.verifiers:
            source = within(self.verifiers, source)
        given = (source, split, self, self.seed, self.skip_bad_rows)
        if self.rehearsal is None and (self.openenv or self.verifiers):
            return OutsideReader(*given, "openenv" if self.openenv else "verifiers")
        return SourceReader(*given)


def run(settings: Settings) -> None:
    alerts: list[str] = []
    stored: list[SourceSummary] = []
    playable = 0

    def store(split: str, source: Source) -> int:
        reader, index = settings.reader(source, split), sum(each["split"] == split for each in stored)
        stored.append(_store(reader, split, source, settings.output_dir / f"{split}-{index}.jsonl", alerts))
        return stored[-1]["rows"] - reader.sft_only

    for split, sources in settings.sources().items():
        counts = [store(split, source) for source in sources]
        playable += sum(counts) if split == "train" else 0
    if not playable and not settings.held_out_only:
        for split, source in settings.supplied().items():
            store(split, source)
    rows = sum(source["rows"] for source in stored)
    result = {"rows": rows, "rehearsal": settings.rehearsal is not None, "sources": stored}
    write_result(settings.output_dir, result | ({"alerts": alerts} if alerts else {}))


def _store(reader: SourceReader, split: str, source: Source, file: Path, alerts: list[str]) -> SourceSummary:
    rows = 0

    def lines() -> Iterator[object]:
        nonlocal rows
        for place, problem in reader:
            rows += 1
            yield {**problem.as_row(), "id": place, **reader.marks(problem)}

    write_jsonl(file, lines())
    dropped = "".join(
        f"\n  {count:,} left out as {reason}, first at {reader.dropped.places[reason][0]}"
        for reason, count in reader.dropped.counts.items()
    )
    findings = reader.findings
    if reader.sft_only:
        findings.about_files.append(
            f"{reader.sft_only:,} rows start no episode of the environment, and serve SFT alone"
        )
        alerts.append(
            f"the demonstrations of {source.label} are trained as written, without the instructions and tools that the "
            "environment adds to an episode. Compare them with a `conversation` in the predictions of `baselines`"
        )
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
        "file": file.name,
        "rows": rows,
        "dropped": reader.dropped.counts,
        "dropped_at": reader.dropped.places,
    }
    if layouts := findings.layouts():
        summary |= {"layouts": layouts, "unused_columns": findings.unused_columns(), "notes": findings.notes()}
    return summary


if __name__ == "__main__":
    main(Settings, run, __doc__)
