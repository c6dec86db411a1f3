"""Measure the untrained model and the trivial policies on the held-out problems."""

from workers.evaluation.settings import EvaluationSettings
from workers.stage.command import main


class Settings(EvaluationSettings):
    pass


def run(settings: Settings) -> None:
    from workers.evaluation.held_out import measure_held_out

    measure_held_out(settings, adapter=None)


if __name__ == "__main__":
    main(Settings, run, __doc__)
