"""What every check is given: a model with random weights, adapters and rows, on a device."""

import gc
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmarks.peers.job import Job
from benchmarks.trainer import WORKS
from benchmarks.trainer_inputs import write_inputs
from workers.models.devices import choose_device
from workers.models.policy import Policy, load_policy
from workers.models.tuning import Tuning, why_not_quantizable
from workers.training.ranks import Ranks

# For each byte of the model's files: the naive pass holds fp32 weights, and their gradient four times.
_FULL_TUNING_BYTES = 12


@dataclass(frozen=True)
class Bench:
    folder: Path
    device: str
    every_dtype: bool
    """Whether a card that has bf16 is checked in fp16 too. That is so for the first size, which takes every case."""

    @property
    def model(self) -> Path:
        return self.folder / "model"

    @property
    def adapter(self) -> Path:
        """One that changes the model. A new adapter would hide its own loss, and half of its gradient is zero."""
        return self.folder / "nonzero-adapter"

    @property
    def dtypes(self) -> list[torch.dtype]:
        """The product's own choice comes first."""
        if self.device == "cpu":
            return [torch.float32]
        if not torch.cuda.is_bf16_supported(including_emulation=False):
            return [torch.float16]
        return [torch.bfloat16, torch.float16] if self.every_dtype else [torch.bfloat16]

    def build(self, size: str) -> None:
        """Unless an earlier check did."""
        if (self.folder / "built").exists():
            return
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        release_memory()
        # On a GPU that is 64 replies a step, as in the rl stage, and 32 rows for SFT.
        write_inputs(self.folder, size, self.device, scale=4 if self.device == "cuda" else 1)
        shutil.copytree(self.folder / "adapter", self.adapter)
        weights, draws = load_file(self.folder / "adapter/adapter_model.safetensors"), torch.Generator().manual_seed(0)
        for name, weight in weights.items():
            if "lora_B" in name:
                weight.normal_(std=0.02, generator=draws)
        save_file(weights, self.adapter / "adapter_model.safetensors", metadata={"format": "pt"})
        (self.folder / "built").touch()

    def miniature(self) -> "Bench":
        """For checks of checkpoints, which with full weights would take many gigabytes."""
        small = Bench(self.folder / "miniature", self.device, self.every_dtype)
        small.build("tiny")
        return small

    def why_not(self, tuning: Tuning) -> str | None:
        """Why this machine cannot check it."""
        if tuning == "qlora" and why_not_quantizable():
            return "bitsandbytes is not installed"
        if tuning == "full" and self.device == "cuda":
            release_memory()
            needed = _FULL_TUNING_BYTES * sum(path.stat().st_size for path in self.model.glob("*.safetensors"))
            if needed > torch.cuda.mem_get_info()[0]:
                return f"full weights of this size take {needed / 1e9:.0f} GB"
        return None

    def policy(
        self,
        dtype: torch.dtype,
        adapter: Path | None = None,
        trainable: bool = True,
        tuning: Tuning = "lora",
        ranks: Ranks | None = None,
        **changes: Any,
    ) -> Policy:
        """It is sharded over `ranks`."""
        release_memory()
        wanted = None if dtype == self.dtypes[0] else str(dtype).removeprefix("torch.")
        given = {"gpu_dtype": wanted, "micro_batch_tokens": None, "chat_template_kwargs": None} | changes
        settings: Any = SimpleNamespace(model=self.model, device=self.device, max_length=2048, gpus=1, **given)
        policy = load_policy(settings, tuning, on_host=ranks is not None)
        if policy.dtype != dtype:
            raise RuntimeError(f"the model was loaded in {policy.dtype}, not in {dtype}")
        if tuning != "full":
            policy.load_adapter(adapter or self.adapter, trainable=trainable)
        if ranks:
            ranks.before_collective = policy.shard(choose_device(self.device)).catch_up
        return policy

    def jobs(self) -> dict[str, Job]:
        """The trainer benchmark's. The plain loop starts with all rows in one pass, which is its fastest."""
        works = {"SFT": WORKS["sft"], "GRPO": WORKS["grpo256" if self.device == "cuda" else "grpo32"]}
        paths = str(self.model), str(self.folder / "adapter"), str(self.folder)
        return {
            name: Job(*paths, self.device, work.steps, work.learning_rate, work.new_tokens, 64, {})
            for name, work in works.items()
        }


def short_name(dtype: torch.dtype) -> str:
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[dtype]


def release_memory() -> None:
    """Models hold cycles, so one that is out of use stays on the GPU until they are collected."""
    if torch.cuda.is_available():
        gc.collect()
        torch.cuda.empty_cache()
