"""Measures a policy by playing the problems: a rollout with no update."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from workers.command import StageError
from workers.data.problem import Problem
from workers.envs.env import Env
from workers.models.renderer import Renderer
from workers.sampling.rollout import Episode, Limits, rollout
from workers.sampling.sampler import Sampler


def greedy_predictions(
    problems: Sequence[Problem], env: Env, sampler: Sampler, renderer: Renderer, limits: Limits
) -> list[dict[str, Any]]:
    groups = rollout(problems, env, sampler, renderer, limits, seeds=[problem.id for problem in problems])
    return [_prediction(episode) for group in groups for episode in group]


def score_figures(predictions: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """A problem that could not be judged is counted, and is in no mean."""
    judged = [row["correct"] for row in predictions if row["correct"] is not None]
    rewards = [row["reward"] for row in predictions if row["reward"] is not None]
    if predictions and not judged and not rewards:
        too_long = predictions[0]["stop_reason"] == "max_length"
        advice = "Raise evaluate.max_length" if too_long else "Mend the reward"
        raise StageError(f"none of {len(predictions)} problems could be scored. {advice}: {predictions[0]['error']}")
    return {
        "accuracy": fmean(judged) if judged else None,
        "mean_reward": fmean(rewards) if rewards else None,
        "loss": None,
        "problems": len(predictions),
        "unscored": len(predictions) - len(rewards),
        "too_long": sum(row["stop_reason"] == "max_length" for row in predictions),
        "truncated": sum(row["stop_reason"] == "length" for row in predictions),
    }


def _prediction(episode: Episode) -> dict[str, Any]:
    replies = [message["content"] for message in episode.conversation if message["role"] == "assistant"]
    return {
        "id": episode.problem.id,
        "reply": replies[-1] if episode.replies else None,
        "answer": episode.problem.answer,
        "correct": episode.reward.correct,
        "reward": episode.reward.value,
        "valid": episode.reward.valid,
        "parts": episode.reward.parts,
        "error": episode.reward.error,
        "stop_reason": episode.stop_reason,
        "tokens": len(episode.sampled),
        "conversation": episode.conversation,
    }
