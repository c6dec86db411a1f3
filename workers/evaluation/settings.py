"""The settings that the stages which measure a model share."""

from pydantic import PositiveInt

from workers.envs.settings import EnvSettings
from workers.models.settings import ModelStageSettings, SamplingSettings


class EvaluationSettings(SamplingSettings, ModelStageSettings):
    env: EnvSettings = EnvSettings()
    """How replies are scored, as JSON. With no reward, the loss on the demonstrations is measured."""
    problem_cap: PositiveInt | None = None
    """The budget's limit on the problems of each split."""
