"""What an RL step reports about its episodes."""

from collections.abc import Callable, Sequence
from statistics import fmean

from workers.models.sample import Sample
from workers.sampling.rollout import Episode

_MEASURES: dict[str, Callable[[Episode], float | None]] = {
    "reward": lambda episode: episode.reward.value,
    "seq_len": lambda episode: len(episode.tokens),
    "prefill_len": lambda episode: len(episode.tokens) - len(episode.sampled),
    "decode_len": lambda episode: len(episode.sampled),
    "num_turns": lambda episode: len(episode.replies),
    "is_truncated": lambda episode: episode.is_truncated,
}


def episode_metrics(groups: Sequence[Sequence[Episode]], samples: Sequence[Sample]) -> dict[str, float | None]:
    """Means, maxima and minima are over the groups' means. Episodes with no reward count in no reward figure."""
    metrics: dict[str, float | None] = {}
    for name, measure in _MEASURES.items():
        means = [fmean(values) for values in _measured(groups, measure)]
        metrics[f"{name}/all/mean"] = _mean(means)
        metrics[f"{name}/all/max"] = max(means, default=None)
        metrics[f"{name}/all/min"] = min(means, default=None)
    rewards = _measured(groups, _MEASURES["reward"])
    metrics["solve_none/all"] = _mean([sum(group) == 0 for group in rewards])
    metrics["solve_all/all"] = _mean([sum(group) == len(group) for group in rewards])
    metrics["effective_batch_size/all"] = _mean([sum(group) not in (0, len(group)) for group in rewards])
    metrics["filters/all/zero_advantage"] = _mean([not any(sample.weights) for sample in samples])
    parts = [episode.reward.parts for group in groups for episode in group if episode.reward.value is not None]
    for name in sorted({name for part in parts for name in part}):
        metrics[f"metrics/all/{name}"] = fmean(part[name] for part in parts if name in part)
    return metrics


def episode_counts(groups: Sequence[Sequence[Episode]]) -> dict[str, float]:
    episodes = [episode for group in groups for episode in group]
    tokens, decoded = sum(len(e.tokens) for e in episodes), sum(len(e.sampled) for e in episodes)
    return {
        "problems": len(groups),
        "samples": len(episodes),
        "unscored": sum(episode.reward.value is None for episode in episodes),
        "tokens": tokens,
        "prefill_tokens": tokens - decoded,
        "decode_tokens": decoded,
    }


def _measured(groups: Sequence[Sequence[Episode]], measure: Callable[[Episode], float | None]) -> list[list[float]]:
    measured = ([value for value in map(measure, group) if value is not None] for group in groups)
    return [values for values in measured if values]


def _mean(values: Sequence[float]) -> float | None:
    return fmean(values) if values else None
