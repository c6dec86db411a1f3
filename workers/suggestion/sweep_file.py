"""Writes the guessed task and sizes as a short, commented sweep file."""

import json
import re
from collections.abc import Iterator

from workers.data.settings import Source
from workers.suggestion.sizes import Sizes
from workers.suggestion.task import Kind, Task

CPU_MODEL, GPU_MODEL = "smollm2_135m", "qwen2_5_1_5b"
_YAML_WORDS = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_COMMENT_COLUMN = 32
_REWARD_HELP = {"exact": "a reply is right if it is the answer", "numeric": "a reply is right if its number is"}


def sweep_text(task: Task, sizes: Sizes, *, has_gpu: bool) -> str:
    return "".join(_commented(*line) for line in _lines(task, sizes, has_gpu))


def _commented(lines: str, comment: str) -> str:
    padding = " " * (_COMMENT_COLUMN - len(lines.rpartition("\n")[2]))
    return f"{lines}{padding}  # {comment}\n" if comment else f"{lines}\n"


def notes_on(task: Task, sizes: Sizes, *, has_gpu: bool) -> Iterator[str]:
    yield from task.notes
    if task.reward:
        yield f"Trials are ranked by their accuracy on held-out rows: {_REWARD_HELP[task.reward]}."
    elif task.kind is Kind.PREFERENCES:
        yield "SFT is followed by DPO or KTO, and trials are ranked by how often they prefer the good reply."
    else:
        yield "No rule can check such text, so trials are ranked by their loss on held-out rows."
    machine = f"a GPU, so the model is {GPU_MODEL}" if has_gpu else f"no GPU, so the model is {CPU_MODEL}"
    trials = f"each of {sizes.trials} learning rates" if sizes.trials > 1 else "one learning rate"
    yield f"This machine has {machine}. SFT takes about {sizes.steps:,} steps, at {trials}."
    if sizes.sft_rows:
        yield f"Only {sizes.sft_rows:,} rows are trained on, to spare the CPU. For all, remove corpus.sft_rows."


def _lines(task: Task, sizes: Sizes, has_gpu: bool) -> Iterator[tuple[str, str]]:
    """The file's lines, each with its comment."""
    yield "defaults:", ""
    yield "  - /pipeline: lean", "train, evaluate, rank, keep the best; `winner` adds gates, a merge and checks"
    yield f"  - /model: {GPU_MODEL if has_gpu else CPU_MODEL}", "--help lists the others"
    yield "  - /task: custom\n  - _self_\n\ntask:", ""
    yield f"  train: {_source(task.train)}", "" if len(task.held_out) == 2 else "a part is held out"
    yield from ((f"  {split}: {_source(source)}", "") for split, source in task.held_out.items())
    for name, why in (("prompt", "what the model reads"), ("answer", "what it should write"), ("answer_pattern", "")):
        if value := getattr(task.columns, name):
            yield f"  {name}: {_scalar(value)}", why
    if task.kind is Kind.LABELS and task.columns.prompt:
        yield "  system: Reply with the label.", ""
    if task.reward:
        yield f"  reward: {task.reward}", _REWARD_HELP[task.reward]
        yield "\ntraining_mode: sft-baseline", "`full` adds RL on that reward"
    elif task.kind is Kind.PREFERENCES:
        yield "\ntraining_mode: preference", "SFT on the good replies, then DPO or KTO"

    tried, untried = sizes.learning_rates[: sizes.trials], sizes.learning_rates[sizes.trials :]
    yield "\nsweep:\n  params:", ""
    more = f"each value is a trial: try {_rates(untried)} too" if untried else "each value is a trial"
    yield f"    sft.learning_rate: [{_rates(sorted(tried))}]", more
    yield "\ncorpus:", ""
    if sizes.sft_rows:
        yield f"  sft_rows: {sizes.sft_rows}", "what a CPU trains in about half an hour"
    if sizes.sft_rows and task.kind is Kind.PREFERENCES:
        yield f"  rl_rows: {sizes.sft_rows}", "DPO's"
    yield f"  validation_rows: {sizes.held_out_rows}", "at most; these rank the trials"
    yield f"  test_rows: {sizes.held_out_rows}", "at most; these are only reported"
    yield f"sft:\n  epochs: {sizes.epochs}\n  batch_size: {sizes.batch_size}\n  warmup_ratio: 0.05", ""
    length = [(f"  max_length: {sizes.max_length}", "tokens in a row; longer ones are left out")]
    yield from length if sizes.max_length else ()
    if task.kind is Kind.PREFERENCES:
        has_pairs = any(problem.demonstration and problem.rejected for problem in task.problems)
        yield f"dpo:\n  loss: {'dpo' if has_pairs else 'kto'}", ""
        yield from length if sizes.max_length else ()
    if task.reward or sizes.max_length:
        yield "evaluate:", ""
        yield from length if sizes.max_length else ()
    if task.reward:
        yield f"  max_tokens: {sizes.max_tokens}", "room for the longest replies"
        yield "  samples: 0", "greedy replies only"


def _rates(rates: list[float]) -> str:
    return ", ".join(f"{rate:.0e}".replace("e-0", "e-") for rate in rates)


def _source(source: Source) -> str:
    path = _scalar(str(source.path))
    if not source.where:
        return path
    [(column, values)] = source.where.items()
    return f"{{path: {path}, where: {{{_scalar(column)}: [{', '.join(_scalar(str(value)) for value in values)}]}}}}"


def _scalar(text: str) -> str:
    """The user's text stays text: no number, flag or interpolation."""
    if re.fullmatch(r"[A-Za-z_/][\w./-]*|\.\./[\w./-]+", text, re.ASCII) and text.lower() not in _YAML_WORDS:
        return text
    return json.dumps(re.sub(r"(\\*)\$\{", r"\1\1\\${", text), ensure_ascii=False)
