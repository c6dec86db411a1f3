"""report.json: an RL run's settings, its figures for each epoch, its costs, and why it ended."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from workers.envs.plugin import Resources
from workers.methods.rl.settings import RlSettings
from workers.stage.files import FORMAT_VERSION, read_jsonl, write_json

_SAME_NAMES = (
    *("method", "temperature", "rft_accept_exact_only", "rft_diversity_boost", "rft_diversity_threshold"),
    "rft_force_diverse_rollouts",
)


def write_report(
    settings: RlSettings, resources: Resources, epochs: float, gpu: str | None, stop_reason: str | None
) -> None:
    """`epochs` is how many were planned."""
    rows = [row for row in read_jsonl(settings.output_dir / "metrics.jsonl") if row["step"]]
    plugin, peak = settings.env.plugin, max((row["peak_memory_gb"] for row in rows), default=None)
    config = {
        "group_size": settings.rollouts_per_example,
        "lr": settings.learning_rate,
        "epochs": int(epochs) if float(epochs).is_integer() else epochs,
        "max_steps_per_traj": plugin.max_turns if plugin else None,
        "temp_start": settings.temp_start or settings.temperature,
        "temp_end": settings.temp_end or settings.temperature,
        "clip_grad": settings.max_grad_norm,
        "question_batch": settings.groups_in_a_batch,
    }
    begun = sorted({row["epoch"] for row in rows if "epoch" in row} | resources.epochs())
    report = {
        "schema_version": FORMAT_VERSION,
        "config": config | {name: getattr(settings, name) for name in _SAME_NAMES},
        "rewards": plugin.reward_weights if plugin else settings.env.weights(),
        "epochs": [_epoch(epoch, [row for row in rows if row.get("epoch") == epoch], resources) for epoch in begun],
        **resources.report(),
        "peak_vram_gb": f"{peak:.1f}" if gpu and peak is not None else None,
        "gpu": gpu,
        "version": f"v{FORMAT_VERSION}",
        "stopped_early": stop_reason is not None,
        "stop_reason": stop_reason,
    }
    write_json(settings.output_dir / "report.json", report)


def _epoch(epoch: int, rows: Sequence[dict[str, Any]], resources: Resources) -> dict[str, Any]:
    def mean(key: str, of: Sequence[dict[str, Any]] = rows, times: float = 1) -> float | None:
        values = [row[key] for row in of if row[key] is not None]
        return times * fmean(values) if values else None

    return {
        "epoch": epoch,
        "avg_reward": mean("reward/all/mean"),
        "avg_loss": mean("loss", [row for row in rows if row["grad_norm"]]),
        "accuracy": mean("accuracy/all", times=100),
        **resources.report(epoch),
    }
