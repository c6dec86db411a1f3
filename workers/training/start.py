"""The weights that a training stage starts from, and where they are put: whole on every rank, or sharded."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from workers.models.artifact import WEIGHTS_FOLDERS, Artifact, find_base
from workers.models.devices import compute_dtype, granted_share
from workers.models.loading import read_config
from workers.models.memory import Footprint, fits_without_estimate, lora_options_of
from workers.models.policy import Policy, load_policy, load_trained
from workers.models.tuning import USUAL_LORA, USUAL_RANK, LoraOptions, Tuning
from workers.models.weights import files_in, parameter_count
from workers.stage.errors import StageError
from workers.training.memory_need import needs_shards
from workers.training.ranks import Ranks

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings


@dataclass(frozen=True)
class Start:
    tuning: Tuning = "lora"
    trained: Artifact | None = None
    """The weights to go on with. None is the base model, with a new adapter unless `tuning` is full."""
    lora_rank: int = USUAL_RANK
    lora_alpha: int = 32
    lora: LoraOptions = USUAL_LORA

    @classmethod
    def going_on_with(cls, trained: Artifact) -> "Start":
        return cls(trained.tuning, trained)

    def load(self, settings: "TrainingSettings", ranks: Ranks, device: torch.device) -> Policy:
        self._require_own_folder(settings)
        shards = ranks.world_size > 1 and any(ranks.all_gather([self.wants_shards(settings, device)]))
        if shards and self.tuning == "qlora":
            raise StageError("4-bit weights cannot be sharded. Unset shard, or set model.tuning=lora.")
        if self.trained:
            policy = load_trained(settings, self.trained, trainable=True, tuning=self.tuning, on_host=shards)
        else:
            policy = load_policy(settings, self.tuning, on_host=shards)
            if self.tuning != "full":
                policy.add_lora(self.lora_rank, self.lora_alpha, settings.seed, self.lora)
        # Only a rank that computes in fp16 scales its loss, so the sum of their gradients would be wrong.
        if len(dtypes := set(ranks.all_gather([str(policy.dtype).removeprefix("torch.")]))) > 1:
            raise StageError(
                f"the stage's GPUs differ, and would compute in {' and '.join(sorted(dtypes))}. "
                "Set gpu_dtype=float16 or float32, or choose one kind with resources.accelerator."
            )
        if shards:
            print(f"Sharding the weights and the optimizer over {ranks.world_size} ranks", flush=True)
            ranks.before_collective = policy.shard(device).catch_up
        return policy

    def _require_own_folder(self, settings: "TrainingSettings") -> None:
        read = self.trained.folder if self.trained else find_base(settings.model).folder
        if self.tuning == "full" and read.resolve() == (settings.output_dir / WEIGHTS_FOLDERS["full"]).resolve():
            raise StageError(f"training would overwrite {read}, which it starts from. Give another output folder.")

    def wants_shards(self, settings: "TrainingSettings", device: torch.device) -> bool:
        if settings.shard is not None or device.type != "cuda" or self.tuning == "qlora":
            return bool(settings.shard)
        base = find_base(settings.model)
        config = read_config(base)
        dtype = str(compute_dtype(device, config.model_type, settings.gpu_dtype)).removeprefix("torch.")
        card = torch.cuda.get_device_properties(device).total_memory * granted_share(1.0)
        rank, lora = self.lora_rank, self.lora
        if self.trained and self.tuning != "full":
            rank, lora = self.trained.adapter_config.get("r", rank), lora_options_of(self.trained.adapter_config)
        if footprint := Footprint.from_config(config.to_dict(), rank, dtype, self.tuning, lora=lora):
            return needs_shards(footprint, settings, card)
        parameters = parameter_count(base.folder, files_in(base.folder, base.id))
        return not fits_without_estimate(parameters or 0, dtype, self.tuning, card)
