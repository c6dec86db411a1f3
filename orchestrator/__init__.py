"""Runs sweeps of ordinary commands on Ray. It knows nothing of training. docs/reference/python.md has the API."""

# Every guard and helper process imports this package, so it imports nothing until a name is used. Not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from orchestrator.api import Status, Sweep
    from orchestrator.errors import UsageError

__all__ = ["Status", "Sweep", "UsageError"]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from orchestrator import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
