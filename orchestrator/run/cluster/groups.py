"""Ray's placement groups, which hold resources on several nodes at once or on none, whatever other jobs do."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence

from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from orchestrator.plan.resources import Resources


@contextlib.contextmanager
def reservation(
    request: Resources, unwanted: threading.Event, among: Sequence[Sequence[str]] = (), seconds: int | None = None
) -> Iterator[PlacementGroup | None]:
    """None if it is `unwanted` or `seconds` have passed first. `among` has the ids of the nodes for each part."""
    bundle = request.amounts() or {"memory": 1}  # Ray takes no empty one.
    selectors = [{"ray.io/node-id": f"in({','.join(ids)})"} for ids in among]
    group = placement_group([bundle] * request.nodes, "STRICT_SPREAD", bundle_label_selector=selectors or None)
    try:
        waits = itertools.takewhile(lambda _: not unwanted.is_set(), range(seconds) if seconds else itertools.count())
        yield group if any(group.wait(1) for _ in waits) and not unwanted.is_set() else None
    finally:
        remove_placement_group(group)


class GroupPlaceholder(threading.Thread):
    """Shows an autoscaler that so many distinct nodes are wanted. It gives them back as soon as it has them."""

    def __init__(self, request: Resources) -> None:
        super().__init__(daemon=True)
        self.unwanted = threading.Event()
        self._request = request
        self.start()

    def run(self) -> None:
        with reservation(self._request, self.unwanted):
            pass
