"""The starting model's log-probabilities: computed once by `dpo_reference`, and read by every run that starts there.

Each is filed under the digest of its tokens, so none can be taken for another sample's.
"""

import json
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workers.evaluation.row_cache import RowCache, digest
from workers.methods.dpo.rows import Judged, Rows
from workers.models.logprobs import logprobs_by_sample
from workers.models.policy import Policy
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, read_jsonl, result_if_any, write_jsonl, write_result

_FILE = "logprobs.jsonl"
_ROWS_BETWEEN_SAVES = 128


def write_reference(policy: Policy, splits: Sequence[Rows], settings: JsonObject, folder: Path) -> None:
    """`settings` are the stage's keyed ones. A killed run loses only the rows in hand."""
    recipe = settings | _identity(policy)
    cache = RowCache[float](folder, recipe)
    rows = [row for split in splits for row in split.samples()]
    starts = range(0, len(rows), _ROWS_BETWEEN_SAVES)
    found: dict[str, float] = {}
    (folder / "result.json").unlink(missing_ok=True)
    with (folder / "metrics.jsonl").open("w", encoding="utf-8", buffering=1) as log:
        for start in starts:
            started, part = time.monotonic(), rows[start : start + _ROWS_BETWEEN_SAVES]
            samples = {_digest(sample): sample for row in part for sample in row}
            if (key := digest(list(samples))) not in cache.rows:
                cache.add({key: _summed_logprobs(policy, list(samples.values()))})
            found |= zip(samples, cache.rows[key], strict=True)
            progress = {"step": start + len(part), "total_steps": len(rows), "time/step": time.monotonic() - started}
            print(json.dumps(progress), file=log)
            print(f"{progress['step']}/{len(rows)} rows", flush=True)
    write_jsonl(folder / _FILE, ({"sample": key, "logprob": value} for key, value in found.items()))
    counts = {"rows": len(rows), "samples": len(found), "device": policy.device.type}
    write_result(folder, policy.source.fields() | counts | {"recipe": recipe})
    cache.remove()


class StoredReference:
    def __init__(self, folder: Path, policy: Policy, settings: JsonObject) -> None:
        """`policy` is yet to be trained, and `settings` are its stage's keyed ones."""
        recipe = result_if_any(folder).get("recipe")
        if not recipe or not (folder / _FILE).is_file():
            raise StageError(f"{folder} is not the folder of a finished dpo_reference stage.")
        wanted = _identity(policy) | {"gpu_dtype": settings.get("gpu_dtype"), "loss": settings["loss"]}
        if differing := [name for name, value in wanted.items() if recipe.get(name) != value]:
            raise StageError(
                f"the reference in {folder} was computed with another {differing[0]} than this run starts from. "
                "Run dpo_reference again, with the --model, --adapter, --loss and --gpu-dtype of this command. "
                "With --init, give an adapter as its --adapter, and full weights as its --model."
            )
        self._folder = folder
        self._logprobs = {row["sample"]: row["logprob"] for row in read_jsonl(folder / _FILE)}

    def added_to(self, split: Rows) -> Rows:
        rows = [[self._scored(sample) for sample in row] for row in split.rows]
        return replace(split, rows=rows, mismatched=[self._scored(sample) for sample in split.mismatched])

    def _scored(self, sample: Judged) -> Judged:
        if (logprob := self._logprobs.get(_digest(sample))) is None:
            raise StageError(
                f"the reference in {self._folder} was computed for other rows. Run dpo_reference again, with the "
                "--corpus, --max-length, --problem-cap and --chat-template-kwargs of this command."
            )
        return replace(sample, reference=logprob)


def _identity(policy: Policy) -> JsonObject:
    """A model in a folder is known by its weights, since a root may move."""
    base = policy.source
    weights = {"adapter": policy.artifact.digest, "tuning": policy.tuning}
    return {"model": base.fingerprint or f"{base.id}@{base.revision}", **weights}


def _digest(sample: Judged) -> str:
    return digest([sample.tokens, sample.targets])


def _summed_logprobs(policy: Policy, samples: Sequence[Judged]) -> list[float]:
    sums = [logprobs.sum().item() for logprobs in logprobs_by_sample(policy, samples)]
    if not all(map(math.isfinite, sums)):
        raise StageError("the starting model gives non-finite log-probabilities. If it was trained, lower that rate.")
    return sums
