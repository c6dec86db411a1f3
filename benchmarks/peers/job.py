"""The training run that a peer is given, and what it reports of each step."""

import dataclasses
import json
import random
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

GROUP_SIZE = 8
DPO_BETA = 0.1


@dataclass(frozen=True)
class Job:
    """Every step is on all the rows, so that both sides see the same batches however they shuffle."""

    model: str
    adapter: str
    corpus: str
    device: str
    steps: int
    learning_rate: float
    new_tokens: int | None
    """The most tokens in a reply, for GRPO. None is SFT or DPO."""
    micro_batch_rows: int
    trl_settings: dict[str, Any]
    pairs: bool = False
    """Whether it is DPO."""
    full_weights: bool = False
    """Whether all weights are trained, and `adapter` is left out."""

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self)), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> Self:
        return cls(**json.loads(path.read_text(encoding="utf-8")))

    def rows(self) -> list[dict[str, Any]]:
        return read_rows(Path(self.corpus) / ("rl.jsonl" if self.new_tokens or self.pairs else "sft.jsonl"))


@dataclass(frozen=True)
class Step:
    seconds: float
    loss: float
    tokens: int
    """In prompts and replies, without padding."""
    zero_advantage: float
    """The share of the replies that teach nothing."""
    gpu_bytes: int
    reference_seconds: float = 0.0
    """In DPO's first step: what the reference log-probabilities took beforehand."""


def write_steps(path: Path, steps: Iterable[Step]) -> None:
    path.write_text("".join(json.dumps(dataclasses.asdict(step)) + "\n" for step in steps), encoding="utf-8")


def read_rows(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def random_reward(completions: list[Any], **columns: Any) -> list[float]:
    """It costs nothing, and no two replies tie, so neither side can skip one."""
    return [random.random() for _ in completions]
