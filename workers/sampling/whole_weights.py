"""A whole model's weights as an engine takes them: on the host, and named as in the checkpoint."""

import torch

from workers.models import quantization
from workers.models.adapters import is_text_part
from workers.models.policy import Policy
from workers.models.snapshots import TrainedWeights

Weights = dict[str, torch.Tensor]


class WholeWeights:
    """It reads the model's layout at once, since a pass in another thread may swap a sharded model's tensors."""

    def __init__(self, policy: Policy) -> None:
        self._policy, model = policy, policy.model
        self._prefix = "model.language_model." if is_text_part(policy) else "model."
        adapter = policy.adapter.base_model.prefix if policy.adapter else None
        # A tied head goes under both its names, since an engine may hold the two apart.
        self._parameters = {
            name.replace(".base_layer.", "."): tensor
            for name, tensor in model.named_parameters(remove_duplicate=False)
            if not (adapter and adapter in name)
        }
        saved = model.state_dict().keys()
        self._buffers = {name: tensor.cpu() for name, tensor in model.named_buffers() if name in saved}

    def of_snapshot(self, trained: TrainedWeights) -> Weights:
        """Of a policy that trains all of them."""
        first_names: dict[int, str] = {}
        return self._as_in_checkpoint(
            {name: trained[first_names.setdefault(id(tensor), name)] for name, tensor in self._parameters.items()}
        )

    def dequantized(self) -> Weights:
        """The base that QLoRA trains on: what its 4 bits stand for, in the dtype that it computes in."""
        dtype = self._policy.dtype
        restored = {name: tensor.to("cpu", dtype) for name, tensor in quantization.dequantized(self._policy)}
        return self._as_in_checkpoint(
            {
                name: restored[name] if name in restored else tensor.detach().to("cpu", dtype)
                for name, tensor in self._parameters.items()
            }
        )

    def _as_in_checkpoint(self, parameters: Weights) -> Weights:
        return {
            self._prefix + name.removeprefix("model.") if name.startswith("model.") else name: tensor
            for name, tensor in (parameters | self._buffers).items()
        }
