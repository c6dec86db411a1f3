"""Reinforcement learning with GRPO or rejection fine-tuning, from the SFT adapter."""

from workers.methods.rl.alerts import RewardAlerts
from workers.methods.rl.continuation import reopen_if_limit_raised
from workers.methods.rl.environments import load_eval_tasks, load_training
from workers.methods.rl.records import RunRecord
from workers.methods.rl.settings import RlSettings
from workers.stage.command import main
from workers.training.launch import data_parallel, is_main_process


class Settings(RlSettings):
    pass


def run(settings: Settings) -> None:
    opening = settings.open_resources(settings.output_dir, writes_metrics=is_main_process())
    with RunRecord(settings) as record, opening as resources:
        if is_main_process():
            reopen_if_limit_raised(settings, resources)
        # Before the model, so that a mistake in them shows at once.
        training, tasks = load_training(settings, resources), load_eval_tasks(settings, resources)
        alerts = RewardAlerts(settings, training)

        from workers.methods.grpo import Grpo
        from workers.methods.rft import Rft
        from workers.methods.rl.reinforcement import Reinforcement
        from workers.models.policy import Policy
        from workers.training.fit import train
        from workers.training.ranks import Ranks

        objective = Grpo if settings.method == "grpo" else Rft

        def build(policy: Policy, ranks: Ranks) -> Reinforcement:
            policy.load_adapter(settings.adapter, trainable=True)
            return Reinforcement(settings, policy, ranks, objective, training, tasks, resources, record, alerts)

        train(settings, build)


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.rl"), __doc__)
