"""Fold an adapter into its base model, as a folder that plain Transformers loads, and measure what that keeps.

Full weights are handed on as they are, unless --dtype asks for another type.
"""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import PositiveFloat, PositiveInt

from workers.models.artifact import find_trained
from workers.models.settings import ModelStageSettings, TrainedModelSettings
from workers.stage.command import main
from workers.stage.settings import UNKEYED


class Settings(TrainedModelSettings):
    model: Path
    """The folder of the fetch stage, or of a Transformers model."""
    corpus: Path
    """The folder of the corpus stage. The logits are compared on its validation rows."""
    earlier_adapter: Path | None = None
    """The adapter that this one was trained from. What was learned since must survive the merge too."""
    output_dir: Path
    chat_template_kwargs: dict[str, Any] | None = None
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of the saved weights. auto is the base checkpoint's, or float32 if that would lose the update."""
    max_relative_gap: PositiveFloat = 0.25
    """The update counts as lost if merging moves the logits by more than this share of what training did."""
    threads: Annotated[PositiveInt | None, UNKEYED] = None
    """Threads for the merge. Unset, the stage's CPUs, or as many as are idle, up to 8, if those are more."""


def run(settings: Settings) -> None:
    from workers.publishing.merging import save_merged, use_threads

    use_threads(settings.threads)
    # A CPU computes in float32, so the only rounding is the one that is being measured.
    shared = settings.model_dump(include={"model", "corpus", "output_dir", "chat_template_kwargs"})
    model = find_trained(settings.adapter)
    earlier = find_trained(settings.earlier_adapter) if settings.earlier_adapter else None
    save_merged(ModelStageSettings(device="cpu", **shared), model, earlier, settings.dtype, settings.max_relative_gap)


if __name__ == "__main__":
    main(Settings, run, __doc__)
