"""The processes that train one model together. Without torchrun there is one, and all of this does nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from workers.training.launch import RENDEZVOUS_VARIABLE

T = TypeVar("T")
# Small tensors are summed as one, in a copy of at most so many numbers.
_BUCKET_SIZE = 2**26
# A rank waits while another samples long replies or calls a slow reward. A stage's `timeout` guards against hangs.
_TIMEOUT = timedelta(hours=6)


@dataclass
class Ranks:
    rank: int = 0
    world_size: int = 1
    before_collective: Callable[[], None] = lambda: None
    """Called before each collective. A sharded model joins there in the passes that other ranks have left."""

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.rank == 0

    def shard(self, items: Sequence[T]) -> Sequence[T]:
        """This rank's part. The parts are consecutive, so `all_gather` restores the order."""
        return items[len(items) * self.rank // self.world_size : len(items) * (self.rank + 1) // self.world_size]

    def all_gather(self, items: list[T]) -> list[T]:
        if self.world_size == 1:
            return items
        self.before_collective()
        parts: list[Any] = [None] * self.world_size
        distributed.all_gather_object(parts, items)
        return [item for part in parts for item in part]

    def barrier(self) -> None:
        """Return once every rank has come here."""
        self.all_gather([None])

    def all_reduce(self, tensors: list[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        if self.world_size == 1:
            return
        self.before_collective()
        for bucket in _buckets(tensors):
            if len(bucket) == 1:
                distributed.all_reduce(bucket[0])
                continue
            flat = torch.cat([tensor.flatten() for tensor in bucket])
            distributed.all_reduce(flat)
            for tensor, total in zip(bucket, torch.split(flat, [tensor.numel() for tensor in bucket]), strict=True):
                tensor.copy_(total.view_as(tensor))


def _buckets(tensors: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.numel() > _BUCKET_SIZE:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.numel()
    yield bucket


@contextmanager
def process_group(device: torch.device) -> Iterator[Ranks]:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        yield Ranks()
        return
    rank, world_size, store = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), None
    if file := os.environ.get(RENDEZVOUS_VARIABLE):
        store = distributed.FileStore(file, world_size)  # type: ignore[attr-defined]
        store.set_timeout(_TIMEOUT)
    backend = "nccl" if device.type == "cuda" else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=_TIMEOUT)
    yield Ranks(rank, world_size)
    # Not after a failure, when the other ranks may never come to it.
    distributed.destroy_process_group()
