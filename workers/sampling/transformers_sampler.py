"""Sampling from the model in this process, with the weights that it has now.

It does not go through `generate`, so a model's generation config has no say, and equal sequences are one row of
the batch: the samples of a prompt are computed once for as long as they agree.
"""

import functools
import inspect
import math
import random
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from workers.models import cpu
from workers.models.attention import additive_mask
from workers.models.devices import advice_on_overflow, to_device
from workers.models.gpu_layers import adapter_cast_once
from workers.models.loading import cache_argument
from workers.models.policy import Policy
from workers.models.snapshots import TrainedWeights, frozen_copy, set_weights
from workers.sampling.kv_cache import InPlaceCache, InPlaceLayer, concatenate, reorder_rows
from workers.sampling.sampler import Completion, Request, Sampler
from workers.sampling.uncapped import Pace
from workers.stage.errors import StageError

# With no estimate of memory, a batch has so many rows, or more if all its sequences together are this short.
_ROWS, _GPU_ROWS, _MOST_SHORT_ROWS, _SHORT_TOKENS = 64, 128, 256, 32768

_Branch = tuple[int, int]
"""A row of the batch, and a token that continues it."""


class TransformersSampler:
    has_own_weights = False

    def __init__(self, policy: Policy, batch_size: int | None = None) -> None:
        self._policy = policy
        self._batch_size, self._footprint = batch_size, policy.footprint
        self.pace = Pace()
        self._safe_size: int | None = None
        """Known only once memory has run out."""
        self._accepted = inspect.signature(policy.model.forward).parameters
        self._cache_name = str(cache_argument(policy.model))
        if policy.device.type == "cpu":
            cpu.keep_freed_memory()

    def load(self, weights: TrainedWeights) -> None:
        set_weights(self._policy, weights)

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        # Like lengths need little padding, and equal prompts stay together.
        order = sorted(range(len(requests)), key=lambda at: (len(requests[at].prompt), requests[at].prompt))
        completions: dict[int, Completion] = {}
        size = self._choose_batch_size(requests)
        with torch.no_grad(), nullcontext() if self._policy.sharding else adapter_cast_once(self._policy.model):
            while batch := order[len(completions) : len(completions) + size]:
                try:
                    replies = self._generate([requests[at] for at in batch], temperature)
                except torch.OutOfMemoryError:
                    if len(batch) == 1 or self._policy.sharding:
                        raise
                    # Each request seeds its own draws, so they are the same in a smaller batch.
                    size = self._safe_size = len(batch) // 2
                    print(f"Out of memory sampling {len(batch)} replies at once: trying {size}", flush=True)
                else:
                    completions.update(zip(batch, replies, strict=True))
        return [completions[at] for at in range(len(requests))]

    def _choose_batch_size(self, requests: Sequence[Request]) -> int:
        if size := self._safe_size or self._batch_size:
            return size
        if not requests:
            return 1
        prompt = max(len(request.prompt) for request in requests)
        # The prompts' keys and values are held twice, until they are laid out as a batch.
        length = prompt + max(prompt, *(request.max_tokens for request in requests))
        if not self._footprint:
            usual = _GPU_ROWS if self._policy.device.type == "cuda" else _ROWS
            return max(usual, min(_MOST_SHORT_ROWS, _SHORT_TOKENS // length))
        fitting = self._footprint.sampled_rows(self._policy.claim_memory(self._footprint), length)
        # Even batches: a GPU takes as long over a few rows as over many.
        return math.ceil(len(requests) / math.ceil(len(requests) / fitting))

    def _generate(self, requests: list[Request], temperature: float) -> list[Completion]:
        device, stop_ids = self._policy.device, self._policy.renderer.stop_ids
        distinct: dict[tuple[int, ...], int] = {}
        row_of = {at: distinct.setdefault(tuple(request.prompt), len(distinct)) for at, request in enumerate(requests)}
        prompts = [list(prompt) for prompt in distinct]
        lengths = [len(prompt) for prompt in prompts]
        width, started, of_prompts = max(lengths), time.monotonic(), True
        if self._policy.supports_prefix_trees and not self._policy.sharding:  # Their head runs apart from any pass.
            logits_bv, cache = self._prefill_trees(prompts, len(requests))
        else:
            logits_bv, cache = self._prefill_rows(prompts)

        rngs = [random.Random(request.seed) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        while True:
            chosen = _sample_tokens(logits_bv, list(row_of.values()), [rngs[at].random() for at in row_of], temperature)
            now = time.monotonic()
            self.pace.add(sum(lengths) if of_prompts else len(lengths), now - started, of_prompts=of_prompts)
            started, of_prompts = now, False
            unfinished: dict[int, _Branch] = {}
            for (at, row), (token, logprob) in zip(row_of.items(), chosen, strict=True):
                if not math.isfinite(logprob):
                    raise StageError(
                        "the model gave non-finite logits. If it was being trained, lower the learning rate."
                        + advice_on_overflow(self._policy.dtype)
                    )
                tokens[at].append(token)
                logprobs[at].append(logprob)
                if token not in stop_ids and len(tokens[at]) != requests[at].max_tokens:
                    unfinished[at] = row, token
            if not unfinished:
                break
            branches = _assign_rows(unfinished.values())
            row_of = {at: branches[branch] for at, branch in unfinished.items()}
            parents = [row for row, _ in branches]
            if parents != list(range(len(lengths))):
                reorder_rows(cache, parents, device)
            lengths, width = [lengths[row] + 1 for row in parents], width + 1
            inputs_b2 = to_device([[new, length] for (_, new), length in zip(branches, lengths, strict=True)], device)
            logits_bv, cache = self._forward(inputs_b2[:, :1], inputs_b2[:, 1:], width, cache)
        return [
            Completion(reply, scores, "stop" if reply[-1] in stop_ids else "length")
            for reply, scores in zip(tokens, logprobs, strict=True)
        ]

    def _forward(
        self, tokens_bt: torch.Tensor, lengths_b1: torch.Tensor, width: int, cache: Any, /
    ) -> tuple[torch.Tensor, Any]:
        """The rows are padded on the left to `width`, and end with `tokens_bt`."""
        positions_bl = torch.arange(-width, 0, device=tokens_bt.device) + lengths_b1
        visible_bl = positions_bl >= 0
        optional = {"position_ids": positions_bl[:, -tokens_bt.shape[1] :].clamp(min=0), "logits_to_keep": 1}
        # From a plain mask, Transformers would read whether any row is padded, and so wait for the device.
        mask = (
            additive_mask(visible_bl[:, None], self._policy.dtype)
            if isinstance(cache, InPlaceCache)
            else visible_bl.long()
        )
        compute = functools.partial(
            self._policy.model,
            input_ids=tokens_bt,
            attention_mask=mask,
            use_cache=True,
            **{self._cache_name: cache},
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        output = self._policy.run(compute)
        return output.logits[:, -1], output[self._cache_name]

    def _prefill_rows(self, prompts: list[list[int]]) -> tuple[torch.Tensor, Any]:
        """Run as many whole rows at a time as `micro_batch_tokens` allows. All have one width, so their caches fit."""
        tokens_bl = _left_padded(prompts, self._policy.device)
        lengths_b1, width = to_device([[len(prompt)] for prompt in prompts], tokens_bl.device), tokens_bl.shape[1]
        rows = max(1, self._policy.token_budget // width)
        parts = [
            self._forward(tokens_bl[at : at + rows], lengths_b1[at : at + rows], width, None)
            for at in range(0, len(prompts), rows)
        ]
        return torch.cat([logits for logits, _ in parts]), concatenate([cache for _, cache in parts])

    def _prefill_trees(self, prompts: list[list[int]], max_rows: int) -> tuple[torch.Tensor, Any]:
        """Run the prompts as prefix trees, then lay their keys and values out as a left-padded batch."""
        model, device = self._policy.model, self._policy.device
        paths: dict[int, list[int]] = {}
        states, caches, offset = [], [], 0
        for batch in self._policy.pack(prompts):
            output = model.model(**batch.inputs(device, self._policy.dtype), use_cache=True)
            paths |= {index: [offset + node for node in path] for index, path in batch.paths().items()}
            states.append(output.last_hidden_state.flatten(0, 1))
            caches.append(output[self._cache_name].layers)
            offset += len(states[-1])
        nodes_bl = _left_padded([paths[index] for index in range(len(prompts))], device)

        def gathered(parts_bhtd: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts_bhtd])[nodes_bl].transpose(1, 2)

        layers = [
            InPlaceLayer(gathered([part.keys for part in parts]), gathered([part.values for part in parts]), max_rows)
            for parts in zip(*caches, strict=True)
        ]
        return model.lm_head(torch.cat(states)[nodes_bl[:, -1]]), InPlaceCache(layers=list(layers))


class ConcurrentSampler(TransformersSampler):
    """Has trained weights of its own, so that one thread can sample while another trains."""

    has_own_weights = True

    def __init__(self, policy: Policy, batch_size: int | None = None) -> None:
        if policy.sharding:
            raise StageError("a sharded model cannot sample while it trains. Set rl.max_async_level=0, or use vLLM.")
        policy.concurrent_passes = 2
        super().__init__(frozen_copy(policy), batch_size)
        self._closed = False

    def close(self) -> None:
        """A call to `sample` that is under way fails at its next token."""
        self._closed = True

    def _forward(self, *inputs: Any) -> tuple[torch.Tensor, Any]:
        if self._closed:
            raise StageError("the sampler was closed")
        return super()._forward(*inputs)


def pace_of(sampler: Sampler) -> Pace | None:
    return sampler.pace if isinstance(sampler, TransformersSampler) else None


def _assign_rows(continuations: Iterable[_Branch]) -> dict[_Branch, int]:
    """The next row of each distinct branch, in the order of the rows. As many as can keep the row that they have."""
    branches = list(dict.fromkeys(continuations))
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return {staying.get(row) or next(moving): row for row in range(len(branches))}


def _left_padded(rows: list[list[int]], device: torch.device) -> torch.Tensor:
    width = max(map(len, rows))
    return to_device([[0] * (width - len(row)) + row for row in rows], device)


def _sample_tokens(
    logits_bv: torch.Tensor, rows: list[int], uniforms: list[float], temperature: float
) -> list[tuple[int, float]]:
    """A token and its log-probability for each entry of `rows`, by inverse transform sampling from `uniforms`."""
    rows_n = to_device(rows, logits_bv.device)
    logprobs_bv = (logits_bv.float() / (temperature or 1.0)).log_softmax(-1)
    if temperature == 0:
        tokens_n = logprobs_bv.argmax(-1)[rows_n]
    else:
        cumulative_nv = logprobs_bv[rows_n].exp_().double().cumsum_(-1)
        points_n1 = to_device(uniforms, logits_bv.device, torch.float64)[:, None] * cumulative_nv[:, -1:]
        tokens_n = torch.searchsorted(cumulative_nv, points_n1, right=True)[:, 0].clamp(max=logits_bv.shape[1] - 1)
    # The step's one wait for the device. A logit that is NaN or infinite makes all of its row's log-probabilities NaN.
    chosen = torch.stack([tokens_n.double(), logprobs_bv[rows_n, tokens_n].double()], 1).tolist()
    return [(int(token), logprob) for token, logprob in chosen]
