"""Saves a model with its adapter folded in, in a type that does not round away what training taught it."""

import gc
import json
import logging
import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import psutil
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from peft.tuners.lora import LoraLayer
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from workers.data.problem import read_split
from workers.models.artifact import Artifact, find_base
from workers.models.loading import loading_options
from workers.models.policy import Policy, load_policy, load_trained
from workers.models.quantization import quantized_weights, rounded_to_4_bits
from workers.models.saving import for_serving
from workers.models.settings import ModelStageSettings
from workers.models.weights import copy_model
from workers.stage.errors import StageError
from workers.stage.files import replacing_folder, write_result

_PROBES, _PROBE_TOKENS, _COMPARED_POSITIONS = 4, 256, 16
# A float32 merge that moves the logits by more than this share of their spread is wrong, not rounded.
_FLOAT32_TOLERANCE = 1e-3
_SHARD_BYTES = 500_000_000
_MOST_BORROWED_THREADS = 8
_REMEDIES = ("Use the adapter, or merge.dtype=float32", "Set merge.dtype=auto")


class MergeMetrics(TypedDict):
    """How far merging moved the logits. A relative gap is a share of how far training, or its last stage, did."""

    logit_gap: float
    max_logit_gap: float
    relative_gap: float | None
    rl_relative_gap: float | None
    top_token_agreement: float


def save_merged(
    settings: ModelStageSettings, model: Artifact, earlier: Artifact | None, asked_dtype: str, max_relative_gap: float
) -> None:
    """Write the files of `merge`. What `model` has learned since `earlier` must survive too."""
    if model.tuning == "full" and asked_dtype in ("auto", _saved_dtype(model.folder)):
        _hand_on_full(settings, model)
        return
    merger = _Merger(settings, model, earlier)
    merged = replace(model, base=merger.source).child("merge", "full", settings.output_dir)
    dtype = _saved_dtype(merger.source.folder) if asked_dtype == "auto" else asked_dtype
    warnings = []
    while True:
        metrics = merger.merge(dtype, merged.folder)
        gap = max(metrics["relative_gap"] or 0, metrics["rl_relative_gap"] or 0)
        lost = dtype != "float32" and gap > max_relative_gap
        if lost:
            remedy = "Saved in float32 instead" if asked_dtype == "auto" else _REMEDIES[model.tuning == "full"]
            warnings.append(
                f"{dtype} loses the update: rounding moves the logits {gap:.0%} as far as training. {remedy}"
            )
        if not lost or asked_dtype != "auto":
            break
        dtype = "float32"
    print(f"Merged in {dtype}. The logits are within {metrics['max_logit_gap']:.2g} of the adapter's")
    for warning in warnings:
        print(f"Warning: {warning}")
    merged.write(settings.output_dir)
    outcome = {"dtype": dtype, "update_lost": lost, "warnings": warnings}
    write_result(settings.output_dir, {**merged.base.fields(), **metrics, **outcome})


def _hand_on_full(settings: ModelStageSettings, model: Artifact) -> None:
    """The very weights that were trained, so there is no gap to measure."""
    merged = replace(model, base=find_base(settings.model)).child("merge", "full", settings.output_dir)
    if merged.folder.resolve() == model.folder.resolve():
        raise StageError(f"{model.folder} holds full weights already, and there is nothing to merge.")
    with replacing_folder(merged.folder) as partial:
        copy_model(model.folder, partial)
    print("All weights were trained, so there is nothing to merge: the model is handed on as it is")
    merged.write(settings.output_dir)
    outcome = {"dtype": _saved_dtype(model.folder), "update_lost": False, "warnings": []}
    write_result(
        settings.output_dir, {**merged.base.fields(), **dict.fromkeys(MergeMetrics.__annotations__), **outcome}
    )


def _saved_dtype(folder: Path) -> str:
    config = AutoConfig.from_pretrained(folder)
    return str(config.get_text_config().dtype or config.dtype or "float32").removeprefix("torch.")


def use_threads(wanted: int | None) -> None:
    """Idle cores are borrowed. To reserve them would bar a small cluster, and keep its GPU's stages waiting."""
    loads = psutil.cpu_percent(0.1, percpu=True)
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(loads))
    idle = sum(load < 50 for core, load in enumerate(loads) if core in allowed)
    torch.set_num_threads(wanted or max(torch.get_num_threads(), min(idle, _MOST_BORROWED_THREADS)))


class _Merger:
    """Compares what it saves with the unmerged adapter. It holds one copy of the model at a time."""

    def __init__(self, settings: ModelStageSettings, trained: Artifact, earlier: Artifact | None) -> None:
        self._settings, self._trained = settings, trained
        self.source = find_base(settings.model)
        problems = read_split(settings.corpus, "validation")[:_PROBES]
        policy = load_policy(settings, "qlora" if trained.tuning == "qlora" else "lora")
        self._probes = []
        for problem in problems:
            samples = policy.renderer.samples_of(problem, policy.max_length)
            tokens = samples[0].tokens if samples else policy.renderer.prompt(problem.messages)
            self._probes.append(tokens[-min(_PROBE_TOKENS, policy.max_length) :])
        self._base, self._earlier = self._logits(policy.model), None
        if earlier:
            del policy
            gc.collect()
            self._earlier = self._logits(load_trained(settings, earlier).model)

    def merge(self, dtype: str, folder: Path) -> MergeMetrics:
        with replacing_folder(folder) as partial:
            wanted, is_sharded = self._save(dtype, partial)
            gc.collect()
            got = self._logits(_load_in_float32(partial, offloaded=is_sharded))
            if not got.isfinite().all():
                raise StageError(f"the model gives non-finite logits once merged in {dtype}. Set merge.dtype=float32.")
            gap = _rms(got - wanted)
            if dtype == "float32" and gap > _FLOAT32_TOLERANCE * _rms(wanted):
                raise StageError(
                    f"the adapter in {self._trained.folder} cannot be merged: even in float32 the logits move by "
                    f"{gap:.2g}. Use it unmerged, and set stages.merge.enabled=false."
                )

        def relative_to(start: torch.Tensor | None) -> float | None:
            return gap / learned if start is not None and (learned := _rms(wanted - start)) else None

        return {
            "logit_gap": gap,
            "max_logit_gap": (got - wanted).abs().max().item(),
            "relative_gap": relative_to(self._base),
            "rl_relative_gap": relative_to(self._earlier),
            "top_token_agreement": (got.argmax(-1) == wanted.argmax(-1)).float().mean().item(),
        }

    def _save(self, dtype: str, folder: Path) -> tuple[torch.Tensor, bool]:
        """Returns the logits of the unmerged adapter, and whether the model was never whole in float32."""
        gc.collect()
        trained = self._trained
        policy = load_trained(self._settings, trained)
        logits = self._logits(policy.model)
        if not logits.isfinite().all():
            raise StageError(f"the model in {trained.folder} gives non-finite logits. Lower the learning rate.")
        if quantized := set(quantized_weights(policy.model)):
            # PEFT would round the merge to 4 bits again. So it goes into plain weights, with the 4-bit ones' values.
            del policy
            gc.collect()
            policy = load_trained(self._settings, trained, tuning="lora")
        model = policy.model
        # Weights are still in bf16 only for Llama, Qwen2 or Qwen3, and under an adapter only for a plain LoRA.
        is_sharded = any(weight.dtype == torch.bfloat16 for weight in model.parameters()) and bool(policy.adapter)
        with for_serving(model, policy.renderer, folder):
            if is_sharded:
                _save_merged_shards(policy.adapter, getattr(torch, dtype), folder, quantized)
            else:
                _merged(policy, quantized).to(getattr(torch, dtype)).save_pretrained(folder)
        return logits, is_sharded

    def _logits(self, model: Any) -> torch.Tensor:
        """Centred, because a shift of all logits changes no probability."""
        with torch.no_grad():
            rows = [model(torch.tensor([probe])).logits[0, -_COMPARED_POSITIONS:].clone() for probe in self._probes]
        logits_tv = torch.cat(rows)
        return logits_tv - logits_tv.mean(-1, keepdim=True)


def _load_in_float32(folder: Path, *, offloaded: bool) -> Any:
    """An offloaded model reads each layer from its file for the moment of its use."""
    options = loading_options(AutoConfig.from_pretrained(folder))
    if offloaded:
        logging.getLogger("accelerate.big_modeling").setLevel(logging.ERROR)  # It warns of what was asked for.
        options["device_map"] = {"model.embed_tokens": "disk", "model.layers": "disk", "lm_head": "disk"}
        options["device_map"] |= {"model.norm": "cpu", "model.rotary_emb": "cpu"}  # Accelerate wants some in memory.
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def _merged(policy: Policy, quantized: Collection[str]) -> Any:
    if not policy.adapter:
        return policy.model
    for name, weight in policy.model.named_parameters():
        if name.replace(".base_layer", "") in quantized:
            weight.data = rounded_to_4_bits(weight.data)
    _untie_if_adapted(policy)
    return policy.adapter.merge_and_unload()


def _untie_if_adapted(policy: Policy) -> None:
    """With tied embeddings, an update folded into the head would change the inputs too, and the reverse."""
    model = policy.model
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    inputs, head = bare = [getattr(layer, "base_layer", layer) for layer in layers]
    if bare != layers and inputs.weight is head.weight:
        head.weight = torch.nn.Parameter(head.weight.clone(), requires_grad=False)
        model.config.tie_word_embeddings = False


def _rms(values: torch.Tensor) -> float:
    return values.square().mean().sqrt().item()


def _save_merged_shards(adapter: Any, dtype: torch.dtype, folder: Path, quantized: Collection[str]) -> None:
    """Write the config and the weights of a PEFT model with plain LoRA. It is unusable afterwards.

    For architectures whose weights have the same names in a checkpoint as in the model.
    """
    layers = {
        f"{name}.weight": layer
        for name, layer in adapter.get_base_model().named_modules()
        if isinstance(layer, LoraLayer)
    }
    model = adapter.unload()
    weights: dict[str, torch.Tensor] = dict(model.named_parameters())  # A tied head is left out, as in any checkpoint.

    def merged(name: str) -> torch.Tensor:
        weight = weights[name]
        if name not in layers and name not in quantized:
            return weight.detach()
        weight.data = rounded_to_4_bits(weight.data.float()) if name in quantized else weight.data.float()
        if name in layers:
            layers[name].merge()
        folded, weight.data = weight.data, torch.empty(0)
        return folded

    shapes = {name: torch.empty(weight.shape, dtype=dtype, device="meta") for name, weight in weights.items()}
    split = split_torch_state_dict_into_shards(shapes, max_shard_size=_SHARD_BYTES)
    for file, names in split.filename_to_tensors.items():
        save_file({name: merged(name).to(dtype) for name in names}, folder / file, metadata={"format": "pt"})
    if split.is_sharded:
        index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    model.config.dtype, model.config.architectures = dtype, [type(model).__name__]
    model.config.save_pretrained(folder)
