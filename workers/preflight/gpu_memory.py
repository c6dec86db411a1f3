"""What `plan` says of a model stage's GPU memory: its model's footprint, beside its teacher and vLLM."""

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from workers.methods.rl.settings import RlSettings
from workers.models.artifact import find_trained
from workers.models.memory import (
    CONTEXT_BYTES,
    MAX_PREFILL_TOKENS,
    USABLE_SHARE,
    Footprint,
    available_bytes,
    gpu_dtype_name,
)
from workers.models.settings import ModelStageSettings, SamplingSettings
from workers.preflight.configs import find_config
from workers.preflight.context import Gpu, Use
from workers.sampling.settings import EngineSettings, Placement, memory_share, sampler_name
from workers.stage.errors import StageError
from workers.training.settings import TrainingSettings

_DEFAULT_RANK = 16
_MIN_BF16_CAPABILITY = 8.0


@dataclass(frozen=True)
class Estimate:
    """In bytes, of one card."""

    minimum: int
    """For one sequence of `max_length` at a time, which is as far as a stage can back off."""
    peak: int
    """With the batches that are set, or that the stage would choose on this card."""
    vllm: int
    """vLLM's part of both."""
    vllm_shortfall: int
    """By how much the weights exceed what vLLM is given."""


class Findings(TypedDict, total=False):
    note: str
    warning: str
    refusal: str


class _NoEstimateError(Exception):
    """The footprint cannot be known yet. The message says why."""


def memory_findings(settings: ModelStageSettings, use: Use, gpus: Sequence[Gpu]) -> Findings:
    """A stage's estimate, with a warning if it cannot fit. It may get any of the cards, so the smallest counts."""
    has_bf16 = all((gpu.compute_capability or _MIN_BF16_CAPABILITY) >= _MIN_BF16_CAPABILITY for gpu in gpus)
    if settings.gpu_dtype == "bfloat16" and not has_bf16:
        return {"refusal": "gpu_dtype is bfloat16, which a card of this machine lacks. Leave it unset."}
    dtype_of = functools.partial(gpu_dtype_name, asked=settings.gpu_dtype, has_bf16=has_bf16)
    rank = getattr(settings, "lora_rank", None) or _rank(getattr(settings, "adapter", None), use)
    try:
        model = _footprint(settings.model, use, rank, dtype_of)
        teacher = _footprint(folder, use, 0, dtype_of) if (folder := getattr(settings, "teacher", None)) else None
    except _NoEstimateError as why:
        return {"note": f"GPU memory: not estimated, since {why}."}
    gpu = min((gpu for gpu in gpus if gpu.memory_bytes), key=lambda gpu: gpu.memory_bytes or 0, default=None)
    card, share = gpu.memory_bytes if gpu else None, min(1.0, use.gpus)
    found = _estimate(settings, model, teacher, card, share)
    note = f"GPU memory: at least {_gb(found.minimum)}"
    if not (gpu and card):
        more = f", and {_gb(found.peak)} with these batch sizes" if found.peak > 1.05 * found.minimum else ""
        return {"note": f"{note}{more}, besides any vLLM. The size of the card is not known."}
    part = int(card * share)
    offered = f"the {_gb(part)} of {'a' if share == 1 else f'{share:g} of a'} {gpu.name}"
    if found.minimum <= part:
        note += f", and up to {_gb(found.peak)} of {offered}"
    note += f", with {_gb(found.vllm)} for vLLM." if found.vllm else "."
    warning = _warning(found, part, offered, settings.max_length, has_teacher=teacher is not None)
    return {"note": note, "warning": warning} if warning else {"note": note}


def _warning(found: Estimate, part: int, offered: str, max_length: int, *, has_teacher: bool) -> str | None:
    if found.vllm_shortfall:
        return (
            f"the weights exceed vLLM's share of the GPU by {_gb(found.vllm_shortfall)}. "
            "Raise vllm_memory, or set sampler=transformers."
        )
    if found.minimum <= part:
        return None
    if found.minimum - found.vllm <= part:
        advice = "Lower vllm_memory, or set sampler=transformers"
    else:
        advice = f"Use a larger card, a smaller model{' or teacher' * has_teacher}, or a lower max_length"
    return (
        f"a sequence of {max_length} tokens needs about {_gb(found.minimum)} of GPU memory, over {offered}. {advice}."
    )


def _footprint(folder: Path, use: Use, rank: int, dtype_of: Callable[[str], str]) -> Footprint:
    name, revision = str(folder), None
    if (argv := _argv_of(folder, use)) is not None:
        if _flag(argv, "--miniature"):
            raise _NoEstimateError("the model is a miniature")
        if "workers.fetch" not in argv or not (fetched := _flag(argv, "--id")):
            raise _NoEstimateError("the model does not come from a built-in fetch stage")
        name, revision = fetched, _flag(argv, "--revision")
    config = find_config(name, revision)
    if config is None:
        raise _NoEstimateError(f"the config.json of {name} is not on this machine yet")
    if footprint := Footprint.from_config(config, rank, dtype_of(str(config.get("model_type")))):
        return footprint
    raise _NoEstimateError(f"{name} is not a dense decoder like Llama or Qwen")


def _rank(adapter: Path | None, use: Use) -> int:
    """An adapter's LoRA rank. For a planned stage's, that of the upstream stage which first adds it."""
    if adapter is None:
        return 0
    rank: object = None
    if (argv := _argv_of(adapter, use)) is None:
        with suppress(StageError, OSError, ValueError, TypeError):  # The stage itself will explain.
            rank = find_trained(adapter).adapter_config.get("r")
    elif (rank := _flag(argv, "--lora-rank")) is None and (earlier := _flag(argv, "--adapter")):
        return _rank(Path(earlier), use)
    return int(str(rank)) if str(rank).isdigit() else _DEFAULT_RANK


def _argv_of(folder: Path, use: Use) -> list[str] | None:
    """None for a folder that is no stage's. Empty for a stage whose command is not known."""
    stage = re.fullmatch(r"\$\{out:([\w-]+)\}", str(folder))
    return use.upstream.get(stage[1], []) if stage else None


def _flag(argv: list[str], name: str) -> str | None:
    return argv[argv.index(name) + 1] if name in argv[:-1] else None


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"


def _estimate(
    settings: ModelStageSettings, model: Footprint, teacher: Footprint | None, card: int | None, share: float
) -> Estimate:
    """`share` of the `card` is the stage's. With no card known, batches that are not set are taken to be small."""
    own_gpus = settings.vllm_gpus // settings.processes if isinstance(settings, RlSettings) else 0
    placement = Placement(tuple(range(own_gpus)), share)
    sampler, vllm, shortfall = "transformers", 0, 0
    if isinstance(settings, EngineSettings) and (card or settings.sampler != "auto" or settings.vllm_url):
        sampler = sampler_name(settings, "cuda", placement, model.weights / card if card else 0)
        if sampler == "vllm" and card:
            given = int(memory_share(settings, placement) * card)
            vllm = 0 if own_gpus else given
            shortfall = max(0, model.weights - given * max(1, own_gpus))
    held = vllm + model.weights + (teacher.weights if teacher else 0)
    held += model.optimizer if isinstance(settings, TrainingSettings) else 0
    room = available_bytes(card * share, held) if card else 0

    length, least, most = settings.max_length, [0], [0]
    if isinstance(settings, TrainingSettings):
        asked = settings.gradient_checkpointing
        tokens, checkpointing = model.micro_batch(room, length, settings.micro_batch_tokens, asked)
        least.append(model.training_pass(length, asked is not False))
        most.append(model.training_pass(max(tokens, length), checkpointing))
    if isinstance(settings, SamplingSettings) and sampler == "transformers":
        rows = settings.sample_batch_size or model.sampled_rows(room, length)
        rows = min(rows, getattr(settings, "prompts", rows))  # Some stages write only a few replies.
        prefill = min(rows * length, settings.micro_batch_tokens or MAX_PREFILL_TOKENS)
        least.append(model.sampling_pass(1, length, length))
        most.append(model.sampling_pass(rows, length, prefill))
    at_once = isinstance(settings, RlSettings) and settings.max_async_level > 0
    minimum, peak = (sum(passes) if at_once else max(passes) for passes in (least, most))
    minimum, peak = (int(CONTEXT_BYTES + held + size / USABLE_SHARE) for size in (minimum, max(minimum, peak)))
    return Estimate(minimum, peak, vllm, shortfall)
