"""Load a trained model and generate on a few held-out prompts."""

from pydantic import PositiveInt

from workers.evaluation.settings import GenerationSettings
from workers.models.artifact import find_trained
from workers.models.settings import TrainedModelSettings
from workers.stage.command import main


class Settings(TrainedModelSettings, GenerationSettings):
    prompts: PositiveInt = 8
    """How many validation prompts get a reply."""


def run(settings: Settings) -> None:
    from workers.evaluation.spot_check import check_replies

    check_replies(settings, find_trained(settings.adapter), settings.prompts)


if __name__ == "__main__":
    main(Settings, run, __doc__)
