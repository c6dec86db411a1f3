"""Matrix products in fp32 on x86 CPUs, each through the library and in the order that is fastest for it.

torch multiplies with MKL, which is the faster but for one thing: it leaves AVX-512 unused on AMD's processors.
Those that have it get oneDNN, which torch also ships. Weights may be held in bf16, and are upcast as they are used.
"""

import functools
import os
from collections.abc import Callable

import torch

from workers.models.cpu.idle_cores import borrowing

_HAS_MKL: bool = torch.backends.mkl.is_available()  # type: ignore[no-untyped-call]
ON_INTEL = "Intel" in str(torch.cpu.get_capabilities().get("cpu_name"))
USES_MKL = _HAS_MKL and (ON_INTEL or torch.backends.cpu.get_cpu_capability() != "AVX512")
# With so few rows it is faster to let the library repack the rows than the weights. On AMD's, MKL gains nothing.
_FEW_FOR_MKL, _FEW_FOR_ONEDNN = range(5, 49 if ON_INTEL else 0), range(65)
# So many rows or columns of a weight are upcast at a time, and are still in the processor's cache when they are used.
_UPCAST_CHUNK = 2048
# torch and oneDNN each keep a kernel for the last 1,024 shapes, which takes over 1 GB when passes vary in size.
# A pass needs about 15. They read these at the first product.
for _variable in ("LRU_CACHE_CAPACITY", "ONEDNN_PRIMITIVE_CACHE_CAPACITY"):
    os.environ.setdefault(_variable, "64")


def on_x86() -> bool:
    has_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return has_vectors and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def has_few_rows(rows_ni: torch.Tensor) -> bool:
    return len(rows_ni) in (_FEW_FOR_MKL if USES_MKL else _FEW_FOR_ONEDNN)


def matmul(rows_ni: torch.Tensor, weight_oi: torch.Tensor, *, few_rows: bool = False) -> torch.Tensor:
    """`rows_ni @ weight_oi.T` in fp32. Call it with gradients off.

    Set `few_rows` where `has_few_rows` holds, and the weight is not a transposed view.
    """
    return borrowing(_FEW_ROWS if few_rows else _MANY_ROWS, rows_ni, weight_oi)


def _upcasting(multiply: Callable[..., torch.Tensor], rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    if weight_oi.dtype == torch.float32 or max(weight_oi.shape) <= _UPCAST_CHUNK:
        return multiply(rows_ni, weight_oi.float())
    outputs, inputs = weight_oi.shape
    rows_no = rows_ni.new_zeros(len(rows_ni), outputs)
    for at in range(0, max(outputs, inputs), _UPCAST_CHUNK):
        part = slice(at, at + _UPCAST_CHUNK)
        if outputs >= inputs:
            rows_no[:, part] = multiply(rows_ni, weight_oi[part].float())
        else:
            rows_no += multiply(rows_ni[:, part], weight_oi[:, part].float())
    return rows_no


def _swapped_matmul(rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    # With gaps between the rows, as in a slice, oneDNN would take its reference kernel, hundreds of times slower.
    return _matmul(weight_oi, rows_ni.contiguous()).T.contiguous()


def _matmul(rows_ni: torch.Tensor, weight_oi: torch.Tensor) -> torch.Tensor:
    if USES_MKL:
        return torch.nn.functional.linear(rows_ni, weight_oi)
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(rows_ni, weight_oi, None, "none", [], "")
    return result


_FEW_ROWS, _MANY_ROWS = functools.partial(_upcasting, _swapped_matmul), functools.partial(_upcasting, _matmul)
