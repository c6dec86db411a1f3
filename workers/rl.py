"""Reinforcement learning with GRPO, from the SFT adapter."""

from workers.command import main
from workers.training.environments import load_environment, without_held_out
from workers.training.launch import data_parallel
from workers.training.rl_settings import RlSettings
from workers.training.run_record import recorded


class Settings(RlSettings):
    pass


def run(settings: Settings) -> None:
    with recorded(settings) as record:
        # Before the model, so that a mistake in them shows at once.
        training = [load_environment(name, own, settings) for name, own in settings.environments.items()]
        training = [without_held_out(environment, settings) for environment in training]

        from workers.training.reviews import load_exams

        exams = load_exams(settings)

        from workers.models.policy import load_policy
        from workers.training.fit import fit
        from workers.training.grpo import Grpo
        from workers.training.learner import Learner
        from workers.training.ranks import joined_ranks

        policy = load_policy(settings)
        policy.load_adapter(settings.adapter, trainable=True)
        with joined_ranks(policy.device) as ranks:
            method = Grpo(settings, policy, training, exams, ranks)
            learner = Learner(policy, ranks, settings.weight_decay, settings.max_grad_norm)
            known = {
                "base_model": policy.source.id,
                "lora_alpha": policy.adapter.peft_config["default"].lora_alpha,
                "seq_len": policy.max_length,
                "teacher": method.figures["teacher"],
                "sampler": method.figures["sampler"],
            }
            fit(learner, method, settings, on_start=lambda: record.start(known))


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.rl"), __doc__)
