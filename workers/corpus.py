"""Cleans the bootstrapped rows and splits them into SFT rows, RL prompts, validation and a held-out test."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import PositiveInt, field_validator

from workers.data.labels import unread_preferences
from workers.data.preferences import hold_a_preference
from workers.data.problem import Problem
from workers.envs.tools.references import ToolReferences, check_descriptions
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import FORMAT_VERSION, result_if_any, write_json, write_jsonl, write_result
from workers.stage.settings import ADDED, Options

SPLITS = ("sft", "rl", "validation", "test")
SIZES = {
    "small": (128, 1024, 64, 128),
    "medium": (2048, 8192, 256, 512),
    "large": (32768, 131072, 1000, 2000),
    "all": (None, None, None, None),
}
_IN_A_REHEARSAL = "They are a rehearsal's: set task.rehearsal=support_pairs, or task.rehearsal=null for the task's own."
_IN_FILES = "Give more such rows, in the files that docs/reference/preferences.md shows, or set another training_mode."


class Settings(Options):
    data: Path
    """The folder of the bootstrap stage."""
    output_dir: Path
    system: str | None = None
    """The system message of every row that has none of its own."""
    tools: Annotated[ToolReferences, ADDED] = None
    """The task's tools, whose schemas every row is given, so that SFT is prompted as episodes are."""
    size: Literal["small", "medium", "large", "all"] = "all"
    """A profile of the most rows in each split."""
    sft_rows: PositiveInt | None = None
    """The most SFT rows, in place of the profile's."""
    rl_rows: PositiveInt | None = None
    """The most rows for RL or DPO, in place of the profile's."""
    validation_rows: PositiveInt | None = None
    """The most validation rows, in place of the profile's."""
    test_rows: PositiveInt | None = None
    """The most rows in the test split and in each named split, in place of the profile's."""
    disjoint: Annotated[bool, ADDED] = False
    """Give RL none of SFT's prompts. SFT then leaves it half of the training rows, or rl_rows if that is less."""
    preferences: Annotated[bool, ADDED] = False
    """The rows are for DPO or KTO: keep good and bad replies mixed, and refuse data that has no preference."""
    seed: int = 0
    """Seeds the shuffle, and so the splits."""

    @field_validator("tools")
    @classmethod
    def _are_described(cls, references: list[str] | None) -> list[str] | None:
        for reference in references or ():
            check_descriptions(reference)
        return references

    def sizes(self) -> dict[str, int | None]:
        return {
            name: getattr(self, f"{name}_rows") or size for name, size in zip(SPLITS, SIZES[self.size], strict=True)
        }


def run(settings: Settings) -> None:
    from workers.data.index import ProblemStore
    from workers.data.splitting import corpus_report, describe, split_rows
    from workers.envs.tools.rows import RowTools
    from workers.envs.tools.toolbox import load_toolbox

    tools = RowTools(load_toolbox(settings.tools)) if settings.tools else None
    bootstrapped = result_if_any(settings.data)
    if not (sources := bootstrapped.get("sources")):
        raise StageError(f"{settings.data} is not the folder of a finished bootstrap stage")
    store = ProblemStore([settings.data / source["file"] for source in sources], settings.system, settings.seed)
    partition = split_rows(store.index(), sources, settings.sizes(), settings.disjoint, settings.preferences)
    report = corpus_report(partition, sources, store)
    if settings.disjoint:
        report["disjoint"] = True
    print(describe(report))
    given = {source["split"] for source in sources}
    for split, rows in partition.splits.items():
        if "train" not in given and split not in given:
            continue  # Models are only measured, on the splits that the task names.
        # Plain text gives RL no prompts.
        if not len(rows) and split != "sft" and not (split == "rl" and len(partition.splits["sft"])):
            raise StageError(
                f"no rows are left for {'training' if split == 'rl' else split}. Training, validation and test each "
                "need prompts of their own: give each different files, or add rows."
            )
    alerts = list(unread_preferences(bootstrapped.get("sources", ()))) if settings.preferences else []
    for split, name in (("rl", "training"), ("validation", "validation")) if settings.preferences else ():
        if not hold_a_preference(store.read(partition.splits[split])):
            raise StageError(
                f"training_mode=preference needs pairs of a chosen and a rejected reply, or both good and bad replies, "
                f"and the {len(partition.splits[split]):,} {name} rows have neither. "
                + (_IN_A_REHEARSAL if bootstrapped.get("rehearsal") else " ".join(alerts) or _IN_FILES)
            )
    for split, rows in partition.splits.items():
        problems = store.problems(rows)
        if tools:
            problems = map(tools.offered, problems, (placed.id for placed in store.read(rows)))
        write_jsonl(settings.output_dir / f"{split}.jsonl", map(Problem.as_row, problems))
    if tools and tools.reworded:
        alerts.append(f"{len(tools.reworded):,} rows describe the tools in other words, and get those of task.tools")
    # Apart from the result, which changes with the test data.
    write_json(settings.output_dir / "training.json", {"schema_version": FORMAT_VERSION, "disjoint": settings.disjoint})
    for alert in alerts:
        print(f"ALERT: {alert}")
    write_result(settings.output_dir, dict(report) | ({"alerts": alerts} if alerts else {}))


if __name__ == "__main__":
    main(Settings, run, __doc__)
