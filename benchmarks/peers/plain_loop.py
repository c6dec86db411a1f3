"""Runs a job as a plain loop over padded batches: `python -m benchmarks.peers.plain_loop JOB STEPS`."""

import sys
import time
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoTokenizer, set_seed

from benchmarks.peers.job import GROUP_SIZE, Job, Step, random_reward, write_steps
from benchmarks.peers.loading import load_model

Tokens = list[list[int]]


class PlainLoop:
    def __init__(self, job: Job, *, backs_off: bool = False) -> None:
        """With `backs_off`, it halves its micro-batch whenever memory runs out."""
        self._job, self._backs_off, rows = job, backs_off, job.rows()
        self.micro_batch_rows = job.micro_batch_rows
        self._tokenizer: Any = AutoTokenizer.from_pretrained(job.model)
        self._model: Any = PeftModel.from_pretrained(load_model(job.model, job.device), job.adapter, is_trainable=True)
        self._trained = [parameter for parameter in self._model.parameters() if parameter.requires_grad]
        self._optimizer = torch.optim.AdamW(self._trained, job.learning_rate, weight_decay=0, fused=True)
        self._scaler = torch.GradScaler(job.device, enabled=self._model.dtype == torch.float16)
        chats = [row["messages"] for row in rows for _ in range(GROUP_SIZE if job.new_tokens else 1)]
        self._prompts: Any = self._tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        shown = [row["demonstration"][0]["content"] + self._tokenizer.eos_token for row in rows]
        self._demonstrations = self._tokenizer(shown, add_special_tokens=False)["input_ids"]

    def step(self) -> Step:
        job, started = self._job, time.perf_counter()
        if job.new_tokens:
            replies = self._sample()
            rewards = torch.tensor(random_reward(replies), device=job.device).view(-1, GROUP_SIZE)
            weights = ((rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)).flatten()
        else:
            replies, weights = self._demonstrations, torch.ones(len(self._prompts), device=job.device)
        while True:
            try:
                loss = self._backward(replies, weights)
                break
            except torch.OutOfMemoryError:
                if not self._backs_off or self.micro_batch_rows == 1:
                    raise
                self.micro_batch_rows //= 2
                self._optimizer.zero_grad()
        self._scaler.unscale_(self._optimizer)
        torch.nn.utils.clip_grad_norm_(self._trained, 1.0)
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        idle = (weights == 0).float().mean().item()  # It also waits for the GPU.
        gpu_bytes = torch.cuda.max_memory_allocated() if job.device == "cuda" else 0
        return Step(time.perf_counter() - started, loss, sum(map(len, self._prompts + replies)), idle, gpu_bytes)

    def _backward(self, replies: Tokens, weights: torch.Tensor) -> float:
        targets, total = sum(map(len, replies)), 0.0
        for start in range(0, len(replies), self.micro_batch_rows):
            part = slice(start, start + self.micro_batch_rows)
            loss = (self._surprise(self._prompts[part], replies[part]) * weights[part]).sum() / targets
            self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            total += loss.item()
        return total

    def _sample(self) -> Tokens:
        inputs = self._padded(self._prompts)
        with self._autocast():
            output = self._model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=self._job.new_tokens)
        new_bt = output[:, inputs["input_ids"].shape[1] :]
        stops_bt = torch.isin(new_bt, new_bt.new_tensor(self._model.generation_config.eos_token_id)).int()
        before_stop_bt = stops_bt.cumsum(1) == stops_bt
        return [reply[kept].tolist() for reply, kept in zip(new_bt, before_stop_bt, strict=True)]

    def _surprise(self, prompts: Tokens, replies: Tokens) -> torch.Tensor:
        """Of each reply, summed over its tokens. Rows end together, so the head runs on the last columns only."""
        inputs = self._padded([prompt + reply for prompt, reply in zip(prompts, replies, strict=True)])
        positions = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
        labels_bt, in_reply_bt = (self._padded(replies)[name] for name in ("input_ids", "attention_mask"))
        with self._autocast():
            output = self._model(
                **inputs, position_ids=positions, logits_to_keep=labels_bt.shape[1] + 1, use_cache=False
            )
        logits_nv = output.logits[:, :-1].flatten(0, 1).float()
        losses = torch.nn.functional.cross_entropy(logits_nv, labels_bt.flatten(), reduction="none")
        return torch.sum(losses.view_as(labels_bt) * in_reply_bt, 1)

    def _padded(self, rows: Tokens) -> Any:
        return self._tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt").to(self._job.device)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self._job.device, self._model.dtype, enabled=self._model.dtype != torch.float32)


def main(job_file: Path, steps_file: Path) -> None:
    set_seed(0)
    job = Job.load(job_file)
    loop = PlainLoop(job)
    write_steps(steps_file, [loop.step() for _ in range(job.steps)])


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
