"""Rejection sampling: the starting model replies to SFT's problems, and its right replies become the SFT rows."""

from workers.evaluation.settings import RejectionSamplingSettings
from workers.stage.command import main


class Settings(RejectionSamplingSettings):
    pass


def run(settings: Settings) -> None:
    from workers.evaluation.rejection_sampling import sample_demonstrations

    sample_demonstrations(settings)


if __name__ == "__main__":
    main(Settings, run, __doc__)
