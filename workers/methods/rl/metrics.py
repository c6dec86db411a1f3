"""What RL reports about the episodes of a step or an evaluation: metrics, and a few transcripts."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from workers.data.problem import Message
from workers.methods.rl.objective import Graded
from workers.sampling.episode import Episode
from workers.stage.files import replacing
from workers.training.method import Metrics

Measure = Callable[[Episode], float | None]
Groups = Sequence[Sequence[Episode]]

_GROUPS_AN_ENVIRONMENT = 2
_LIKE_A_HEADING = re.compile(r"^(?=--- |=== )", re.MULTILINE)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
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
    "filters/{}/zero_advantage": lambda each: None if each.advantage is None else not (each.advantage or each.varies),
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
        "no_response/mean": _mean(not _has_responded(episode) for episode in played),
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
    """Means, maxima and minima are over the groups' means. Episodes with no reward count in no reward metric."""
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


def _has_responded(episode: Episode) -> bool:
    reply = next(message for message in reversed(episode.conversation) if message["role"] == "assistant")
    return bool(reply["content"].strip() or reply.get("tool_calls"))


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


def write_transcripts(output_dir: Path, step: int, by_environment: Mapping[str, Sequence[Sequence[Graded]]]) -> None:
    """Some episodes as text, since numbers do not show how a reward is being gamed.

    They are the best and the worst of each environment's first groups, and the first that each filter caught.
    """
    with replacing(output_dir / "rollouts" / f"step-{step:06d}.txt") as file:
        for name, groups in by_environment.items():
            shown: list[Graded] = []
            for group in groups[:_GROUPS_AN_ENVIRONMENT]:
                ranked = sorted(group, key=lambda each: each.advantage or 0.0)
                shown += [ranked[-1], ranked[0]]
            everything = [each for group in groups for each in group]
            shown += [each for each in everything if each.gibberish][:1]
            shown += [each for each in everything if each.repetition][:1]
            shown += [each for each in everything if each.advantage is None][:1]
            file.writelines(_text(name, each) for each in {id(each): each for each in shown}.values())


def remove_transcripts_after(output_dir: Path, step: int) -> None:
    for path in output_dir.glob("rollouts/step-*.txt"):
        if int(path.stem.removeprefix("step-")) > step:
            path.unlink()


def _text(environment: str, graded: Graded) -> str:
    episode, reward = graded.episode, graded.episode.reward
    facts = [f"policy {episode.policy_version}", f"ended by {episode.stop_reason}"]
    if reward.value is None:
        facts.append(f"not scored: {reward.error}")
    else:
        facts += [f"reward {reward.value:.4g}", f"advantage {graded.advantage:.4g}"]
    facts += [name for name in ("gibberish", "repetition") if getattr(graded, name)]
    lines = ["=== " + _inert(f"{environment}, problem {episode.problem.id}: {', '.join(facts)}")]
    if reward.parts:
        lines.append(", ".join(f"{name} {value:.4g}" for name, value in reward.parts.items()))
    for message in episode.conversation:
        lines += (f"--- {_inert(head)}\n{_inert(body)}" for head, body in _sections(message))
    return ("\n".join(lines) + "\n\n").encode(errors="replace").decode()


def _sections(message: Message) -> Iterator[tuple[str, str]]:
    if tools := message.get("tools"):
        yield "tools offered", ", ".join(str(tool.get("function", tool).get("name")) for tool in tools)
    if reasoning := message.get("reasoning_content"):
        yield "reasoning", reasoning
    name = f" {message['name']}" if message["role"] == "tool" and "name" in message else ""
    failure = f", failed: {message['failure']}" if message.get("failure") else ""
    yield f"{message['role']}{name}{failure}", str(message.get("content"))
    for call in message.get("tool_calls", ()):
        yield "call", json.dumps(call, ensure_ascii=False, default=str)


def _inert(text: str) -> str:
    """What a model or a tool wrote can neither pass for a heading nor drive the reader's terminal."""
    return _LIKE_A_HEADING.sub(" ", _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", text))
