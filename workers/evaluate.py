"""Measure the trained model on the held-out problems."""

from pathlib import Path

from workers.command import main
from workers.evaluation.settings import EvaluationSettings


class Settings(EvaluationSettings):
    adapter: Path
    """The folder of the rl or sft stage, or of a PEFT adapter."""


def run(settings: Settings) -> None:
    from workers.evaluation.held_out import measure_held_out

    measure_held_out(settings, settings.adapter)


if __name__ == "__main__":
    main(Settings, run, __doc__)
