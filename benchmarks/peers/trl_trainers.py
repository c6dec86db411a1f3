"""TRL's trainers, with the fastest settings found for them. docs/benchmarks.md lists those that were tried."""

from collections.abc import Callable
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

Rows = list[dict[str, Any]]


def sft_trainer(model: Any, rows: Rows, batch_size: int, micro_batch_rows: int, **settings: Any) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(model.name_or_path)

    def as_text(row: dict[str, Any]) -> dict[str, str]:
        # Given messages, TRL would also train on the line break that the template puts after the end token.
        prompt = tokenizer.apply_chat_template(row["messages"], tokenize=False, add_generation_prompt=True)
        return {"prompt": str(prompt), "completion": row["demonstration"][0]["content"]}

    config = SFTConfig(**_common(model, batch_size, micro_batch_rows) | settings)
    return SFTTrainer(model, config, train_dataset=Dataset.from_list(list(map(as_text, rows))))


def grpo_trainer(
    model: Any, rows: Rows, reward: Callable[..., list[float]], batch_size: int, micro_batch_rows: int, **settings: Any
) -> Any:
    """With no KL term and one update a batch, TRL runs neither a reference pass nor one for old log-probabilities."""
    config = GRPOConfig(**_common(model, batch_size, micro_batch_rows) | {"beta": 0.0, "num_iterations": 1} | settings)
    prompts = Dataset.from_list([{"prompt": row["messages"], "answer": row["answer"]} for row in rows])
    return GRPOTrainer(model, reward, config, train_dataset=prompts)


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
