"""Set the base model and each trained policy side by side, greedy and sampled, from their saved predictions."""

from workers.evaluation.comparison import write_ablations
from workers.evaluation.settings import ComparisonSettings
from workers.stage.command import main


class Settings(ComparisonSettings):
    pass


def run(settings: Settings) -> None:
    write_ablations(settings.policies(), settings.output_dir, sft_is_init=settings.sft_is_init)


if __name__ == "__main__":
    main(Settings, run, __doc__)
