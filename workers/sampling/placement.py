"""Which sampler a stage gets, and how much of a GPU vLLM takes. `plan` asks too, so this imports no torch."""

from dataclasses import dataclass

from workers.sampling.settings import EngineSettings, has_vllm

# The rest of vLLM's memory is for activations and the cache.
_MOST_FOR_WEIGHTS = 0.7
# Under a budget this small, starting an engine would take longer than all the sampling.
_FEW_PROBLEMS, _FEW_STEPS = 16, 4


@dataclass(frozen=True)
class Placement:
    """Where the engine of one training process runs."""

    own_gpus: tuple[int, ...] = ()
    """Counted among the stage's GPUs. With none, it shares the trainer's."""
    share: float = 1.0
    """How much of the trainer's GPU is the stage's."""


SHARED = Placement()


def memory_share(settings: EngineSettings, placement: Placement) -> float:
    return settings.vllm_memory or (0.9 if placement.own_gpus else 0.4 * placement.share)


def sampler_name(
    settings: EngineSettings, device_type: str, placement: Placement = SHARED, weights_share: float = 0.0
) -> str:
    """`weights_share` is the part of the GPU's memory that one copy of the weights takes."""
    if settings.vllm_url:
        return "vllm_server"
    if settings.sampler != "auto":
        return settings.sampler
    suits = device_type == "cuda" and not why_not_vllm(settings, placement, weights_share)
    return "vllm" if placement.own_gpus or suits else "transformers"


def why_not_vllm(settings: EngineSettings, placement: Placement, weights_share: float) -> str | None:
    """Why `auto` would pass over vLLM on a GPU."""
    if not has_vllm():
        return "the vllm extra is not installed"
    if weights_share >= _MOST_FOR_WEIGHTS * memory_share(settings, placement):
        return "a second copy of the weights does not fit vllm_memory"
    problems, steps = getattr(settings, "problem_cap", None), getattr(settings, "step_cap", 1)
    if problems and steps and problems <= _FEW_PROBLEMS and steps <= _FEW_STEPS:
        return "the budget is too small to repay the start of vLLM"
    return None
