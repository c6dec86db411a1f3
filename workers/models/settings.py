"""The settings of every stage that runs a model."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PositiveInt

from workers.stage.settings import ADDED, UNKEYED, Options


class ModelStageSettings(Options):
    model: Path
    """The folder of the fetch stage, or of a Transformers model."""
    corpus: Path
    """The folder of the corpus stage."""
    output_dir: Path
    chat_template_kwargs: dict[str, Any] | None = None
    """Passed to the chat template, such as {"enable_thinking": false}."""
    max_length: PositiveInt = 2048
    """The most tokens in a prompt and its replies. Longer rows are counted and left out, never cut."""
    device: Annotated[Literal["auto", "cuda", "cpu"], UNKEYED] = "auto"
    """Where the model runs."""
    gpu_dtype: Annotated[Literal["bfloat16", "float16", "float32"] | None, ADDED] = None
    """What a GPU computes in. Unset, bfloat16, or float16 on a card without it. A CPU computes in float32."""
    micro_batch_tokens: Annotated[PositiveInt | None, UNKEYED] = None
    """Tokens in one forward pass: lower it to save memory. Unset, what fits a GPU, and 1024 on a CPU."""


class TrainedModelSettings(Options):
    adapter: Path
    """The folder of a training stage, or of a PEFT adapter."""


class SamplingSettings(Options):
    max_tokens: PositiveInt = 512
    """The most tokens in one reply."""
    token_cap: PositiveInt | None = None
    """The budget's limit on max_tokens."""
    sample_batch_size: Annotated[PositiveInt | None, UNKEYED] = None
    """Replies at once: lower it to save memory. Unset, what fits a GPU, and on a CPU 64, or up to 256 short ones."""

    @property
    def reply_tokens(self) -> int:
        return min(self.max_tokens, self.token_cap or self.max_tokens)
