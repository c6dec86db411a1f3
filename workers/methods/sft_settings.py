"""The settings of `sft`."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from workers.methods.epoch_settings import EpochSettings
from workers.models.tuning import USUAL_LORA, USUAL_RANK, LoraOptions, Tuning, why_not_quantizable
from workers.stage.settings import ADDED
from workers.training.settings import Schedule


class SftSettings(EpochSettings):
    stage: ClassVar[str] = "sft"

    learning_rate: PositiveFloat = 2e-4
    """The peak learning rate of AdamW."""
    schedule: Schedule = "linear"
    """How the learning rate falls after the warm-up. wsd is constant, and then falls linearly over decay_ratio."""
    epochs: NonNegativeFloat = 1
    """Passes over the data, whole or not. With 0 the adapter changes nothing, and RL starts from the base model."""
    lora_rank: PositiveInt = USUAL_RANK
    """The rank of the LoRA adapter, which RL goes on training."""
    lora_alpha: PositiveInt = 32
    """The adapter's output is scaled by lora_alpha / lora_rank."""
    tuning: Annotated[Tuning, ADDED] = "lora"
    """What is trained: an adapter, an adapter on 4-bit weights, or all weights. Later stages go on in the same way."""
    lora_targets: Annotated[list[str] | None, Field(min_length=1), ADDED] = None
    """The names of the layers that get an adapter, such as q_proj. Unset, every linear layer but the head."""
    lora_dropout: Annotated[float, Field(ge=0, lt=1), ADDED] = 0.0
    """The dropout of the adapter's inputs during SFT. Later stages use none."""
    lora_rslora: Annotated[bool, ADDED] = False
    """Scale the adapter by lora_alpha / sqrt(lora_rank), as rank-stabilised LoRA does."""
    lora_dora: Annotated[bool, ADDED] = False
    """Train each layer's magnitude apart from its direction, as DoRA does."""
    lora_embeddings: Annotated[bool, ADDED] = False
    """Also train the embeddings and the head, whole."""

    held_out: Path | None = None
    """The folder that has validation.jsonl. Unset, the corpus."""

    @property
    def lora_options(self) -> LoraOptions:
        targets = USUAL_LORA.targets if self.lora_targets in (None, [USUAL_LORA.targets]) else (*self.lora_targets,)
        return LoraOptions(targets, self.lora_rslora, self.lora_dora, self.lora_embeddings)

    def lora_settings_given(self) -> list[str]:
        fields = SftSettings.model_fields
        return [name for name in fields if name.startswith("lora_") and getattr(self, name) != fields[name].default]

    def tuning_note(self) -> str | None:
        """Which LoRA settings full tuning leaves unused. They are no errors, since `model.tuning` may be an axis."""
        if self.tuning == "full" and (unused := ", ".join(f"sft.{name}" for name in self.lora_settings_given())):
            return f"With model.tuning=full there is no adapter, so these have no effect: {unused}"
        return None

    @field_validator("lora_targets", mode="before")
    @classmethod
    def _one_is_a_list(cls, targets: object) -> object:
        return [targets] if isinstance(targets, str) else targets

    @model_validator(mode="after")
    def _tuning_is_possible(self) -> Self:
        if self.tuning == "qlora" and (why := why_not_quantizable()):
            raise ValueError(why)
        if self.tuning == "qlora" and self.shard:
            raise ValueError("4-bit weights cannot be sharded. Unset sft.shard, or set model.tuning=lora")
        return self
