"""Rejection sampling: the starting model replies to SFT's problems, and its right replies become the SFT rows."""

from pydantic import PositiveFloat, PositiveInt, field_validator

from workers.envs.settings import EnvSettings
from workers.evaluation.settings import ScoringSettings
from workers.stage.command import main


class Settings(ScoringSettings):
    env: EnvSettings
    """How replies are scored, as JSON."""
    problems: PositiveInt | None = None
    """How many problems to try. Unset, all of SFT's."""
    samples: PositiveInt = 4
    """Replies to each problem."""
    temperature: PositiveFloat = 0.7
    """The temperature of the replies."""
    rows_per_problem: PositiveInt | None = None
    """Keep only so many of a problem's right replies, the best paid. Unset, all that differ."""
    min_reward: float | None = None
    """What a kept reply must earn. Unset, 1 for a reply that nothing judged, and over 0 for one that is right."""
    dry_run: bool = False
    """If no reply is right, give SFT other rows and say so, where the default is to fail."""

    @field_validator("env")
    @classmethod
    def _can_judge(cls, env: EnvSettings) -> EnvSettings:
        if env.reward is None:
            raise ValueError(
                "sft.demonstrations=own needs a reward to tell right replies, and the task has none. "
                "Set task.reward, or sft.demonstrations=given"
            )
        if plugin := env.plugin:
            raise ValueError(
                f"sft.demonstrations=own cannot serve the {plugin.name}, whose actions the starting model has yet to "
                "learn. Set sft.demonstrations=given"
            )
        return env


def run(settings: Settings) -> None:
    from workers.evaluation.evaluator import Evaluation
    from workers.evaluation.rejection_sampling import Acceptance, sample_demonstrations, sft_problems

    problems = sft_problems(settings.corpus)[: settings.problems][: settings.problem_cap]
    acceptance = Acceptance(settings.min_reward, settings.rows_per_problem, settings.dry_run)
    sample_demonstrations(settings, Evaluation(problems, settings.samples, settings.temperature), acceptance)


if __name__ == "__main__":
    main(Settings, run, __doc__)
