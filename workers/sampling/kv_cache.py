"""A key-value cache that is written in place. The usual one copies all that it holds at every token."""

from typing import Any

import torch
from transformers import Cache, DynamicLayer

from workers.models.devices import to_device

_SPARE_TOKENS = 64


class InPlaceCache(Cache):
    def __init__(self, layers: list["InPlaceLayer"]) -> None:
        super().__init__(layers=list(layers))

    def reseat(self, parents: list[int], device: torch.device) -> None:
        """Give each row what the row `parents[row]` held. Rows that keep their place are not touched."""
        moved = [row for row, parent in enumerate(parents) if row != parent]
        sources, targets = to_device([[parents[row] for row in moved], moved], device)
        layer: Any
        for layer in self.layers:
            layer.move(sources, targets, len(parents))


class InPlaceLayer(DynamicLayer):
    def __init__(self, keys_bgtd: torch.Tensor, values_bgtd: torch.Tensor, most_rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lazy_initialization(keys_bgtd, values_bgtd)
        self._most_rows = most_rows
        self._store(keys_bgtd, values_bgtd)

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Append one token to each row."""
        if self._length == self._room.shape[3]:
            self._store(*self._show(len(key_states)))
        self._length += 1
        keys, values = self._show(len(key_states))
        keys[:, :, -1:], values[:, :, -1:] = key_states, value_states
        return keys, values

    def move(self, sources: torch.Tensor, targets: torch.Tensor, rows: int) -> None:
        if len(targets):
            held = self._room[:, :, :, : self._length]
            held.index_copy_(1, targets, held.index_select(1, sources))
        self._show(rows)

    def _store(self, keys_bgtd: torch.Tensor, values_bgtd: torch.Tensor) -> None:
        rows, groups, self._length, size = keys_bgtd.shape
        self._room = values_bgtd.new_empty(2, self._most_rows, groups, self._length + _SPARE_TOKENS, size)
        for place, states in zip(self._show(rows), (keys_bgtd, values_bgtd), strict=True):
            place.copy_(states)

    def _show(self, rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys, self.values = self._room[:, :rows, :, : self._length]
        return self.keys, self.values
