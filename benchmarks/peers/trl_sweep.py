"""One trial as users write it, for Hydra's multirun: SFT and GRPO with TRL, then greedy evaluation.

On a CPU all trials run in one process, so the libraries are imported once. On a GPU, GRPO samples with a colocated
vLLM, which TRL has no call to shut down, so each trial has a process of its own.
"""

import json
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import MISSING, OmegaConf
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, set_seed

from benchmarks.peers.job import GROUP_SIZE, read_rows
from benchmarks.peers.loading import load_model
from benchmarks.peers.trl_trainers import Rows, grpo_trainer, sft_trainer

# About 350 tokens, the size at which TRL's GRPO step was fastest on a CPU.
MICRO_BATCH_ROWS = 8
EVALUATION_ROWS = 64
_TRAINERS_SEED = 42  # Transformers' default.
# TRL's correction would add a pass for old log-probabilities. The length is that of our engine.
WITH_VLLM: dict[str, Any] = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 2048}
WITH_VLLM |= {"vllm_importance_sampling_correction": False}


@dataclass
class Trial:
    model: str = MISSING
    corpus: str = MISSING
    sft_rate: float = MISSING
    sft_batch_size: int = MISSING
    rl_rate: float = MISSING
    rl_batch_size: int = MISSING
    rl_steps: int = MISSING
    rl_schedule: str = MISSING
    max_tokens: int = MISSING
    device: str = "cpu"
    seed: int = 0


ConfigStore.instance().store("trial", Trial)


def exact(completions: list[Any], answer: list[str], **columns: Any) -> list[float]:
    return [float(reply[0]["content"].strip() == wanted) for reply, wanted in zip(completions, answer, strict=True)]


def verdicts(model: Any, rows: Rows, max_tokens: int) -> dict[str, bool]:
    """By problem. Prompts of like length are batched together."""
    tokenizer: Any = AutoTokenizer.from_pretrained(model.name_or_path, padding_side="left")
    rows = sorted(rows, key=lambda row: len(row["messages"][-1]["content"]))
    right: dict[str, bool] = {}
    for start in range(0, len(rows), EVALUATION_ROWS):
        batch = rows[start : start + EVALUATION_ROWS]
        chats = [row["messages"] for row in batch]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        output = model.eval().generate(
            **inputs.to(model.device), do_sample=False, max_new_tokens=max_tokens, use_cache=True
        )
        replies = tokenizer.batch_decode(output[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
        right |= {row["id"]: reply.strip() == row["answer"] for row, reply in zip(batch, replies, strict=True)}
    return right


@hydra.main(config_name="trial", version_base="1.3")
def main(trial: Trial) -> None:
    folder = Path(HydraConfig.get().runtime.output_dir)
    if trial.device == "cpu":
        run(trial, folder)
    else:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            process.submit(run, cast(Trial, OmegaConf.to_object(trial)), folder).result()


def run(trial: Trial, folder: Path) -> None:
    started, on_gpu = time.perf_counter(), trial.device == "cuda"
    micro_batch_rows = max(trial.sft_batch_size, trial.rl_batch_size) if on_gpu else MICRO_BATCH_ROWS
    rows = {split: read_rows(Path(trial.corpus) / f"{split}.jsonl") for split in ("sft", "rl", "validation", "test")}
    common: dict[str, Any] = {"output_dir": str(folder), "lr_scheduler_type": "linear"}
    common["seed"] = _TRAINERS_SEED + trial.seed

    set_seed(trial.seed)
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(load_model(trial.model, trial.device), lora)
    settings = common | {"learning_rate": trial.sft_rate, "num_train_epochs": 1}
    sft = sft_trainer(model, rows["sft"], trial.sft_batch_size, micro_batch_rows, **settings)
    sft.train()
    sft_ended = time.perf_counter()

    settings = common | {
        "learning_rate": trial.rl_rate,
        "max_steps": trial.rl_steps,
        "lr_scheduler_type": trial.rl_schedule,
    }
    settings |= {"num_generations": GROUP_SIZE, "max_completion_length": trial.max_tokens}
    settings |= WITH_VLLM if on_gpu else {}
    rl = grpo_trainer(model, rows["rl"], exact, trial.rl_batch_size, micro_batch_rows, **settings)
    rl.train()
    model.save_pretrained(str(folder / "adapter"))
    rl_ended = time.perf_counter()

    right = verdicts(model, rows["validation"] + rows["test"], trial.max_tokens)
    result = {
        "point": [trial.sft_rate, trial.rl_rate, trial.rl_steps],
        "steps": [sft.state.global_step, rl.state.global_step],
        "seconds": {"sft": sft_ended - started, "rl": rl_ended - sft_ended, "evaluate": time.perf_counter() - rl_ended},
        "test": {row["id"]: right[row["id"]] for row in rows["test"]},
    }
    (folder / "result.json").write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main()
