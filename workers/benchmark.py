"""Time the final model: first token, whole replies, throughput and memory."""

from pathlib import Path

from pydantic import PositiveInt

from workers.evaluation.settings import GenerationSettings
from workers.models.artifact import find_trained
from workers.stage.command import main


class Settings(GenerationSettings):
    adapter: Path
    """The folder of the rl or sft stage, or of a PEFT adapter."""
    prompts: PositiveInt = 16
    """How many validation prompts are timed, one by one and then as a batch."""


def run(settings: Settings) -> None:
    from workers.evaluation.inference import benchmark

    benchmark(settings, find_trained(settings.adapter), settings.prompts)


if __name__ == "__main__":
    main(Settings, run, __doc__)
