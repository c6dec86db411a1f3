"""A GPU for a machine without one. `device="cuda"` works, the numbers are real, and they stay on the CPU.

A tensor counts as the GPU's unless it was made without a device or moved to the CPU, and the two kinds may meet only
where CUDA lets them. It also counts operators, reads and tensors' bytes. It cannot see kernels, their speed, or NCCL.
It holds for the thread that entered it.
"""

import importlib
import os
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
aten = torch.ops.aten
_FACTORIES = {
    *(torch.tensor, torch.as_tensor, torch.empty, torch.zeros, torch.ones, torch.full, torch.arange, torch.eye),
    *(torch.rand, torch.randn, torch.randint, torch.randperm, torch.linspace),
}
_READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__"}
# The size of what these return depends on the data, so the host waits for it.
_WAITING = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.unique_dim, aten.equal}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_REAL_PLACES = {name: getattr(torch.Tensor, name) for name in ("device", "is_cuda", "is_cpu")}
_real_device = torch.Tensor.device.__get__


@dataclass
class Gpu:
    capacity: int
    operators: Counter = field(default_factory=Counter)
    """By name, without views, which launch no kernel."""
    reads: int = 0
    attention_heads: list = field(default_factory=list)
    """Of the queries and of the keys, in each call."""
    allocated: int = 0
    peak: int = 0
    limit: float = 1.0

    def allocate(self, storage):
        size = storage.nbytes()
        if self.allocated + size > self.limit * self.capacity:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        storage.counted = True
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        weakref.finalize(storage, self._free, size)

    def reset_peak(self, device=None):
        self.peak = self.allocated

    def _free(self, size):
        self.allocated -= size


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _on_gpu(tensor):
    with torch._C.DisableTorchFunction():
        return _real_device(tensor) == CPU and not hasattr(tensor.untyped_storage(), "on_host")


def _device(tensor):
    with torch._C.DisableTorchFunction():
        return CUDA if _on_gpu(tensor) else _real_device(tensor)


class _Operators(TorchDispatchMode):
    """Sees every operator, those of the backward pass too."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu
        self.destination = None
        """Where the call that is under way was told to put its result."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        given, operator = _tensors((args, kwargs)), func.overloadpacket
        on_gpu = [_on_gpu(tensor) for tensor in given]
        if not self.destination and any(on_gpu) and operator is not aten.copy_:
            indices = _tensors(args[1]) if operator in _INDEXING and on_gpu[0] else []
            for tensor, there in zip(given, on_gpu, strict=True):
                if not there and tensor.ndim and not any(tensor is index for index in indices):
                    raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got cuda:0 and cpu")
        # Its CPU kernels are Python, which must see where the numbers really are.
        with mock.patch.multiple(torch.Tensor, **_REAL_PLACES) if func.namespace == "bitsandbytes" else nullcontext():
            result = func(*args, **kwargs or {})
        to_host = self.destination == CPU if self.destination else bool(given) and not any(on_gpu)
        if any(on_gpu) or not to_host:
            self._gpu.operators[operator.__name__] += not (func.is_view or operator is aten._unsafe_view)
            by_mask = operator in _INDEXING and any(index.dtype == torch.bool for index in _tensors(args[1]))
            self._gpu.reads += operator in _WAITING or by_mask
        old = {id(tensor.untyped_storage()) for tensor in given if operator is not aten.lift_fresh}
        for tensor in _tensors(result):
            storage = tensor.untyped_storage()
            if _on_gpu(tensor) and id(storage) not in old and not hasattr(storage, "counted"):
                if to_host:
                    storage.on_host = True
                else:
                    self._gpu.allocate(storage)
        return result


class _Devices(TorchFunctionMode):
    """Sees the calls that name a device, or that take numbers off one."""

    def __init__(self, gpu, operators):
        super().__init__()
        self._gpu, self._operators = gpu, operators

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "backward":  # Checkpointed layers run their Python again in it.
            edge, gradient = torch.autograd.graph.get_gradient_edge(args[0]), torch.ones_like(args[0])
            with self:
                return torch.autograd.backward([edge], [gradient])  # Given no tensor, it does not come back here.
        if name in ("to", "cpu", "cuda"):
            return self._move(name, *args, **kwargs)
        kwargs.pop("pin_memory", None)
        if name == "pin_memory":
            return args[0]
        if name == "scaled_dot_product_attention":
            self._gpu.attention_heads.append((args[0].shape[1], args[1].shape[1]))
        if name in _READS and _on_gpu(args[0]):
            self._gpu.reads += 1
        if name == "numpy" and _on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        wanted = kwargs.get("device")
        if wanted is None and func in _FACTORIES and not _tensors(args[:1]):
            wanted = CPU
        if name == "new_tensor" and wanted is None:
            wanted = _device(args[0])
        if wanted is None or name.startswith("_") or torch.device(wanted).type == "meta":
            return func(*args, **kwargs)
        with self._going_to(wanted):
            return func(*args, **kwargs | ({"device": CPU} if kwargs.get("device") is not None else {}))

    def _move(self, name, tensor, *args, copy=False, **kwargs):
        if name != "to":
            wanted, dtype = torch.device(name), None
        elif args and isinstance(args[0], torch.Tensor):
            wanted, dtype = _device(args[0]), args[0].dtype
        else:
            wanted, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if wanted is not None and wanted.type == "meta":
            return tensor.to(wanted, dtype)
        # Weights that are mapped from a file were never allocated here.
        is_mapped = _on_gpu(tensor) and not hasattr(tensor.untyped_storage(), "counted")
        if wanted is None or (wanted.type == _device(tensor).type and not is_mapped):
            return tensor.to(dtype or tensor.dtype, copy=copy)
        self._gpu.reads += wanted.type == "cpu"
        with self._going_to(wanted):
            return tensor.to(dtype or tensor.dtype, copy=True)

    @contextmanager
    def _going_to(self, device):
        self._operators.destination = CPU if torch.device(device).type == "cpu" else CUDA
        try:
            yield
        finally:
            self._operators.destination = None


@contextmanager
def simulated_gpu(capacity=16 * 10**9, bf16=True):
    with suppress(ImportError):
        importlib.import_module("bitsandbytes")  # Later, it would go looking for CUDA's libraries.
    gpu = Gpu(capacity)
    card = SimpleNamespace(name="Simulated GPU", total_memory=capacity, major=8 if bf16 else 7, minor=0)
    answers = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "is_bf16_supported": lambda including_emulation=True: bf16,
        "get_device_properties": lambda device=None: card,
        "get_device_name": lambda device=None: card.name,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "mem_get_info": lambda device=None: (capacity - gpu.allocated, capacity),
        "memory_allocated": lambda device=None: gpu.allocated,
        "memory_reserved": lambda device=None: gpu.allocated,
        "max_memory_allocated": lambda device=None: gpu.peak,
        "reset_peak_memory_stats": gpu.reset_peak,
        "set_per_process_memory_fraction": lambda share, device=None: setattr(gpu, "limit", share),
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(("set_device", "synchronize", "empty_cache", "manual_seed_all"), lambda *_: None),
    }
    places = {
        "device": property(_device),
        "is_cuda": property(_on_gpu),
        "is_cpu": property(lambda tensor: _device(tensor) == CPU),
    }
    operators = _Operators(gpu)
    with ExitStack() as stack:
        stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        stack.enter_context(mock.patch.multiple(torch.cuda, **answers))
        # In a CUDA build of torch, the optimizer would go on to ask the driver for its stream.
        stack.enter_context(mock.patch("torch.accelerator.current_accelerator", return_value=None))
        stack.enter_context(mock.patch.multiple(torch.Tensor, **places))
        stack.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))  # It would load in threads.
        stack.enter_context(operators)
        stack.enter_context(_Devices(gpu, operators))
        yield gpu
