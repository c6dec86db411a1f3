"""Finds the result that a stage with `grows` goes on from."""

import math

from orchestrator.records import Json
from orchestrator.run.keys.binding import Binder
from orchestrator.run.keys.graph import Node
from orchestrator.store.layout import ResultId
from orchestrator.store.receipts import Receipt


def shorter_result(binder: Binder, node: Node) -> Receipt | None:
    """The one that is equal but for the nearest smaller value. No value counts as the largest."""
    name, binding = next(iter(node.spec.grows[-1:]), None), node.bound
    if name is None or binding.why == "forced" or binding.resume_from or binding.folder.exists():
        return None
    goal, rest = _split(binding.identity, name)
    paths = binder.root.receipts_folder.glob(f"{node.spec.name}-{'[0-9a-f]' * 16}*.json")
    shorter = []
    for receipt in filter(None, (binder.receipt(ResultId.parse(path.stem)) for path in paths)):
        reached, others = _split(receipt.identity, name)
        if others == rest and reached < goal and not receipt.attempt.edited:
            shorter.append((reached, receipt.result.generation, receipt))
    shorter.sort(key=lambda item: item[:2], reverse=True)
    return next((r for _, _, r in shorter if not binder.why_unusable(node.spec, r, node.folders())), None)


def _split(identity: Json, name: str) -> tuple[float, Json]:
    """How far it goes, and all else."""
    args = identity.get("args")
    if not isinstance(args, dict) or name not in args:
        return math.inf, identity
    try:
        value = float(args[name][-1].rpartition("=")[2])
    except ValueError:
        value = math.nan
    return value, {**identity, "args": {other: words for other, words in args.items() if other != name}}
