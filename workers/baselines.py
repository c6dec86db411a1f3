"""Measure the untrained model and the naive baselines on the held-out problems."""

from workers.evaluation.settings import EvaluationSettings
from workers.stage.command import main


class Settings(EvaluationSettings):
    pass


def run(settings: Settings) -> None:
    from workers.evaluation.held_out import evaluate_held_out

    evaluate_held_out(settings, model=None, is_baseline=True)


if __name__ == "__main__":
    main(Settings, run, __doc__)
