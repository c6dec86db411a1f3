"""Saves the final model as full weights, in a type that does not round away what training taught it."""

import os
from dataclasses import replace

import psutil
import torch

from workers.models.artifact import Artifact
from workers.models.merging import Merger
from workers.models.settings import ModelStageSettings
from workers.stage.files import write_result

_MOST_BORROWED_THREADS = 8


def save_merged(
    settings: ModelStageSettings, model: Artifact, earlier: Artifact | None, asked_dtype: str, max_relative_gap: float
) -> None:
    """Write the files of `merge`. What `model` has learned since `earlier` must survive too."""
    merger = Merger(settings, model.folder, earlier.folder if earlier else None)
    merged = replace(model, base=merger.source).child("merge", "full", settings.output_dir)
    dtype = merger.checkpoint_dtype if asked_dtype == "auto" else asked_dtype
    warnings = []
    while True:
        metrics = merger.merge(dtype, merged.folder)
        gap = max(metrics["relative_gap"] or 0, metrics["rl_relative_gap"] or 0)
        lost = dtype != "float32" and gap > max_relative_gap
        if lost:
            remedy = "Saved in float32 instead" if asked_dtype == "auto" else "Use the adapter, or merge.dtype=float32"
            warnings.append(
                f"{dtype} loses the update: rounding moves the logits {gap:.0%} as far as training. {remedy}"
            )
        if not lost or asked_dtype != "auto":
            break
        dtype = "float32"
    print(f"Merged in {dtype}. The logits are within {metrics['max_logit_gap']:.2g} of the adapter's")
    for warning in warnings:
        print(f"Warning: {warning}")
    merged.write(settings.output_dir)
    outcome = {"dtype": dtype, "update_lost": lost, "warnings": warnings}
    write_result(settings.output_dir, {**merged.base.fields(), **metrics, **outcome})


def use_threads(wanted: int | None) -> None:
    """Idle cores are borrowed. To reserve them would bar a small cluster, and keep its GPU's stages waiting."""
    loads = psutil.cpu_percent(0.1, percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    idle = sum(load < 50 for core, load in enumerate(loads) if core in allowed)
    torch.set_num_threads(wanted or max(torch.get_num_threads(), min(idle, _MOST_BORROWED_THREADS)))
