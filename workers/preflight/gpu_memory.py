"""What `plan` says of a model stage's GPU memory."""

import functools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workers.models.memory import Footprint
from workers.models.precision import gpu_dtype_name
from workers.models.settings import ModelStageSettings
from workers.preflight.configs import find_config, read_mapping
from workers.preflight.context import Gpu, Use
from workers.preflight.estimate import Estimate, estimate

_USUAL_RANK = 16
_FIRST_WITH_BF16 = 8.0


class _UnknownError(Exception):
    pass


def memory_findings(settings: ModelStageSettings, use: Use, gpus: Sequence[Gpu]) -> dict[str, str]:
    """A note and a warning if it cannot fit, or a refusal. It may be given any of the cards, so the smallest counts."""
    has_bf16 = all((gpu.compute_capability or _FIRST_WITH_BF16) >= _FIRST_WITH_BF16 for gpu in gpus)
    if settings.gpu_dtype == "bfloat16" and not has_bf16:
        return {"refusal": "gpu_dtype is bfloat16, which a card of this machine lacks. Leave it unset."}
    dtype_of = functools.partial(gpu_dtype_name, asked=settings.gpu_dtype, has_bf16=has_bf16)
    rank = getattr(settings, "lora_rank", None) or _rank(getattr(settings, "adapter", None), use)
    try:
        model = _footprint(settings.model, use, rank, dtype_of)
        teacher = _footprint(folder, use, 0, dtype_of) if (folder := getattr(settings, "teacher", None)) else None
    except _UnknownError as why:
        return {"note": f"GPU memory: not estimated, since {why}."}
    gpu = min((gpu for gpu in gpus if gpu.memory_bytes), key=lambda gpu: gpu.memory_bytes or 0, default=None)
    card, share = gpu.memory_bytes if gpu else None, min(1.0, use.gpus)
    found = estimate(settings, model, teacher, card, share)
    note = f"GPU memory: at least {_gb(found.least)}"
    if not (gpu and card):
        more = f", and {_gb(found.most)} with these batch sizes" if found.most > 1.05 * found.least else ""
        return {"note": f"{note}{more}, besides any vLLM. The size of the card is not known."}
    part = int(card * share)
    offered = f"the {_gb(part)} of {'a' if share == 1 else f'{share:g} of a'} {gpu.name}"
    if found.least <= part:
        note += f", and up to {_gb(found.most)} of {offered}"
    note += f", with {_gb(found.engine)} for vLLM." if found.engine else "."
    warning = _warning(found, part, offered, settings.max_length, has_teacher=teacher is not None)
    return {"note": note, "warning": warning} if warning else {"note": note}


def _warning(found: Estimate, part: int, offered: str, max_length: int, *, has_teacher: bool) -> str | None:
    if found.engine_lacks:
        return (
            f"the weights exceed vLLM's share of the GPU by {_gb(found.engine_lacks)}. "
            "Raise vllm_memory, or set sampler=transformers."
        )
    if found.least <= part:
        return None
    if found.least - found.engine <= part:
        advice = "Lower vllm_memory, or set sampler=transformers"
    else:
        advice = f"Use a larger card, a smaller model{' or teacher' * has_teacher}, or a lower max_length"
    return f"a sequence of {max_length} tokens needs about {_gb(found.least)} of GPU memory, over {offered}. {advice}."


def _footprint(folder: Path, use: Use, rank: int, dtype_of: Callable[[str], str]) -> Footprint:
    name, revision = str(folder), None
    if (argv := _argv_of(folder, use)) is not None:
        if _flag(argv, "--miniature"):
            raise _UnknownError("the model is a miniature")
        if "workers.fetch" not in argv or not (fetched := _flag(argv, "--id")):
            raise _UnknownError("the model does not come from a built-in fetch stage")
        name, revision = fetched, _flag(argv, "--revision")
    config = find_config(name, revision)
    if config is None:
        raise _UnknownError(f"the config.json of {name} is not on this machine yet")
    if footprint := Footprint.from_config(config, rank, dtype_of(str(config.get("model_type")))):
        return footprint
    raise _UnknownError(f"{name} is not a dense decoder like Llama or Qwen")


def _rank(adapter: Path | None, use: Use) -> int:
    """That of the stage which made the adapter, through those that trained it further."""
    if adapter is None:
        return 0
    if (argv := _argv_of(adapter, use)) is None:
        configs = (read_mapping(folder / "adapter_config.json") for folder in (adapter / "adapter", adapter))
        rank: Any = next(filter(None, configs), {}).get("r")
    elif (rank := _flag(argv, "--lora-rank")) is None and (earlier := _flag(argv, "--adapter")):
        return _rank(Path(earlier), use)
    return int(rank) if str(rank).isdigit() else _USUAL_RANK


def _argv_of(folder: Path, use: Use) -> list[str] | None:
    """None for a folder that is no stage's. Empty for a stage whose command is not known."""
    stage = re.fullmatch(r"\$\{out:([\w-]+)\}", str(folder))
    return use.upstream.get(stage[1], []) if stage else None


def _flag(argv: list[str], name: str) -> str | None:
    return argv[argv.index(name) + 1] if name in argv[:-1] else None


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
