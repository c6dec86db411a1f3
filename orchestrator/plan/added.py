"""The trials that `add` has given a sweep, as the planner needs them."""

import itertools
from collections.abc import Callable, Mapping

from orchestrator.errors import UsageError
from orchestrator.plan.overrides import Override, parse_override
from orchestrator.plan.plan import Addition, Params


class Added:
    def __init__(
        self, additions: list[Addition], options: Callable[[str], list[str]], listed: Mapping[str, str]
    ) -> None:
        """`listed` has, by axis, the setting that lists its values."""
        self._additions = additions
        self.points = [point for addition in additions for point in addition["points"]]
        self.search_trials = max((addition["search_trials"] or 0 for addition in additions), default=0)
        for axis, setting in listed.items():
            if any(setting in point for point in self.points):
                raise UsageError(f"{setting} lists the values of the axis {axis}. To add one, write {axis}=VALUE.")
        self._given: list[tuple[Params, list[Override], list[str]]] = []
        for addition in additions:
            overrides = [parse_override(text, options) for text in addition["overrides"]]
            self._given += zip(addition["points"], itertools.repeat(overrides), addition["amendments"])

    def given_to(self, params: Params) -> tuple[list[Override], list[str]]:
        """The overrides that added a trial, and the amendments that it started with. Both are empty for any other."""
        # A round of halving has an added point's values, and a budget beside them.
        matching = ((given, amended) for point, given, amended in self._given if point.items() <= params.items())
        return next(matching, ([], []))

    def for_a_new_launch(self, is_allowed: Callable[[Params], bool]) -> list[Addition]:
        """Without what reruns had amended, and without the points that the config no longer allows."""
        kept = ((addition, list(filter(is_allowed, addition["points"]))) for addition in self._additions)
        return [{**addition, "points": points, "amendments": [[] for _ in points]} for addition, points in kept]
