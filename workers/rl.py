"""Reinforcement learning with GRPO or rejection fine-tuning, from the SFT adapter."""

import os

from workers.envs.registry import open_resources
from workers.methods.rl.environments import load_environment, without_held_out
from workers.methods.rl.run_record import recorded
from workers.methods.rl.settings import RlSettings
from workers.stage.command import main
from workers.training.launch import data_parallel


class Settings(RlSettings):
    pass


def run(settings: Settings) -> None:
    leads = os.environ.get("RANK", "0") == "0"
    opening = open_resources(settings.output_dir, settings.api, settings.max_cost_usd, writes_metrics=leads)
    with recorded(settings) as record, opening as resources:
        # Before the model, so that a mistake in them shows at once.
        training = [load_environment(name, own, settings, resources) for name, own in settings.environments.items()]
        training = [without_held_out(environment, settings) for environment in training]

        from workers.methods.rl.reviews import load_exams

        exams = load_exams(settings, resources)

        from workers.methods.rl.reinforcement import Reinforcement
        from workers.models.policy import load_policy
        from workers.training.fit import fit
        from workers.training.learner import Learner
        from workers.training.ranks import joined_ranks

        policy = load_policy(settings)
        policy.load_adapter(settings.adapter, trainable=True)
        with joined_ranks(policy.device) as ranks:
            method = Reinforcement(settings, policy, training, exams, ranks, resources)
            learner = Learner(
                policy, ranks, settings.weight_decay, settings.max_grad_norm, settings.gradient_checkpointing
            )
            known = {
                "base_model": policy.source.id,
                "lora_alpha": policy.adapter.peft_config["default"].lora_alpha,
                "max_steps": min(method.steps, settings.step_cap or method.steps),
                "seq_len": policy.max_length,
                "teacher": method.figures["teacher"],
                "sampler": method.figures["sampler"],
            }
            try:
                fit(learner, method, settings, on_start=lambda: record.start(known))
            finally:
                record.amend({"sampler": method.figures["sampler"]})  # vLLM may have failed to start.


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.rl"), __doc__)
