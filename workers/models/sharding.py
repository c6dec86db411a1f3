"""A model whose weights are spread over the ranks by torch's FSDP2. Each holds some of the rows of every tensor.

A pass gathers each layer from all the ranks, so all must run as many passes, though their work is uneven. Each pass is
therefore announced, and a rank that has none left runs empty ones until the others are done.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import distributed
from transformers.modeling_layers import GradientCheckpointingLayer

T = TypeVar("T")


class Sharding:
    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        """Moves `model` from the host to `device` a layer at a time. Trained weights are held in fp32."""
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        self.shards: int = distributed.get_world_size()
        self._model, self._device, self._root = model, device, _Root(model)
        mesh = distributed.device_mesh.init_device_mesh(device.type, (self.shards,))
        precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        layers = [layer for layer in model.modules() if isinstance(layer, GradientCheckpointingLayer)]
        for module in [*reversed(layers), self._root]:
            for weight in module.parameters():
                if weight.requires_grad and weight.dtype != torch.float32:
                    weight.data = weight.data.float()
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=precision, reshard_after_forward=True)
            # Each rank's loss is divided by the size of the whole batch already.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
        self._empty_pass(trains=False)  # FSDP settles where its shards lie at the first.

    def run(self, compute: Callable[[], T]) -> T:
        """`compute` goes through the whole model once. With gradients on, one backward pass must follow."""
        trains = torch.is_grad_enabled()
        self._announce(not trains, trains)
        result: T = self._root(compute)
        return result

    def catch_up(self) -> None:
        """Run empty passes until no rank has a real one left. It must come before any other collective."""
        while any(kinds := self._announce(False, False)):
            self._empty_pass(trains=kinds[1])

    def _announce(self, scores: bool, trains: bool) -> list[bool]:
        counts = torch.tensor([scores, trains], dtype=torch.int32, device=self._device)
        distributed.all_reduce(counts)
        kinds = [count > 0 for count in counts.tolist()]
        assert not all(kinds), "one rank trains while another only scores"
        return kinds

    def _empty_pass(self, *, trains: bool) -> None:
        tokens = torch.zeros(1, 2, dtype=torch.int64, device=self._device)
        with torch.set_grad_enabled(trains):
            nothing = self._root(lambda: self._model(input_ids=tokens, use_cache=False).logits.float().mean() * 0)
            if trains:
                nothing.backward()


class _Root(torch.nn.Module):
    """Keeps the embeddings and the head whole for all of a computation, which may call them apart from the model."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], Any]) -> Any:
        result = compute()
        # FSDP hooks the backward pass to this tensor, and warns of wrong gradients if it is a view.
        return result.clone() if isinstance(result, torch.Tensor) and result.requires_grad else result


def local_part(tensor: Any) -> torch.Tensor:
    """The rows that this rank holds, not copied. Of a tensor that is not sharded, itself."""
    with torch.no_grad():
        part: torch.Tensor = tensor.to_local().detach() if _is_sharded(tensor) else tensor
    return part


def whole(tensor: Any) -> torch.Tensor:
    """The tensor, gathered from its shards if it has any. Every rank must ask."""
    found: torch.Tensor = tensor.full_tensor() if _is_sharded(tensor) else tensor
    return found


def own_rows(parts: Sequence[torch.Tensor], like: torch.Tensor) -> torch.Tensor:
    """Of a tensor that was saved in any number of consecutive `parts`, a copy of the rows that `like` holds here."""
    if not _is_sharded(like):
        return torch.cat(list(parts)) if len(parts) > 1 else parts[0].clone()
    rows = math.ceil(len(like) / distributed.get_world_size())
    start, pieces = rows * distributed.get_rank(), []
    for part in parts:
        pieces.append(part[max(start, 0) : max(start + rows, 0)])
        start -= len(part)
    return torch.cat(pieces)


def _is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "full_tensor")  # Importing DTensor would cost every stage a second.
