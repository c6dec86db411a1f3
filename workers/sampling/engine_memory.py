"""The GPU memory of the shared engine, in bytes. `plan` and the service both go by it, so it imports no torch."""

from dataclasses import replace

from workers.models.memory import CONTEXT_BYTES, MAX_PREFILL_TOKENS, Footprint
from workers.models.tuning import USUAL_LORA
from workers.sampling.service.settings import ServiceSettings
from workers.sampling.settings import MAX_REPLIES, engine_rank

# CUDA graphs, compiled kernels and attention's workspace.
_GRAPH_BYTES = 1_000_000_000
# Few replies reach max_length, and a group's share their prompt. Those that find no room wait.
_TYPICAL_TOKENS = 512
# With fewer than this, the engine is no faster than a stage's own sampler.
_FEWEST_REPLIES = 32
# vLLM hands out the cache in blocks, and keeps one back.
_SPARE_TOKENS = 256


def wanted_bytes(footprint: Footprint, settings: ServiceSettings) -> int:
    """What the engine takes with a cache for a full batch of typical replies."""
    return _bytes_for(footprint, settings, MAX_REPLIES)


def least_bytes(footprint: Footprint, settings: ServiceSettings) -> int:
    """Below this it is not worth starting."""
    return _bytes_for(footprint, settings, _FEWEST_REPLIES)


def cache_bytes(footprint: Footprint, settings: ServiceSettings, allowance: int) -> int:
    """What `allowance` leaves for the KV cache. 0 if that would not hold one reply of max_length."""
    left = allowance - _fixed_bytes(footprint, settings)
    return left if left >= _cache_for(footprint, settings, replies=1) else 0


def _bytes_for(footprint: Footprint, settings: ServiceSettings, replies: int) -> int:
    return _fixed_bytes(footprint, settings) + _cache_for(footprint, settings, replies)


def _cache_for(footprint: Footprint, settings: ServiceSettings, replies: int) -> int:
    tokens = max(settings.max_length, replies * min(settings.max_length, _TYPICAL_TOKENS)) + _SPARE_TOKENS
    base = _as_served(footprint)
    return tokens * base.layers * 2 * base.key_width * base.itemsize


def _fixed_bytes(footprint: Footprint, settings: ServiceSettings) -> int:
    base, args = _as_served(footprint), settings.args or {}
    # Footprint counts an adapter in fp32, and a slot holds it in 16 bits.
    slot = (replace(base, lora_rank=engine_rank(settings.lora_rank)).weights - base.weights) // 2
    # One step both reads prompts and draws tokens.
    drawing = base.sampling_pass(_count(args.get("max_num_seqs"), MAX_REPLIES), 0)
    reading = base.sampling_pass(0, 0, _count(args.get("max_num_batched_tokens"), MAX_PREFILL_TOKENS))
    return CONTEXT_BYTES + _GRAPH_BYTES + base.weights + settings.max_loras * slot + drawing + reading


def _as_served(footprint: Footprint) -> Footprint:
    """On a GPU the engine computes in 16 bits, whatever the stages do."""
    return replace(footprint, dtype="float16", lora_rank=0, tuning="lora", shards=1, lora=USUAL_LORA)


def _count(given: object, default: int) -> int:
    return given if isinstance(given, int) else default
