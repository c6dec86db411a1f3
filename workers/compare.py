"""Decide the gates `improved` and `anti_hacking_passed`, from saved predictions on the validation split."""

from workers.evaluation.gates import GateSettings, decide_gates
from workers.stage.command import main


class Settings(GateSettings):
    pass


def run(settings: Settings) -> None:
    decide_gates(settings)


if __name__ == "__main__":
    main(Settings, run, __doc__)
