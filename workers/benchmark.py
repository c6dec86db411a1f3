"""Time the final model: first token, whole replies, throughput and memory."""

from pydantic import PositiveInt

from workers.evaluation.settings import GenerationSettings
from workers.models.artifact import find_trained
from workers.models.settings import TrainedModelSettings
from workers.stage.command import main


class Settings(TrainedModelSettings, GenerationSettings):
    prompts: PositiveInt = 16
    """How many validation prompts are timed, one by one and then as a batch."""


def run(settings: Settings) -> None:
    from workers.evaluation.spot_check import benchmark

    benchmark(settings, find_trained(settings.adapter), settings.prompts)


if __name__ == "__main__":
    main(Settings, run, __doc__)
