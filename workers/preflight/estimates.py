"""How much of a card a model stage needs, would use, and asks for. All sizes are in bytes."""

import math
from dataclasses import dataclass, replace

from workers.evaluation.settings import ScoringSettings
from workers.methods.rl.settings import RlSettings
from workers.models.memory import CONTEXT_BYTES, MAX_PREFILL_TOKENS, USABLE_SHARE, Footprint, available_bytes
from workers.models.settings import ModelStageSettings, SamplingSettings
from workers.models.tuning import USUAL_LORA
from workers.preflight.footprints import Models
from workers.sampling.settings import EngineSettings, Placement, memory_share, sampler_name
from workers.training.memory_need import held_bytes, least_training_bytes
from workers.training.settings import TrainingSettings

# A pass of so many tokens or replies keeps a GPU busy. A small model's takes more, up to so many bytes.
_BUSY_TOKENS, _BUSY_ROWS, _PASS_BYTES = 4096, 32, 8_000_000_000
_MAX_ASKED_ROWS = 256
_ASKED_UNIT = 100_000_000


@dataclass(frozen=True)
class Estimate:
    """Of one card."""

    minimum: int
    """For one sequence of `max_length` at a time, which is as far as a stage can back off."""
    peak: int
    """With the batches that are set, or that the stage would choose on this card."""
    vllm: int
    """The part of both that goes to an engine of the stage's own."""
    vllm_shortfall: int
    """By how much the weights exceed what that engine is given."""


@dataclass(frozen=True)
class MemoryRequests:
    """What a stage without an engine of its own might ask for. Batches that the user has set count as they are."""

    least: int
    """One sequence at a time."""
    modest: int
    """One sequence without gradient checkpointing, or a batch of replies that is just worth sampling."""
    comfortable: int


def samples_replies(settings: ModelStageSettings) -> bool:
    if isinstance(settings, ScoringSettings):
        return settings.env.reward is not None and not getattr(settings, "reuse", None)
    return isinstance(settings, SamplingSettings)


def own_sampler(settings: ModelStageSettings, models: Models, card: int | None, share: float) -> str | None:
    """What samples for a stage that does without the shared engine. None if nothing does."""
    if not samples_replies(settings):
        return None
    if isinstance(settings, EngineSettings) and (card or settings.sampler != "auto" or settings.vllm_url):
        model = models.sampled
        if card:
            training = least_training_bytes(models.policy, settings) if isinstance(settings, TrainingSettings) else 0
            model = replace(model, weights_share=_served_bytes(models.policy) / card, training_share=training / card)
        return sampler_name(settings, "cuda", _placement(settings, share), model)
    return "transformers"


def estimate(
    settings: ModelStageSettings, models: Models, sampler: str | None, card: int | None, share: float
) -> Estimate:
    """`share` of the `card` is the stage's. With no card known, batches that are not set are taken to be small."""
    model, vllm, shortfall = models.policy, 0, 0
    if isinstance(settings, EngineSettings) and sampler == "vllm" and card:
        placement = _placement(settings, share)
        given = int(memory_share(settings, placement) * card)
        vllm = 0 if placement.own_gpus else given
        shortfall = max(0, _served_bytes(model) - given * max(1, len(placement.own_gpus)))
    held = vllm + _held(settings, models, sampler)
    room = available_bytes(card * share, held) if card else 0

    length, least, most = settings.max_length, [0], [0]
    if isinstance(settings, TrainingSettings):
        asked = settings.gradient_checkpointing
        tokens, checkpointing = model.micro_batch(room, settings.longest_pass, settings.micro_batch_tokens, asked)
        least.append(model.training_pass(settings.longest_pass, asked is not False))
        most.append(model.training_pass(max(tokens, settings.longest_pass), checkpointing))
    elif sampler is None:
        least.append(model.scoring_pass(length))
        most.append(model.scoring_pass(max(length, settings.micro_batch_tokens or MAX_PREFILL_TOKENS)))
    if sampler == "transformers":
        least.append(model.sampling_pass(1, length, length))
        most.append(_sampling_pass(settings, model, model.sampled_rows(room, length)))
    minimum, peak = (sum(passes) if samples_while_training(settings) else max(passes) for passes in (least, most))
    minimum, peak = (int(CONTEXT_BYTES + held + size / USABLE_SHARE) for size in (minimum, max(minimum, peak)))
    return Estimate(minimum, peak, vllm, shortfall)


def memory_requests(settings: ModelStageSettings, models: Models, sampler: str | None) -> MemoryRequests:
    model, length = models.policy, settings.max_length
    frozen = replace(model, tuning="lora", lora=USUAL_LORA)

    def asked(tokens: int, checkpointing: bool, rows: int) -> int:
        # Scoring keeps no activations, so a frozen model's pass with checkpointing bounds it.
        scored = max(length, settings.micro_batch_tokens or min(tokens, MAX_PREFILL_TOKENS))
        size = max(each.training_pass(scored, True) for each in (frozen, models.teacher) if each)
        if isinstance(settings, TrainingSettings):
            if settings.gradient_checkpointing is not None:
                checkpointing = settings.gradient_checkpointing
            trained = max(settings.longest_pass, settings.micro_batch_tokens or tokens)
            size = max(size, model.training_pass(trained, checkpointing))
        if sampler == "transformers":
            size = max(size, _sampling_pass(settings, model, rows)) * (2 if samples_while_training(settings) else 1)
        # The trainer sets the optimizer's state aside from what is usable, before that state exists.
        slack = model.optimizer * (1 - USABLE_SHARE) if isinstance(settings, TrainingSettings) else 0
        total = CONTEXT_BYTES + _held(settings, models, sampler) + (size + slack) / USABLE_SHARE
        return math.ceil(total / _ASKED_UNIT) * _ASKED_UNIT

    tokens = MAX_PREFILL_TOKENS
    if isinstance(settings, TrainingSettings):
        tokens = max(
            _BUSY_TOKENS, model.micro_batch(_PASS_BYTES, length, None, bool(settings.gradient_checkpointing))[0]
        )
    rows = max(_BUSY_ROWS, min(_MAX_ASKED_ROWS, model.sampled_rows(_PASS_BYTES, length)))
    return MemoryRequests(asked(length, True, 1), asked(length, False, _BUSY_ROWS), asked(tokens, False, rows))


def _held(settings: ModelStageSettings, models: Models, sampler: str | None) -> int:
    policy = models.policy
    own = held_bytes(policy, settings) if isinstance(settings, TrainingSettings) else policy.weights
    concurrent = policy.trained_copy if sampler == "transformers" and samples_while_training(settings) else 0
    return own + concurrent + (models.teacher.weights if models.teacher else 0)


def _served_bytes(model: Footprint) -> int:
    """An engine holds the weights whole, and not quantized."""
    return model.parameters * model.itemsize


def _sampling_pass(settings: ModelStageSettings, model: Footprint, rows: int) -> int:
    """With `rows` replies at once, unless the settings say how many."""
    rows = getattr(settings, "sample_batch_size", None) or rows
    rows = min(rows, getattr(settings, "prompts", rows))  # Some stages write only a few replies.
    prefill = min(rows * settings.max_length, settings.micro_batch_tokens or MAX_PREFILL_TOKENS)
    return model.sampling_pass(rows, settings.max_length, prefill)


def samples_while_training(settings: ModelStageSettings) -> bool:
    return isinstance(settings, RlSettings) and settings.max_async_level > 0


def _placement(settings: ModelStageSettings, share: float) -> Placement:
    return Placement(settings.engine_gpus(0) if isinstance(settings, RlSettings) else (), share)
