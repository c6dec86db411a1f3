"""Supervised fine-tuning of a new LoRA adapter on the corpus's demonstrations."""

from workers.data.problem import read_split
from workers.methods.sft_settings import SftSettings
from workers.stage.command import main
from workers.training.launch import data_parallel


class Settings(SftSettings):
    pass


def run(settings: Settings) -> None:
    problems = read_split(settings.corpus, "sft")

    from workers.methods.sft import Supervised
    from workers.models.policy import Policy
    from workers.training.fit import train
    from workers.training.ranks import Ranks

    def build(policy: Policy, ranks: Ranks) -> Supervised:
        policy.add_lora(settings.lora_rank, settings.lora_alpha, settings.seed)
        return Supervised(settings, policy, ranks, problems)

    train(settings, build)


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.sft"), __doc__)
