"""Reinforcement learning with GRPO or rejection fine-tuning, from the SFT adapter or from --init."""

from pathlib import Path
from typing import Any

from pydantic import model_validator

from workers.methods.rl.alerts import RewardAlerts
from workers.methods.rl.environments import load_demonstrations, load_eval_tasks, load_training
from workers.methods.rl.functions import BUILT_IN
from workers.methods.rl.records import RunRecord
from workers.methods.rl.settings import RlSettings
from workers.methods.rl.teacher_context import check_template
from workers.models.artifact import find_trained
from workers.models.curves import keep_curves
from workers.stage.command import main
from workers.training.branching import Branch, BranchSettings
from workers.training.continuation import reopen
from workers.training.launch import data_parallel, is_main_process


class Settings(BranchSettings, RlSettings):
    @model_validator(mode="before")
    @classmethod
    def _init_is_the_adapter(cls, given: Any) -> Any:
        return {"adapter": given["init"]} | given if isinstance(given, dict) and given.get("init") else given


def run(settings: Settings) -> None:
    branch = Branch.of(settings.init, settings.model, optimizer=settings.init_optimizer) if settings.init else None
    adapter: Path | None = settings.adapter
    if branch:
        adapter = branch.first_weights(None if adapter == Path(settings.init or "") else adapter)
    if branch and is_main_process():
        print(f"Starting from {branch.init.name}", flush=True)
        branch.keep_curves(settings.output_dir)
    opening = settings.open_resources(settings.output_dir, writes_metrics=is_main_process())
    with RunRecord(settings) as record, opening as resources:
        if is_main_process():
            reopen(settings)  # Before anything that can fail, so that no failure leaves a shorter run's result behind.
        # Before the model, so that a mistake in them shows at once.
        training, tasks = load_training(settings, resources), load_eval_tasks(settings, resources)
        demonstrations, alerts = load_demonstrations(settings), RewardAlerts(settings, training)
        if settings.teacher_context:
            check_template(settings.teacher_context, [problem for each in training for problem in each.problems])
        for kind in BUILT_IN:
            settings.function(kind)

        from workers.methods.grpo import Grpo
        from workers.methods.rft import Rft
        from workers.methods.rl.reinforcement import Reinforcement
        from workers.models.policy import Policy
        from workers.training.fit import train
        from workers.training.ranks import Ranks
        from workers.training.start import Start

        objective = Grpo if settings.method == "grpo" else Rft

        def build(policy: Policy, ranks: Ranks) -> Reinforcement:
            if branch:
                branch.adopt(policy)
            return Reinforcement(
                settings, policy, ranks, objective, training, tasks, demonstrations, resources, record, alerts
            )

        start = Start.going_on_with(find_trained(adapter)) if adapter else Start()
        train(settings, start, build, branch.prepare if branch else None)
    if not branch:
        keep_curves([], settings.output_dir)  # It may have replaced a branch.


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.rl"), __doc__)
