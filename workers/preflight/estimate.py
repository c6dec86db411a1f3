"""A model stage's GPU memory: the model's footprint, under the stage's settings, beside its teacher and vLLM."""

from dataclasses import dataclass

from workers.methods.rl.settings import RlSettings
from workers.models.memory import CONTEXT_BYTES, MOST_PREFILL_TOKENS, USABLE_SHARE, Footprint, room_on
from workers.models.settings import ModelStageSettings, SamplingSettings
from workers.sampling.placement import Placement, memory_share, sampler_name
from workers.sampling.settings import EngineSettings
from workers.training.settings import TrainingSettings


@dataclass(frozen=True)
class Estimate:
    """In bytes, of one card."""

    least: int
    """For one sequence of `max_length` at a time, which is as far as a stage can back off."""
    most: int
    """With the batches that are set, or that the stage would choose on this card."""
    engine: int
    """vLLM's part of both."""
    engine_lacks: int
    """By how much the weights exceed what vLLM is given."""


def estimate(
    settings: ModelStageSettings, model: Footprint, teacher: Footprint | None, card: int | None, share: float
) -> Estimate:
    """`share` of the `card` is the stage's. With no card known, batches that are not set are taken to be small."""
    placement = Placement(tuple(range(_own_gpus(settings))), share)
    sampler, engine, lacks = "transformers", 0, 0
    if isinstance(settings, EngineSettings) and (card or settings.sampler != "auto" or settings.vllm_url):
        sampler = sampler_name(settings, "cuda", placement, model.weights / card if card else 0)
        if sampler == "vllm" and card:
            given = int(memory_share(settings, placement) * card)
            engine = 0 if placement.own_gpus else given
            lacks = max(0, model.weights - given * max(1, len(placement.own_gpus)))
    held = engine + model.weights + (teacher.weights if teacher else 0)
    held += model.optimizer if isinstance(settings, TrainingSettings) else 0
    room = room_on(card * share, held) if card else 0

    passes = [(0, 0)]
    if isinstance(settings, TrainingSettings):
        passes.append(_training(settings, model, room))
    if isinstance(settings, SamplingSettings) and sampler == "transformers":
        passes.append(_sampling(settings, model, room))
    at_once = isinstance(settings, RlSettings) and settings.max_async_level > 0
    least, most = (sum(sizes) if at_once else max(sizes) for sizes in zip(*passes, strict=True))
    least, most = (int(CONTEXT_BYTES + held + size / USABLE_SHARE) for size in (least, max(least, most)))
    return Estimate(least, most, engine, lacks)


def _own_gpus(settings: ModelStageSettings) -> int:
    return settings.vllm_gpus // settings.processes if isinstance(settings, RlSettings) else 0


def _training(settings: TrainingSettings, model: Footprint, room: int) -> tuple[int, int]:
    longest, asked = settings.max_length, settings.gradient_checkpointing
    tokens, checkpointing = model.micro_batch(room, longest, settings.micro_batch_tokens, asked)
    return model.training_pass(longest, asked is not False), model.training_pass(max(tokens, longest), checkpointing)


def _sampling(settings: SamplingSettings, model: Footprint, room: int) -> tuple[int, int]:
    assert isinstance(settings, ModelStageSettings)
    length = settings.max_length
    rows = settings.sample_batch_size or model.sampled_rows(room, length)
    rows = min(rows, getattr(settings, "prompts", rows))  # Some stages write only a few replies.
    prefill = min(rows * length, settings.micro_batch_tokens or MOST_PREFILL_TOKENS)
    return model.sampling_pass(1, length, length), model.sampling_pass(rows, length, prefill)
