"""Measures one policy on the validation and test splits, and writes the stage's files."""

from pathlib import Path
from typing import Any

from workers.data.problem import Split
from workers.envs.load import load_env
from workers.evaluation.likelihood import demonstration_losses, loss_figures
from workers.evaluation.scores import greedy_predictions, score_figures
from workers.evaluation.settings import EvaluationSettings
from workers.files import write_jsonl, write_result
from workers.models.policy import load_policy
from workers.models.source import read_problems
from workers.sampling.rollout import Limits
from workers.sampling.transformers_sampler import TransformersSampler

_KEY_PREFIXES: dict[Split, str] = {"validation": "validation_", "test": ""}


def measure_held_out(settings: EvaluationSettings, adapter: Path | None) -> None:
    splits = {split: read_problems(settings.corpus, split)[: settings.problem_cap] for split in _KEY_PREFIXES}
    env = load_env(settings.env) if settings.env.reward else None
    policy = load_policy(settings)
    if adapter:
        policy.load_adapter(adapter, trainable=False)
    sampler = TransformersSampler(policy, settings.sample_batch_size)
    limits = Limits(settings.reply_tokens, policy.max_length)

    result: dict[str, Any] = policy.source.figures() | {"device": policy.device.type}
    for split, problems in splits.items():
        if env:
            rows = greedy_predictions(problems, env, sampler, policy.renderer, limits)
        else:
            rows = demonstration_losses(problems, policy)
        write_jsonl(settings.output_dir / "predictions" / f"{split}.jsonl", rows)
        figures = score_figures(rows) if env else loss_figures(rows)
        shown = (f"{name} {round(value, 4)}" for name, value in figures.items() if value is not None)
        print(f"{split}: {', '.join(shown)}", flush=True)
        result |= {_KEY_PREFIXES[split] + name: value for name, value in figures.items()}
    write_result(settings.output_dir, result)
