"""Runs a matrix product on the cores that no other stage is using, where that changes no bit of it.

Only products borrow them: the number of threads changes how torch's sums and activations round. It can change a product
too, so each layout is first computed both ways. What is assumed is that the order of its additions depends on the
layout and the number of threads, and not on the values.
"""

import ctypes
import functools
import os
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path

import torch

_READS_A_SECOND, _MAX_THREADS = 5, 8
# A smaller weight is multiplied in less time than it takes to wake a thread.
_MIN_WEIGHT_SIZE = 100_000
# Threads wait for one another, so a core that another program keeps busy costs time. This much ends the loan.
_SECONDS_TO_LOSE = 0.005
# These setters act on the calling thread alone. `torch.set_num_threads` also reaches any thread that starts meanwhile.
_TORCH = ctypes.CDLL(torch._C.__file__)
_CAN_SET_THREADS = hasattr(_TORCH, "omp_set_num_threads") and hasattr(_TORCH, "MKL_Set_Num_Threads_Local")

_Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]
_seconds_alone: dict[Hashable, float | None] = {}
"""For each layout that was compared, how long it takes without borrowing. None if borrowing changes its result."""


@dataclass
class _Loan:
    """Lasts until the file is read again."""

    threads: int
    seconds_to_lose: float


def borrowing(product: _Product, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Exactly `product(rows, weight)`."""
    started = time.perf_counter()
    loan, own = _loan(int(started * _READS_A_SECOND)), torch.get_num_threads()
    if loan.threads <= own or loan.seconds_to_lose < 0 or weight.numel() < _MIN_WEIGHT_SIZE:
        return product(rows, weight)
    # Zeros are the same in any order, so a comparison says nothing of the rows in which it had them.
    layout: tuple[Hashable, ...] = product, own, loan.threads, (rows[:, 0] == 0).numpy().tobytes()
    layout += tuple((each.shape, each.stride(), each.dtype, each.data_ptr() % 64) for each in (rows, weight))
    alone = _seconds_alone.get(layout)
    result = _on_threads(loan.threads, product, rows, weight) if alone else product(rows, weight)
    seconds = time.perf_counter() - started
    if alone:
        loan.seconds_to_lose += alone - seconds
    elif layout not in _seconds_alone and result.any():
        is_same = torch.equal(result, _on_threads(loan.threads, product, rows, weight))
        _seconds_alone[layout] = seconds if is_same else None
    return result


@functools.lru_cache(maxsize=1)
def _loan(_tick: int) -> _Loan:
    """By the file in which the orchestrator keeps the cores that this stage may use now. Its ranks share them."""
    try:
        cores = int(Path(os.environ["ORCHESTRATOR_CPUS_FILE"]).read_bytes())
    except (KeyError, OSError, ValueError):
        return _Loan(0, 0)
    cores = min(cores, _MAX_THREADS, len(os.sched_getaffinity(0))) if _CAN_SET_THREADS else 0
    return _Loan(cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), _SECONDS_TO_LOSE)


def _on_threads(threads: int, product: _Product, rows: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    own, mkls_own = torch.get_num_threads(), _TORCH.MKL_Set_Num_Threads_Local(threads)
    try:
        _TORCH.omp_set_num_threads(threads)
        return product(rows, weight)
    finally:
        _TORCH.omp_set_num_threads(own)
        _TORCH.MKL_Set_Num_Threads_Local(mkls_own)
