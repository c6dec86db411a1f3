"""The footprints of the models that a planned command will load, found from the argvs of the stages before it."""

from dataclasses import dataclass, replace
from pathlib import Path

from workers.models.memory import Footprint, gpu_dtype_name, lora_options_of
from workers.models.settings import ModelStageSettings
from workers.models.tuning import USUAL_LORA
from workers.preflight.configs import find_config
from workers.preflight.context import Context, Use
from workers.preflight.upstream import argv_of, flag, sampled_model_of
from workers.sampling.sampled_model import SampledModel
from workers.training.memory_need import needs_shards
from workers.training.settings import TrainingSettings


class NoEstimateError(Exception):
    """The footprint cannot be known yet. The message says why."""


@dataclass(frozen=True)
class Models:
    """What one stage loads."""

    policy: Footprint
    teacher: Footprint | None
    sampled: SampledModel
    """The policy's tuning and adapter."""


def models_of(settings: ModelStageSettings, use: Use, context: Context) -> Models:
    sampled, teacher = sampled_model_of(settings, use), getattr(settings, "teacher", None)
    policy = replace(
        footprint_of(settings.model, use, context, settings.gpu_dtype),
        tuning=sampled.tuning,
        lora_rank=sampled.adapter.get("r", 0),
        lora=lora_options_of(sampled.adapter) if sampled.adapter else USUAL_LORA,
        lora_dropout=bool(getattr(settings, "lora_dropout", 0)),
    )
    return Models(
        as_placed(policy, settings, context.card_bytes),
        footprint_of(teacher, use, context, settings.gpu_dtype) if teacher else None,
        sampled,
    )


def as_placed(policy: Footprint, settings: ModelStageSettings, card: int | None) -> Footprint:
    """Whole or sharded, as the stage will decide."""
    whole = replace(policy, shards=1)
    if not isinstance(settings, TrainingSettings) or whole.tuning == "qlora":
        return whole
    shards = card and needs_shards(whole, settings, card) if settings.shard is None else settings.shard
    return replace(whole, shards=settings.processes) if shards else whole


def footprint_of(folder: Path, use: Use, context: Context, gpu_dtype: str | None) -> Footprint:
    name, revision = str(folder), None
    if (argv := argv_of(folder, use)) is not None:
        if flag(argv, "--miniature"):
            raise NoEstimateError("the model is a miniature")
        if "workers.fetch" not in argv or not (fetched := flag(argv, "--id")):
            raise NoEstimateError("the model does not come from a built-in fetch stage")
        name, revision = fetched, flag(argv, "--revision")
    config = find_config(name, revision)
    if config is None:
        raise NoEstimateError(f"the config.json of {name} is not on this machine yet")
    dtype = gpu_dtype_name(str(config.get("model_type")), gpu_dtype, context.has_bf16)
    if footprint := Footprint.from_config(config, dtype=dtype):
        return footprint
    raise NoEstimateError(f"{name} is not a dense decoder like Llama or Qwen")
