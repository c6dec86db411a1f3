"""Gets the replies to a file's rows, a batch at a time, and saves each batch so that a kill loses only one."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from workers.data.problem import Problem
from workers.evaluation.row_cache import RowCache, digest
from workers.inference.model import FoundModel
from workers.inference.prompting import LOCAL_FIELDS
from workers.inference.settings import InferenceSettings

if TYPE_CHECKING:
    from workers.inference.replier import Reply

# A save waits for the longest reply, while the sampler's batch runs empty. So fast samplers save more seldom.
_ROWS_BETWEEN_SAVES, _FAST_ROWS_BETWEEN_SAVES = 128, 2048


def replies_to(
    problems: Sequence[Problem], model: FoundModel, settings: InferenceSettings, folder: Path, batch_size: int | None
) -> list["Reply"]:
    """`folder` keeps the finished ones, and gives them back only for the same model, prompts and settings."""
    # Equal prompts get one greedy reply. Draws, and what tools do, are each row's own.
    is_own = bool(settings.temperature or settings.tools)
    keys = [digest([each.messages, is_own and [at, each.info]]) for at, each in enumerate(problems)]
    identity = {
        "model": model.identity(),
        "prompting": model.prompting.model_dump(exclude=set(LOCAL_FIELDS)),
        "draws": [settings.temperature, settings.seed],
        "tools": [[reference, _code_digest(reference)] for reference in settings.tools or ()],
        "rows": digest(keys),
    }
    cache, distinct = RowCache["Reply"](folder, identity), dict(zip(keys, problems, strict=True))
    if cache.rows:
        print(f"Resuming with {len(cache.rows):,} of {len(distinct):,} prompts done", flush=True)
    elif any(path.stat().st_size for path in folder.glob(".journal-*")):
        print("Starting afresh: the unfinished run had another model, input or settings", flush=True)
    # Prompts of like length need little padding.
    waiting = sorted(distinct.keys() - cache.rows, key=lambda key: (len(str(distinct[key].messages)), key))
    if waiting:
        from workers.inference.replier import Replier

        with ExitStack() as stack:
            replier = Replier(model, settings, folder, stack, batch_size)
            size = (batch_size or _ROWS_BETWEEN_SAVES) if replier.is_slow else _FAST_ROWS_BETWEEN_SAVES
            _ = replier.sampler  # Its start is no part of the pace.
            started = time.monotonic()
            for start in range(0, len(waiting), size):
                batch = waiting[start : start + size]
                replies = replier.replies([distinct[key] for key in batch], [f"{settings.seed}/{key}" for key in batch])
                cache.add({key: [reply] for key, reply in zip(batch, replies, strict=True)})
                pace = (start + len(batch)) / (time.monotonic() - started)
                print(f"{len(cache.rows):,}/{len(distinct):,} prompts, {pace:,.1f} a second", flush=True)
    return [cache.rows[key][0] for key in keys]


def _code_digest(reference: str) -> str | None:
    path = Path(reference.rpartition(":")[0])
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None
