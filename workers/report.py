"""Write the Hugging Face model card of a sweep's best trial."""

from pathlib import Path

from workers.publishing.standings import read_standings
from workers.stage.command import main
from workers.stage.files import replacing, write_result
from workers.stage.settings import Options


class Settings(Options):
    trials: Path
    """The orchestrator's file of trials."""
    output_dir: Path
    title: str | None = None
    """The card's heading. Unset, the sweep's name."""
    license: str | None = None
    """The Hub's id of the model's licence, such as apache-2.0."""


def run(settings: Settings) -> None:
    from workers.publishing.card import model_card

    standings = read_standings(settings.trials)
    with replacing(settings.output_dir / "README.md") as file:
        file.write(model_card(standings, settings.title or standings.sweep, settings.license))
    print(f"Wrote the card of {standings.best['id']} to {settings.output_dir / 'README.md'}")
    write_result(settings.output_dir, {"trial": standings.best["id"]})


if __name__ == "__main__":
    main(Settings, run, __doc__)
