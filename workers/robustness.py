"""Measure how much the final model loses when its prompts are perturbed."""

from pathlib import Path
from typing import get_args

from pydantic import Field, PositiveInt

from workers.evaluation.settings import Perturbation, ScoringSettings
from workers.models.artifact import find_trained
from workers.models.settings import TrainedModelSettings
from workers.stage.command import main


class Settings(TrainedModelSettings, ScoringSettings):
    evaluation: Path
    """The folder of that model's evaluation, whose replies to the clean prompts are reused."""
    problems: PositiveInt = 256
    """How many test problems are perturbed."""
    perturbations: list[Perturbation] = Field(default_factory=lambda: list(get_args(Perturbation)), min_length=1)
    """The ways in which each prompt is changed, one at a time."""


def run(settings: Settings) -> None:
    from workers.evaluation.robustness import evaluate_robustness

    model = find_trained(settings.adapter)
    evaluate_robustness(settings, model, settings.evaluation, settings.problems, settings.perturbations)


if __name__ == "__main__":
    main(Settings, run, __doc__)
