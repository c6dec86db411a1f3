"""Writes the model, the starting adapter and the rows of the trainer benchmark."""

import argparse
import itertools
import random
import string
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from workers.data.problem import Problem
from workers.stage.files import read_jsonl, write_jsonl

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS = range(100, 161)
_FIELDS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "vocab_size"),
)
# The shapes of SmolLM2-135M and of the Qwen2.5 models. The smallest is for trying the benchmark itself.
SIZES = {
    "tiny": ("llama", (64, 128, 2, 4, 2, 16, 1024)),
    "135m": ("llama", (576, 1536, 30, 9, 3, 64, 49152)),
    "0.5b": ("qwen2", (896, 4864, 24, 14, 2, 64, 151936)),
    "1.5b": ("qwen2", (1536, 8960, 28, 12, 2, 128, 151936)),
    "3b": ("qwen2", (2048, 11008, 36, 16, 2, 128, 151936)),
    "7b": ("qwen2", (3584, 18944, 28, 28, 4, 128, 152064)),
}


def build_random(size: str, device: str, folder: Path) -> None:
    import torch

    from workers.models.miniature import build_miniature

    architecture, values = SIZES[size]
    config: dict[str, Any] = dict(zip(_FIELDS, values, strict=True))
    # Random weights would never stop. With one token in 256 as an end, replies have uneven lengths.
    ends = list(range(258, config["vocab_size"], 256))
    with torch.device(device):
        build_miniature(architecture, folder, **config, eos_token_id=ends, dtype="bfloat16")


def random_pairs() -> Iterator[tuple[str, str]]:
    """As long as GSM8K's questions and solutions, for a tokenizer that makes a token of each letter."""
    draw = random.Random(0)
    while True:
        question, solution = ("".join(draw.choices(string.ascii_letters, k=draw.randint(40, 140))) for _ in range(2))
        yield question, solution


def write_inputs(folder: Path, source: str, device: str, scale: int) -> None:
    from benchmarks.our_loop import default_policy
    from workers.models.weights import download, fetch_from_hub

    if source in SIZES:
        build_random(source, device, folder / "model")
        pairs = random_pairs()
    else:
        (folder / "model").symlink_to(download(MODEL, *fetch_from_hub(MODEL, None)))
        pairs = ((row["question"], row["answer"]) for row in read_jsonl(Path(source)))
    policy = default_policy(folder / "model", device)
    policy.add_lora(rank=16, alpha=32, seed=0)  # As the sft stage does by default.
    policy.save_adapter(folder / "adapter")

    problems = (
        Problem(str(number), [{"role": "user", "content": asked}], shown, [{"role": "assistant", "content": shown}])
        for number, (asked, shown) in enumerate(pairs)
    )
    fitting = (problem for problem in problems if len(policy.renderer.prompt(problem.messages)) in PROMPT_TOKENS)
    for split, rows, count in (("sft", problems, 8), ("rl", fitting, 2), ("validation", (), 0), ("test", (), 0)):
        write_jsonl(folder / f"{split}.jsonl", map(Problem.as_row, itertools.islice(rows, count * scale)))
    # A rejected reply is the solution of another problem, and so is about as long as the chosen one.
    rejecting = (replace(problem, rejected=next(problems).demonstration) for problem in problems)
    write_jsonl(folder / "pairs" / "rl.jsonl", map(Problem.as_row, itertools.islice(rejecting, 4 * scale)))
    write_jsonl(folder / "pairs" / "validation.jsonl", ())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("source", help="GSM8K's train.jsonl, or the size of a model with random weights")
    parser.add_argument("device")
    parser.add_argument("scale", type=int)
    write_inputs(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
