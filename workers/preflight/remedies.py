"""The changes that would make a stage fit its card. Each is found by estimating the stage again with it."""

from collections.abc import Iterator
from dataclasses import replace

from workers.models.settings import ModelStageSettings
from workers.models.tuning import USUAL_RANK, Tuning
from workers.preflight.estimates import estimate, own_sampler
from workers.preflight.footprints import Models, as_placed
from workers.training.settings import TrainingSettings

_GPU_COUNTS = _NODE_COUNTS = (2, 4, 8)
_LENGTHS = [2**power for power in range(18, 7, -1)]
_LIGHTER: dict[Tuning, tuple[Tuning, ...]] = {"full": ("lora", "qlora"), "lora": ("qlora",), "qlora": ()}


def remedies(settings: ModelStageSettings, models: Models, card: int, share: float) -> Iterator[str]:
    """Changes to the config, as they would be typed. Any one of them makes the stage fit."""
    policy = models.policy

    def fits(tuning: Tuning = policy.tuning, on: float = share, **changes: object) -> bool:
        changed = settings.model_copy(update=changes)
        rank = USUAL_RANK if policy.tuning == "full" and tuning != "full" else policy.lora_rank
        footprint = as_placed(replace(policy, tuning=tuning, lora_rank=rank), changed, card)
        loaded = Models(footprint, models.teacher, replace(models.sampled, tuning=tuning))
        found = estimate(changed, loaded, own_sampler(changed, loaded, card, on), card, on)
        return found.minimum <= card * on and not found.vllm_shortfall

    if share < 1 and fits(on=1):
        yield "a whole card"
    elif isinstance(settings, TrainingSettings) and policy.tuning != "qlora":
        # vllm_gpus would have to grow in step.
        counts = () if getattr(settings, "vllm_gpus", 0) else _GPU_COUNTS
        more = [count for count in counts if count > settings.processes_per_node]
        larger = [{"gpus": count} for count in more]
        larger += [(larger[-1] if more else {}) | {"nodes": n} for n in _NODE_COUNTS if n > settings.nodes]
        stage = settings.stage
        if settings.processes > 1 and fits(shard=True):
            yield f"{stage}.shard=true"
        elif enough := next((each for each in larger if fits(policy.tuning, 1, shard=True, **each)), None):
            words = [f"stages.{stage}.resources.{name}={count}" for name, count in enough.items()]
            words += [] if fits(policy.tuning, 1, **enough) else [f"{stage}.shard=true"]
            yield f"{' '.join(words)}, which shards it"
    # A base model is never quantized.
    is_tuned = policy.tuning == "full" or policy.lora_rank
    if is_tuned and (lighter := next(filter(fits, _LIGHTER[policy.tuning]), None)):
        yield f"model.tuning={lighter}"
    if length := next((n for n in _LENGTHS if n < settings.max_length and fits(max_length=n)), None):
        yield f"max_length={length}"
