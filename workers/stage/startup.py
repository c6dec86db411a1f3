"""Importing torch and transformers makes a million objects that stay, and searching them for garbage takes seconds."""

import gc

_USUAL = gc.get_threshold()


def collect_rarely() -> None:
    gc.set_threshold(500_000)


def collect_as_usual() -> None:
    """Before a model runs, when garbage may hold tensors."""
    gc.set_threshold(*_USUAL)


def skip_last_collection() -> None:
    gc.freeze()
