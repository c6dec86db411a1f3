"""Whether a stage samples with the shared vLLM engine, and what part of a card each of the two asks for.

The thresholds are reasoned, not measured.
"""

import math
from dataclasses import dataclass

from workers.models.settings import ModelStageSettings
from workers.preflight.context import Context, Use
from workers.preflight.estimates import MemoryRequests, memory_requests, own_sampler
from workers.preflight.footprints import NoEstimateError, footprint_of, models_of
from workers.preflight.upstream import sampled_model_of
from workers.sampling.engine_memory import cache_bytes, least_bytes, wanted_bytes
from workers.sampling.service.settings import ServiceSettings
from workers.sampling.settings import EngineSettings, engine_rank, why_not_shared

SERVICE = "vllm"
"""The engine's name in conf/wiring.yaml."""
SHARED_SAMPLER = "vllm_server"

# Beside a stage that takes more than this of a card, no other would fit.
_NEARLY_ALL = 0.8
# Shares are rounded up when they are reserved.
_RESERVABLE = 0.98
# As much as a stage's own engine would take, so that a small card keeps room for training.
_MAX_ENGINE_SHARE = 0.4
# A stage goes down to this part of a comfortable size, if one more like it then fits the card.
_TRIMMED = 0.7
# With more cards in training for each engine, they would wait for the one that samples.
_CARDS_PER_ENGINE = 2


@dataclass(frozen=True)
class Engine:
    """A planned `workers.serve`."""

    settings: ServiceSettings
    use: Use


@dataclass(frozen=True)
class Demand:
    """Of the whole sweep."""

    rl_runs: int
    engines: int


def engine_bytes(engine: Engine, context: Context) -> int | None:
    """What the engine asks of a card. None leaves it to its `resources`."""
    if not (engine.use.asks_for_estimate and (card := context.card_bytes)):
        return None
    try:
        model = footprint_of(engine.settings.model, engine.use, context, engine.settings.gpu_dtype)
    except NoEstimateError:
        return None
    wanted = min(wanted_bytes(model, engine.settings), int(_MAX_ENGINE_SHARE * card))
    size = max(wanted, least_bytes(model, engine.settings))
    return size if size <= _NEARLY_ALL * card else None


def engine_share(engine: Engine, context: Context) -> float:
    size = engine_bytes(engine, context)
    return size / context.card_bytes if size and context.card_bytes else engine.use.share_of(context.card_bytes)


def stage_bytes(settings: ModelStageSettings, use: Use, context: Context, engine: Engine | None) -> int | None:
    """What a stage asks of a card, with the `engine` that it samples from. None leaves it to its `resources`."""
    if not (use.asks_for_estimate and (card := context.card_bytes)):
        return None
    try:
        models = models_of(settings, use, context)
    except NoEstimateError:
        return None
    sampler = SHARED_SAMPLER if engine else own_sampler(settings, models, card, 1.0)
    if sampler == "vllm":
        return None
    wanted = memory_requests(settings, models, sampler)
    if engine and (room := (_RESERVABLE - engine_share(engine, context)) * card) >= wanted.least:
        return min(int(room), _trimmed(wanted, room))
    return _trimmed(wanted, _RESERVABLE * card) if wanted.comfortable <= _NEARLY_ALL * card else None


def why_declined(
    settings: ModelStageSettings, use: Use, context: Context, engine: Engine, demand: Demand
) -> str | None:
    """Why a stage that samples, on a GPU or with sampler=vllm, does without the engine."""
    assert isinstance(settings, EngineSettings)
    if why := why_not_shared(settings, sampled_model_of(settings, use)) or _why_unsuited(
        settings, use, engine.settings
    ):
        return why
    if settings.device == "cpu":
        return None
    insists = engine.settings.use == "always"
    # A joined cluster's cards are not counted, and are taken to be many.
    busy_cards = min(context.cards or demand.rl_runs, demand.rl_runs)
    if busy_cards > _CARDS_PER_ENGINE * demand.engines and not insists:
        return "one GPU would sample for many that train. To use it anyway, set vllm.use=always"
    if not (context.card_bytes or insists):
        return "the size of the GPU is not known. Set cluster.gpu_memory"
    return _why_no_room(settings, use, context, engine, may_part=insists and context.cards != 1)


def _trimmed(wanted: MemoryRequests, room: float) -> int:
    smaller = int(room / math.ceil(room / wanted.comfortable))
    return smaller if smaller >= max(wanted.modest, _TRIMMED * wanted.comfortable) else wanted.comfortable


def _why_unsuited(settings: ModelStageSettings, use: Use, served: ServiceSettings) -> str | None:
    """The pipeline passes both the same values, unless a stage's `args` or `from` were changed."""
    for name in ("model", "device", "gpu_dtype"):
        if getattr(settings, name) != getattr(served, name):
            return f"the stage has another {name} than the engine"
    if settings.max_length > served.max_length:
        return "max_length exceeds the engine's"
    if sampled_model_of(settings, use).adapter.get("r", 0) > engine_rank(served.lora_rank):
        return "the LoRA rank exceeds the engine's"
    return None


def _why_no_room(
    settings: ModelStageSettings, use: Use, context: Context, engine: Engine, *, may_part: bool
) -> str | None:
    """`may_part`: the stage and the engine may have a card each."""
    card, taken = context.card_bytes, engine_share(engine, context)
    size = stage_bytes(settings, use, context, engine)
    fits = may_part or taken + (size / card if size and card else use.share_of(card)) <= 1
    try:
        models = models_of(settings, use, context)
    except NoEstimateError as why:
        return None if fits else f"GPU memory is not estimated, since {why}"
    if card and not cache_bytes(models.policy, engine.settings, round(taken * card)):
        return "the model does not fit the engine's part of the GPU"
    if fits:
        return None
    if not use.asks_for_estimate and use.share_of(card) == 1:
        return "the stage takes a whole GPU"
    return "it would not fit one GPU together with the stage" if card else "the size of the one GPU is not known"
