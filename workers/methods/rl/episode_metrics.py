"""What RL reports about the episodes of a step, and of an evaluation."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean

from workers.methods.rl.objective import Graded
from workers.sampling.rollout import Episode

Metrics = dict[str, float | None]
Measure = Callable[[Episode], float | None]
Groups = Sequence[Sequence[Episode]]

_SPREADS: dict[str, Measure] = {
    "reward/{}": lambda episode: episode.reward.value,
    "seq_len/{}": lambda episode: len(episode.tokens),
    "prefill_len/{}": lambda episode: len(episode.tokens) - len(episode.sampled),
    "decode_len/{}": lambda episode: len(episode.sampled),
    "num_turns/{}": lambda episode: len(episode.replies),
    "is_truncated/{}": lambda episode: episode.is_truncated,
    # However many turns it has, an episode is one sequence of tokens.
    "samples_per_rollout/{}": lambda episode: bool(episode.sampled),
    "policy_version/{}": lambda episode: episode.policy_version,
    "timing/{}/generation": lambda episode: episode.generation_seconds,
    "timing/{}/scoring": lambda episode: episode.scoring_seconds,
    "timing/{}/total": lambda episode: episode.generation_seconds + episode.scoring_seconds,
}
_SHARES: dict[str, Callable[[Graded], bool | None]] = {
    "filters/{}/gibberish": lambda each: each.gibberish,
    "filters/{}/repetition": lambda each: each.repetition,
    "filters/{}/zero_advantage": lambda each: None if each.advantage is None else each.advantage == 0,
    "filters/{}/is_filtered": lambda each: not (each.sample and any(each.sample.weights)),
    "stop_condition/{}/generation_truncated": lambda each: each.episode.is_truncated,
    "stop_condition/{}/max_turns_reached": lambda each: each.episode.stop_reason in ("stop", "length"),
    "stop_condition/{}/max_turns": lambda each: each.episode.stop_reason == "max_turns",
    "stop_condition/{}/max_length": lambda each: each.episode.stop_reason == "max_length",
}


def batch_metrics(by_environment: Mapping[str, Sequence[Sequence[Graded]]]) -> Metrics:
    """An environment with no group in the batch has all its keys, as nulls."""
    everything = [group for groups in by_environment.values() for group in groups]
    metrics = _scope_metrics("all", everything)
    for name, groups in by_environment.items():
        metrics |= {f"batch/{name}": len(groups) / len(everything)} | _scope_metrics(name, groups)
    # The mean surprise of the drawn tokens is an unbiased estimate, and costs no pass over the vocabulary.
    metrics["entropy"] = _mean(-logprob for group in everything for each in group for logprob in each.episode.logprobs)
    return metrics


def evaluation_metrics(groups: Groups, group_size: int) -> Metrics:
    episodes = [episode for group in groups for episode in group]
    played = [episode for episode in episodes if episode.replies]
    return {
        f"avg@{group_size}": mean_reward(groups),
        "accuracy": _mean(episode.reward.correct for episode in episodes),
        **_spread("completion_len", [len(episode.sampled) for episode in played]),
        **_spread("num_turns", [len(episode.replies) for episode in played]),
        "is_truncated/mean": _mean(episode.is_truncated for episode in played),
        "no_response/mean": _mean(not _last_reply(episode).strip() for episode in played),
        "errored_count": sum(episode.reward.value is None for episode in played),
        "cancelled_count": len(episodes) - len(played),
        "policy_version": min((episode.policy_version for episode in episodes), default=None),
    }


def mean_reward(groups: Groups) -> float | None:
    return _mean(map(fmean, _measured(groups, _SPREADS["reward/{}"])))


def episode_counts(groups: Groups) -> dict[str, float]:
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


def _scope_metrics(scope: str, graded: Sequence[Sequence[Graded]]) -> Metrics:
    """Means, maxima and minima are over the groups' means. Episodes with no reward count in no reward figure."""
    groups = [[each.episode for each in group] for group in graded]
    metrics: Metrics = {}
    for key, measure in _SPREADS.items():
        metrics |= _spread(key.format(scope), [fmean(values) for values in _measured(groups, measure)])
    for key, holds in _SHARES.items():
        metrics[key.format(scope)] = _mean(holds(each) for group in graded for each in group)
    rewards = _measured(groups, _SPREADS["reward/{}"])
    metrics[f"solve_none/{scope}"] = _mean(sum(group) == 0 for group in rewards)
    metrics[f"solve_all/{scope}"] = _mean(sum(group) == len(group) for group in rewards)
    metrics[f"effective_batch_size/{scope}"] = _mean(sum(group) not in (0, len(group)) for group in rewards)
    metrics[f"accuracy/{scope}"] = _mean(episode.reward.correct for group in groups for episode in group)
    metrics[f"metrics/{scope}/num_turns"] = metrics[f"num_turns/{scope}/mean"]
    parts = [episode.reward.parts for group in groups for episode in group if episode.reward.value is not None]
    for name in sorted({name for part in parts for name in part}):
        metrics[f"metrics/{scope}/{name}"] = _mean(part.get(name) for part in parts)
    return metrics


def _last_reply(episode: Episode) -> str:
    return next(str(m["content"]) for m in reversed(episode.conversation) if m["role"] == "assistant")


def _measured(groups: Groups, measure: Measure) -> list[list[float]]:
    measured = ([value for value in map(measure, group) if value is not None] for group in groups)
    return [values for values in measured if values]


def _spread(key: str, values: Sequence[float]) -> Metrics:
    return {
        f"{key}/mean": _mean(values),
        f"{key}/max": max(values, default=None),
        f"{key}/min": min(values, default=None),
    }


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
