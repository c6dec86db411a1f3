"""Which engine samples. None of this changes the distribution that is drawn from, so none of it is in a key."""

import importlib.util
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from workers.stage.command import Options

_OUR_ARGUMENTS = {"model", "enable_lora", "logprobs_mode", "generation_config", "tensor_parallel_size", "max_model_len"}


class EngineSettings(Options):
    sampler: Literal["auto", "transformers", "vllm"] = "auto"
    """auto is vllm on a GPU where it is installed, fits and starts."""
    vllm_url: str | None = None
    """A running vLLM server to sample from, such as http://127.0.0.1:8000."""
    vllm_memory: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of a GPU's memory that vLLM takes. Unset, 0.4 of the stage's part, or 0.9 of a GPU of its own."""
    vllm_args: dict[str, Any] | None = None
    """Further arguments of vllm.LLM, such as {"enforce_eager": true}."""

    @field_validator("vllm_url")
    @classmethod
    def _is_a_url(cls, url: str | None) -> str | None:
        if url is not None and not url.startswith(("http://", "https://")):
            raise ValueError(f"{url!r} is not a URL. Write it as http://HOST:PORT")
        return url and url.rstrip("/").removesuffix("/v1")

    @field_validator("vllm_args")
    @classmethod
    def _are_not_ours(cls, arguments: dict[str, Any] | None) -> dict[str, Any] | None:
        if taken := sorted(_OUR_ARGUMENTS.intersection(arguments or {})):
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
