"""The flags that `predict` and `chat` share."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from workers.envs.tools.references import ToolReferences
from workers.sampling.settings import EngineSettings
from workers.stage.settings import Options


class _ModelSettings(Options):
    model: str
    """A Hub id, a model's or an adapter's folder, a stage's folder or a sweep's best/."""
    base: str | None = None
    """The Hub id or the folder of an adapter's base model. Unset, the one that it was trained on."""
    prompt: str | None = None
    """The column, or a template such as 'Translate {text}', that makes the user's message. Unset, training's."""
    system: str | None = None
    """The system message, or '' for none. Unset, training's."""
    chat_template_kwargs: dict[str, Any] | None = None
    """Passed to the chat template, as JSON. Unset, training's."""
    tools: ToolReferences = None
    """Run the model's calls with these functions or this class, each as file.py:name. Unset, calls are only shown."""
    max_tokens: PositiveInt | None = None
    """The most tokens in one reply. Unset, the evaluation's, or 512."""
    max_length: PositiveInt | None = None
    """The most tokens in a prompt and its replies. Unset, the evaluation's, or 2048."""
    temperature: NonNegativeFloat = 0.0
    """0 is greedy, as in an evaluation."""
    seed: int = 0
    """Seeds the draws at a temperature above 0."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """Where the model runs."""
    gpu_dtype: Literal["bfloat16", "float16", "float32"] | None = None
    """What a GPU computes in. Unset, as in training."""


class InferenceSettings(EngineSettings, _ModelSettings):
    """In this order, --help starts with the model."""
