"""Compute the starting model's log-probabilities of the preference rows, once for all the runs of dpo that share it."""

import time

from workers.methods.dpo.rows import TRAINING_SPLIT, read_problems, render, require_rows, uncapped_factor
from workers.methods.dpo.settings import PreferenceSettings
from workers.models.artifact import find_trained
from workers.stage.command import main
from workers.stage.work import Guess, Work, report_work


class Settings(PreferenceSettings):
    pass


def run(settings: Settings) -> None:
    problems = read_problems(settings)

    from workers.methods.dpo.reference import write_reference
    from workers.models.policy import load_policy, load_trained

    policy = load_trained(settings, find_trained(settings.adapter)) if settings.adapter else load_policy(settings)
    splits = [render(split, policy.renderer, settings.loss, policy.max_length) for split in problems]
    require_rows(splits[0], settings.loss, policy.max_length)
    started = time.monotonic()
    write_reference(policy, splits, settings.keyed_values(), settings.output_dir)
    more = uncapped_factor(settings, TRAINING_SPLIT, "validation")
    report_work([Work("rows", time.monotonic() - started, 1, Guess.exactly(more))])


if __name__ == "__main__":
    main(Settings, run, __doc__)
