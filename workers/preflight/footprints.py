"""The footprints of the models that a planned command will load, found from the argvs of the stages before it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from workers.models.artifact import find_trained
from workers.models.memory import Footprint, gpu_dtype_name
from workers.models.settings import ModelStageSettings
from workers.preflight.configs import find_config
from workers.preflight.context import Context, Use
from workers.stage.errors import StageError

_DEFAULT_RANK = 16


class NoEstimateError(Exception):
    """The footprint cannot be known yet. The message says why."""


@dataclass(frozen=True)
class Models:
    """What one stage loads."""

    policy: Footprint
    teacher: Footprint | None


def models_of(settings: ModelStageSettings, use: Use, context: Context) -> Models:
    policy = footprint_of(settings.model, use, context, settings.gpu_dtype, lora_rank_of(settings, use))
    teacher = getattr(settings, "teacher", None)
    return Models(policy, footprint_of(teacher, use, context, settings.gpu_dtype) if teacher else None)


def footprint_of(folder: Path, use: Use, context: Context, gpu_dtype: str | None, lora_rank: int = 0) -> Footprint:
    name, revision = str(folder), None
    if (argv := _argv_of(folder, use)) is not None:
        if _flag(argv, "--miniature"):
            raise NoEstimateError("the model is a miniature")
        if "workers.fetch" not in argv or not (fetched := _flag(argv, "--id")):
            raise NoEstimateError("the model does not come from a built-in fetch stage")
        name, revision = fetched, _flag(argv, "--revision")
    config = find_config(name, revision)
    if config is None:
        raise NoEstimateError(f"the config.json of {name} is not on this machine yet")
    dtype = gpu_dtype_name(str(config.get("model_type")), gpu_dtype, context.has_bf16)
    if footprint := Footprint.from_config(config, lora_rank, dtype):
        return footprint
    raise NoEstimateError(f"{name} is not a dense decoder like Llama or Qwen")


def lora_rank_of(settings: ModelStageSettings, use: Use) -> int:
    """0 for a stage that runs the base model."""
    return getattr(settings, "lora_rank", None) or _rank(getattr(settings, "adapter", None), use)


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
