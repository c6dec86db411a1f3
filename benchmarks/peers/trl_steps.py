"""Runs a job with TRL: `python -m benchmarks.peers.trl_steps JOB STEPS`."""

import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import TrainerCallback

from benchmarks.peers.job import DPO_BETA, GROUP_SIZE, Job, Step, random_reward, write_steps
from benchmarks.peers.loading import load_model
from benchmarks.peers.trl_trainers import dpo_trainer, grpo_trainer, sft_trainer


class Recorder(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[Step] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_log(self, *_: Any, **given: Any) -> None:
        if "loss" in (logs := given["logs"]):
            seconds = time.perf_counter() - self._started
            tokens = int(logs["num_tokens"]) - sum(step.tokens for step in self.steps)
            gpu_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else 0  # type: ignore[no-untyped-call]
            self.steps.append(Step(seconds, logs["loss"], tokens, logs.get("frac_reward_zero_std", 0.0), gpu_bytes))


def main(job_file: Path, steps_file: Path) -> None:
    job = Job.load(job_file)
    rows = job.rows()
    model = load_model(job.model, job.device)
    if not job.full_weights:
        model = PeftModel.from_pretrained(model, job.adapter, is_trainable=True)
    settings: dict[str, Any] = {"output_dir": str(steps_file.parent / "trl"), "max_steps": job.steps}
    settings |= {"learning_rate": job.learning_rate, "lr_scheduler_type": "constant", **job.trl_settings}
    started = time.perf_counter()
    if job.new_tokens:
        settings |= {"num_generations": GROUP_SIZE, "max_completion_length": job.new_tokens}
        trainer = grpo_trainer(model, rows, random_reward, len(rows) * GROUP_SIZE, job.micro_batch_rows, **settings)
    elif job.pairs:
        trainer = dpo_trainer(model, rows, len(rows), job.micro_batch_rows, beta=DPO_BETA, **settings)
    else:
        trainer = sft_trainer(model, rows, len(rows), job.micro_batch_rows, **settings)
    set_up = time.perf_counter() - started if job.pairs else 0.0
    trainer.add_callback(recorder := Recorder())
    trainer.train()
    write_steps(steps_file, [replace(recorder.steps[0], reference_seconds=set_up), *recorder.steps[1:]])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
