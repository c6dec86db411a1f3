"""A recipe is all that decides a run's result. A run can go on under another only if that merely goes further."""

from collections.abc import Callable
from dataclasses import dataclass

from workers.stage.files import JsonObject


@dataclass(frozen=True)
class Growth:
    """The settings of a run that only say how far it goes."""

    lengths: tuple[str, ...] = ()
    """Those that give the number of steps. The first that is set counts."""
    obstacle: str | None = None
    """Why a longer run would not pass through the states of a shorter one, in words for the user."""
    limit: str | None = None
    """One that only ends the run early. Null is its highest value."""
    is_limit_stop: Callable[[str | None], bool] = lambda stop_reason: False
    """Whether `limit` ended a run with this stop reason."""

    def raised_lengths(self, earlier: JsonObject, recipe: JsonObject) -> list[str]:
        both = (name for name in self.lengths if None not in (earlier.get(name), recipe.get(name)))
        return [name for name in both if recipe[name] > earlier[name]]

    def with_raised_limit(self, earlier: JsonObject, recipe: JsonObject) -> JsonObject:
        """`earlier`, with `recipe`'s limit if that is higher."""
        if (limit := self.limit) is None or earlier.get(limit) is None:
            return earlier
        is_raised = recipe[limit] is None or recipe[limit] > earlier[limit]
        return earlier | {limit: recipe[limit]} if is_raised else earlier

    def differences(self, earlier: JsonObject, recipe: JsonObject) -> list[str]:
        """The names in `earlier` that have another value in `recipe`, other than to go further."""
        longer, earlier = self.raised_lengths(earlier, recipe), self.with_raised_limit(earlier, recipe)
        return [name for name, value in earlier.items() if recipe.get(name) != value and name not in longer]
