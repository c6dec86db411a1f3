"""A recipe is all that decides a run's result. A run can go on under another only if that merely raises its limit."""

from workers.stage.files import JsonObject


def with_raised_limit(earlier: JsonObject, recipe: JsonObject, limit: str | None) -> JsonObject:
    """`earlier`, with `recipe`'s value of the setting `limit` if that is higher. Null is the highest."""
    if limit is None or earlier.get(limit) is None:
        return earlier
    is_raised = recipe[limit] is None or recipe[limit] > earlier[limit]
    return earlier | {limit: recipe[limit]} if is_raised else earlier
