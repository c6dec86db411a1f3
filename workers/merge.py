"""Fold an adapter into its base model, as a folder that plain Transformers loads, and measure what that keeps."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import psutil
from pydantic import PositiveFloat, PositiveInt

from workers.models.artifact import find_trained
from workers.stage.command import main
from workers.stage.files import write_result
from workers.stage.settings import UNKEYED, Options

_MOST_BORROWED_THREADS = 8


class Settings(Options):
    model: Path
    """The folder of the fetch stage, or of a Transformers model."""
    corpus: Path
    """The folder of the corpus stage. The logits are compared on its validation rows."""
    adapter: Path
    """The folder of the rl or sft stage, or of a PEFT adapter."""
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
    from workers.models.merging import Merger
    from workers.models.settings import ModelStageSettings

    # A CPU computes in float32, so the only rounding is the one that is being measured.
    shared = settings.model_dump(include={"model", "corpus", "output_dir", "chat_template_kwargs"})
    merger = Merger(ModelStageSettings(device="cpu", **shared), settings.adapter, settings.earlier_adapter)
    merged = replace(find_trained(settings.adapter), base=merger.source).child("merge", "full", settings.output_dir)
    dtype = merger.checkpoint_dtype if settings.dtype == "auto" else settings.dtype
    warnings = []
    while True:
        figures = merger.merge(dtype, merged.folder)
        gap = max(figures["relative_gap"] or 0, figures["rl_relative_gap"] or 0)
        lost = dtype != "float32" and gap > settings.max_relative_gap
        if lost:
            remedy = (
                "Saved in float32 instead" if settings.dtype == "auto" else "Use the adapter, or merge.dtype=float32"
            )
            warnings.append(
                f"{dtype} loses the update: rounding moves the logits {gap:.0%} as far as training. {remedy}"
            )
        if not lost or settings.dtype != "auto":
            break
        dtype = "float32"
    print(f"Merged in {dtype}. The logits are within {figures['max_logit_gap']:.2g} of the adapter's")
    for warning in warnings:
        print(f"Warning: {warning}")
    figures |= {"dtype": dtype, "update_lost": lost, "warnings": warnings}
    merged.write(settings.output_dir)
    write_result(settings.output_dir, merger.source.fields() | figures)


def use_threads(wanted: int | None) -> None:
    """Idle cores are borrowed. To reserve them would bar a small cluster, and keep its GPU's stages waiting."""
    import torch

    loads = psutil.cpu_percent(0.1, percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    idle = sum(load < 50 for core, load in enumerate(loads) if core in allowed)
    torch.set_num_threads(wanted or max(torch.get_num_threads(), min(idle, _MOST_BORROWED_THREADS)))


def _command(settings: Settings) -> None:
    use_threads(settings.threads)
    run(settings)


if __name__ == "__main__":
    main(Settings, _command, __doc__)
