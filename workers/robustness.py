"""Measure how much the final model loses when its prompts are perturbed."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from pydantic import Field, PositiveInt

from workers.data.problem import Problem, read_split
from workers.evaluation.figures import split_figures, truncation_note
from workers.evaluation.perturbations import Perturbation, perturbed
from workers.evaluation.predictions import (
    Row,
    leading_measure,
    paired_gain,
    predictions_path,
    read_evaluation,
    read_predictions,
)
from workers.evaluation.settings import CONDITIONS, ScoringSettings
from workers.evaluation.wording import figure, in_a_line
from workers.models.artifact import find_trained
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import write_jsonl

if TYPE_CHECKING:
    from workers.evaluation.examiner import Examiner


class Settings(ScoringSettings):
    adapter: Path
    """The folder of the rl or sft stage, or of a PEFT adapter."""
    evaluation: Path
    """The folder of that adapter's evaluation, whose replies to the clean prompts are reused."""
    problems: PositiveInt = 256
    """How many test problems are perturbed."""
    perturbations: list[Perturbation] = Field(default_factory=lambda: list(get_args(Perturbation)), min_length=1)
    """The ways in which each prompt is changed, one at a time."""


def run(settings: Settings) -> None:
    _refuse_other_evaluation(settings)
    problems = read_split(settings.corpus, "test")[: settings.problem_cap][: settings.problems]
    saved = {row["id"]: row for row in read_predictions(settings.evaluation, "test")}
    problems = [problem for problem in problems if problem.id in saved]
    if not problems:
        raise StageError(f"{settings.evaluation} has none of the test problems of {settings.corpus}.")
    clean = [saved[problem.id] for problem in problems]

    from workers.evaluation.examiner import examining

    with examining(settings, settings.adapter) as examiner:
        _measure(settings, examiner, problems, clean)


def _measure(settings: Settings, examiner: "Examiner", problems: list[Problem], clean: list[Row]) -> None:
    from workers.evaluation.examiner import Exam

    def changed(kind: Perturbation) -> list[Problem]:
        """A prompt that comes out as it was keeps its clean reply."""
        opening = examiner.env.start if examiner.env else lambda problem: problem.messages
        return [new for old in problems if opening(new := perturbed(old, kind, settings.seed)) != opening(old)]

    paths = {kind: predictions_path(settings.output_dir, "test", kind) for kind in settings.perturbations}
    fresh = examiner.give({path: Exam(changed(kind)) for kind, path in paths.items()})

    measure = leading_measure(clean)
    result: dict[str, Any] = {"measure": measure, "perturbations": list(paths), "clean": split_figures(clean)}
    print(f"clean: {in_a_line(result['clean'])}")
    for kind, path in paths.items():
        rows = list(({row["id"]: row for row in clean} | {row["id"]: row for row in fresh[path]}).values())
        examiner.refuse_unscored(rows)
        write_jsonl(path, rows)
        drop = paired_gain(rows, clean, measure)
        result[kind] = split_figures(rows) | {"note": truncation_note(rows, settings.reply_tokens)}
        result[kind] |= {"changed": len(fresh[path]), "drop": drop["gain"], "drop_interval": drop["interval"]}
        print(f"{kind}: drop {figure(result[kind], 'drop', signed=True)}, {in_a_line(result[kind])}")
    drops = [result[kind]["drop"] for kind in paths if result[kind]["drop"] is not None]
    examiner.finish(result | {"worst_drop": max(drops, default=None)})


def _refuse_other_evaluation(settings: Settings) -> None:
    theirs, ours = read_evaluation(settings.evaluation)["recipe"], settings.keyed_values()
    ours["adapter"] = find_trained(settings.adapter).digest
    for name in ("adapter", *CONDITIONS):
        if theirs[name] != ours[name]:
            raise StageError(
                f"the evaluation in {settings.evaluation} has another {name}, so a drop from it would mean nothing. "
                "Give both the same: launch the sweep again with these settings."
            )


if __name__ == "__main__":
    main(Settings, run, __doc__)
