"""What the user should know about an ended attempt, beside its outcome."""

from collections.abc import Iterator

from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import Attempt


def remarks_on(attempt: Attempt, root: Root) -> Iterator[str]:
    result = ResultId.parse(attempt.result)
    if attempt.edited:
        fate = "Its result gets a key of its own: this sweep and `rerun` use it, and a new launch runs the stage again."
        if attempt.reason:
            fate = f"Its next attempt starts afresh. Its files are in {root.result_folder(result)}."
        yield f"{', '.join(attempt.edited)} changed while {result.stage} ran. {fate}"
    if attempt.untouched and not attempt.reason:
        yield f"{result.stage} left {', '.join(attempt.untouched)} as it was before. Make sure that it is not stale."
