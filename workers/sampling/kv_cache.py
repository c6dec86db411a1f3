"""The sampler's key-value caches: one that is written in place, and reordering and joining of any."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache, DynamicLayer

from workers.models.devices import to_device

_SPARE_TOKENS = 64


class InPlaceCache(Cache):
    """Transformers' `DynamicCache` copies all that it holds at every token. This writes into spare room."""


class InPlaceLayer(DynamicLayer):
    def __init__(self, keys_bgtd: torch.Tensor, values_bgtd: torch.Tensor, max_rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys_bgtd, values_bgtd)
        self._max_rows = max_rows
        self._allocate(keys_bgtd, values_bgtd)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append one token to each row."""
        if self._length == self._buffer.shape[3]:
            self._allocate(*self._view(len(key_states)))
        self._length += 1
        keys, values = self._view(len(key_states))
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        return keys, values

    def move(self, sources: torch.Tensor, targets: torch.Tensor, rows: int) -> None:
        if len(targets):
            held = self._buffer[:, :, :, : self._length]
            held.index_copy_(1, targets, held.index_select(1, sources))
        self._view(rows)

    def _allocate(self, keys_bgtd: torch.Tensor, values_bgtd: torch.Tensor) -> None:
        rows, groups, self._length, size = keys_bgtd.shape
        self._buffer = values_bgtd.new_empty(2, self._max_rows, groups, self._length + _SPARE_TOKENS, size)
        for place, states in zip(self._view(rows), (keys_bgtd, values_bgtd), strict=True):
            place.copy_(states)

    def _view(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = self._buffer[:, :rows, :, : self._length]
        return self.keys, self.values


def reorder_rows(cache: Any, parents: list[int], device: torch.device) -> None:
    """Give each row what the row `parents[row]` held. An `InPlaceCache` does not touch rows that keep their place."""
    if not isinstance(cache, InPlaceCache):
        cache.reorder_cache(to_device(parents, device))
        return
    moved = [row for row, parent in enumerate(parents) if row != parent]
    sources, targets = to_device([[parents[row] for row in moved], moved], device)
    layer: Any
    for layer in cache.layers:
        layer.move(sources, targets, len(parents))


def concatenate(parts: Sequence[Any]) -> Any:
    """One cache with the rows of all: keys and values, and the states of recurrent layers. It consumes `parts`."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(list(parts)) if first.ndim > 1 else first
    if isinstance(first, list | tuple):
        return type(first)(concatenate(items) for items in zip(*parts, strict=True))
    if isinstance(first, dict):
        return {name: concatenate([part[name] for part in parts]) for name in first}
    if hasattr(first, "reorder_cache") and not isinstance(first, type):  # A cache, or one of its layers.
        for name in list(vars(first)):
            setattr(first, name, concatenate([vars(part).pop(name) for part in parts]))
    return first
