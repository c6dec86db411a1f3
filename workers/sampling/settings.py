"""Which engine samples, and on how much of which GPU. `plan` asks too, so this imports no torch.

None of it changes the distribution that is drawn from, so none of it is in a key.
"""

import importlib.util
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from workers.sampling.sampled_model import PLAIN, SampledModel
from workers.stage.settings import UNKEYED, Options

RESERVED_ARGS = {"model", "enable_lora", "logprobs_mode", "generation_config", "tensor_parallel_size", "max_model_len"}
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# How many replies an engine on a GPU generates at once.
MAX_REPLIES = 256
# What vLLM takes of a GPU that is its own.
WHOLE_GPU = 0.9
# The rest of vLLM's memory is for activations and the cache.
_MAX_WEIGHTS_SHARE = 0.7
# Under a budget this small, starting an engine would take longer than all the sampling.
_FEW_PROBLEMS, _FEW_STEPS = 16, 4


class EngineSettings(Options):
    sampler: Annotated[Literal["auto", "transformers", "vllm"], UNKEYED] = "auto"
    """What generates replies. auto is vllm on a GPU where it is installed, fits and starts."""
    vllm_url: Annotated[str | None, UNKEYED] = None
    """A running vLLM server to sample from, such as http://127.0.0.1:8000."""
    vllm_memory: Annotated[Annotated[float, Field(gt=0, le=1)] | None, UNKEYED] = None
    """The share of a GPU's memory that vLLM takes. Unset, 0.4 of the stage's part, or 0.9 of a GPU of its own."""
    vllm_args: Annotated[dict[str, Any] | None, UNKEYED] = None
    """Further arguments of vllm.LLM, such as {"enforce_eager": true}."""
    vllm_service: Annotated[str | None, UNKEYED] = None
    """The address of the sweep's shared vLLM engine. The pipeline sets it."""

    @field_validator("vllm_url", "vllm_service")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError(f"{url!r} is not a URL. Write it as http://HOST:PORT")
        return url and url.rstrip("/").removesuffix("/v1")

    @field_validator("vllm_args")
    @classmethod
    def _are_not_ours(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        if taken := sorted(RESERVED_ARGS.intersection(arguments or {})):
            raise ValueError(f"the stage sets {taken[0]} itself. Leave it out")
        return arguments

    @model_validator(mode="after")
    def _engine_is_there(self) -> Self:
        if self.vllm_url and self.sampler == "transformers":
            raise ValueError("vllm_url names a vLLM server, but sampler is transformers. Set sampler=auto")
        if self.vllm_url and (self.vllm_args or self.vllm_memory):
            raise ValueError("vllm_args and vllm_memory cannot change the running server at vllm_url. Leave them out")
        if self.sampler == "vllm" and not self.vllm_url:
            require_vllm("sampler=vllm")
        return self


def has_vllm() -> bool:
    return importlib.util.find_spec("vllm") is not None


def require_vllm(asker: str) -> None:
    if not has_vllm():
        raise ValueError(
            f"{asker} needs vLLM, which is not installed. In the project's folder, run: pip install '.[vllm]'. "
            "Or name a running server with vllm_url, or set sampler=transformers"
        )


def engine_rank(rank: int) -> int:
    """The smallest of vLLM's sizes that holds an adapter of this rank."""
    return min(size for size in LORA_RANKS if size >= rank)


@dataclass(frozen=True)
class Placement:
    """Where the engine of one training process runs."""

    own_gpus: tuple[int, ...] = ()
    """Counted among the stage's GPUs. With none, it shares the trainer's."""
    share: float = 1.0
    """How much of the trainer's GPU is the stage's."""


SHARED = Placement()


def memory_share(settings: EngineSettings, placement: Placement) -> float:
    return settings.vllm_memory or (WHOLE_GPU if placement.own_gpus else 0.4 * placement.share)


def sampler_name(
    settings: EngineSettings, device_type: str, placement: Placement = SHARED, model: SampledModel = PLAIN
) -> str:
    if settings.vllm_url:
        return "vllm_server"
    if settings.sampler != "auto":
        return settings.sampler
    suits = device_type == "cuda" and not why_not_vllm(settings, placement, model)
    return "vllm" if placement.own_gpus or suits else "transformers"


def why_refused(settings: EngineSettings, model: SampledModel) -> str | None:
    """Why the vLLM that the settings insist on cannot sample this model, and what to type."""
    if settings.vllm_url and (why := model.why_own_engine or model.why_unservable):
        return f"the server at vllm_url cannot sample this model: {why}. Unset vllm_url."
    if getattr(settings, "vllm_gpus", 0) and (why := model.why_unservable):
        return f"{why}. Set rl.vllm_gpus=0 and sampler=transformers."
    if settings.sampler == "vllm" and (why := model.why_unservable):
        return f"{why}. Set sampler=transformers."
    return None


def why_not_vllm(settings: EngineSettings, placement: Placement, model: SampledModel) -> str | None:
    """Why `auto` would pass over vLLM on a GPU."""
    if why := model.why_unservable:
        return why
    if not has_vllm():
        return "the vllm extra is not installed"
    share = memory_share(settings, placement)
    if model.weights_share >= _MAX_WEIGHTS_SHARE * share:
        copy = "the dequantized weights do" if model.tuning == "qlora" else "a second copy of the weights does"
        return f"{copy} not fit vllm_memory"
    if not placement.own_gpus and model.training_share and model.training_share + share > placement.share:
        return "training would not fit beside vllm_memory"
    return _why_not_worth_starting(settings)


def why_not_shared(settings: EngineSettings, model: SampledModel = PLAIN) -> str | None:
    """Why a stage would pass over the sweep's shared engine."""
    if settings.sampler == "transformers":
        return "sampler is transformers"
    if settings.vllm_url:
        return "vllm_url names another server"
    if why := model.why_unservable or model.why_own_engine:
        return why
    for name in ("vllm_args", "vllm_memory", "vllm_gpus"):
        if getattr(settings, name, None):
            return f"{name} asks for an engine of the stage's own"
    if getattr(settings, "processes", 1) > 1:
        return "the stage trains on several GPUs, each with an engine of its own"
    if not has_vllm():
        return "the vllm extra is not installed"
    return _why_not_worth_starting(settings) if settings.sampler == "auto" else None


def _why_not_worth_starting(settings: EngineSettings) -> str | None:
    problems, steps = getattr(settings, "problem_cap", None), getattr(settings, "step_cap", 1)
    if problems and steps and problems <= _FEW_PROBLEMS and steps <= _FEW_STEPS:
        return "the budget is too small to repay the start of vLLM"
    return None
