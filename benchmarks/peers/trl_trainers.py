"""TRL's trainers, with the fastest settings found for them. docs/benchmarks/speed.md lists those that were tried."""

from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

Rows = list[dict[str, Any]]


def sft_trainer(model: Any, rows: Rows, batch_size: int, micro_batch_rows: int, **settings: Any) -> Any:
    config = SFTConfig(**_common(model, batch_size, micro_batch_rows) | settings)
    return SFTTrainer(model, config, train_dataset=_as_text(model, rows, completion="demonstration"))


def dpo_trainer(model: Any, rows: Rows, batch_size: int, micro_batch_rows: int, **settings: Any) -> Any:
    """It computes the reference log-probabilities as it is made, so that no step runs the reference model."""
    config = DPOConfig(**_common(model, batch_size, micro_batch_rows) | {"precompute_ref_log_probs": True} | settings)
    pairs = _as_text(model, rows, chosen="demonstration", rejected="rejected")
    return DPOTrainer(model, args=config, train_dataset=pairs)


def grpo_trainer(
    model: Any, rows: Rows, reward: Callable[..., list[float]], batch_size: int, micro_batch_rows: int, **settings: Any
) -> Any:
    """With no KL term and one update a batch, TRL runs neither a reference pass nor one for old log-probabilities."""
    config = GRPOConfig(**_common(model, batch_size, micro_batch_rows) | {"beta": 0.0, "num_iterations": 1} | settings)
    prompts = Dataset.from_list([{"prompt": row["messages"], "answer": row["answer"]} for row in rows])
    return GRPOTrainer(model, reward, config, train_dataset=prompts)


def _as_text(model: Any, rows: Rows, **replies: str) -> Dataset:
    """Given messages, TRL would also train on the line break that the template puts after the end token."""
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)
    texts = [
        {"prompt": str(tokenizer.apply_chat_template(row["messages"], tokenize=False, add_generation_prompt=True))}
        | {column: row[field][0]["content"] for column, field in replies.items()}
        for row in rows
    ]
    return Dataset.from_list(texts)


def _common(model: Any, batch_size: int, micro_batch_rows: int) -> dict[str, Any]:
    micro_batch_rows = min(micro_batch_rows, batch_size)
    return {
        "per_device_train_batch_size": micro_batch_rows,
        "gradient_accumulation_steps": batch_size // micro_batch_rows,
        "gradient_checkpointing": False,
        "bf16": model.dtype == torch.bfloat16,
        "use_cpu": model.device.type == "cpu",
        "optim": "adamw_torch_fused",
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
