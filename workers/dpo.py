"""Preference optimisation, with DPO on pairs or KTO on single labels, from the SFT model or from --init."""

from workers.methods.dpo.rows import read_problems
from workers.methods.dpo.settings import DpoSettings
from workers.models.artifact import find_trained
from workers.models.curves import keep_curves
from workers.stage.command import main
from workers.training.branching import Branch, BranchSettings
from workers.training.continuation import reopen
from workers.training.launch import data_parallel, is_main_process


class Settings(BranchSettings, DpoSettings):
    pass


def run(settings: Settings) -> None:
    branch = Branch.of(settings.init, settings.model, optimizer=settings.init_optimizer) if settings.init else None
    first = branch.first_weights(settings.adapter) if branch else settings.adapter
    if is_main_process():
        reopen(settings)  # Before anything that can fail, so that no failure leaves a shorter run's result behind.
    if branch and is_main_process():
        print(f"Starting from {branch.init.name}", flush=True)
        branch.keep_curves(settings.output_dir)
    training, validation = read_problems(settings)

    from workers.methods.dpo.method import Preferences
    from workers.models.policy import Policy
    from workers.training.fit import train
    from workers.training.ranks import Ranks
    from workers.training.start import Start

    def build(policy: Policy, ranks: Ranks) -> Preferences:
        if branch:
            branch.adopt(policy)
        return Preferences(settings, policy, ranks, training, validation)

    start = Start.going_on_with(find_trained(first)) if first else Start()
    train(settings, start, build, branch.prepare if branch else None)
    if not branch:
        keep_curves([], settings.output_dir)  # It may have replaced a branch.


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.dpo"), __doc__)
