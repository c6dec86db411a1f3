"""Measure a trained model on the held-out problems."""

from pathlib import Path

from workers.evaluation.predictions import copy_evaluation
from workers.evaluation.settings import EvaluationSettings
from workers.models.artifact import find_trained
from workers.models.settings import TrainedModelSettings
from workers.stage.command import main
from workers.stage.work import report_work


class Settings(TrainedModelSettings, EvaluationSettings):
    reuse: Path | None = None
    """An evaluation of this very model with these settings, which is copied instead of being made again."""


def run(settings: Settings) -> None:
    model = find_trained(settings.adapter)
    if settings.reuse:
        copy_evaluation(settings.reuse, settings.output_dir, settings.keyed_values() | {"adapter": model.digest})
        report_work()
        return

    from workers.evaluation.held_out import evaluate_held_out

    evaluate_held_out(settings, model)


if __name__ == "__main__":
    main(Settings, run, __doc__)
