"""Supervised fine-tuning of a new LoRA adapter on the corpus's demonstrations."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from workers.data.problem import read_split
from workers.stage.command import main
from workers.training.launch import data_parallel
from workers.training.settings import TrainingSettings


class Settings(TrainingSettings):
    learning_rate: PositiveFloat = 2e-4
    """The peak learning rate of AdamW."""
    schedule: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls after the warm-up."""
    epochs: NonNegativeFloat = 1
    """Passes over the data, whole or not. With 0 the adapter changes nothing, and RL starts from the base model."""
    batch_size: PositiveInt = 16
    """Rows in one update, over all GPUs."""
    lora_rank: PositiveInt = 16
    """The rank of the LoRA adapter, which RL goes on training."""
    lora_alpha: PositiveInt = 32
    """The adapter's output is scaled by lora_alpha / lora_rank."""


def run(settings: Settings) -> None:
    problems = read_split(settings.corpus, "sft")

    from workers.methods.sft import Supervised
    from workers.models.policy import Policy
    from workers.training.fit import train

    def build(policy: Policy, _: object) -> Supervised:
        policy.add_lora(settings.lora_rank, settings.lora_alpha, settings.seed)
        return Supervised(policy, problems, settings.epochs, settings.batch_size, settings.seed)

    train(settings, build)


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.sft"), __doc__)
