"""Sampling from the model in this process, with the weights that it has now.

It does not go through `generate`, so a model's generation config has no say, and equal sequences are one row of
the batch: the samples of a prompt are computed once for as long as they agree.
"""

import inspect
import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from workers.errors import StageError
from workers.models.cache import InPlaceCache, InPlaceLayer
from workers.models.policy import Policy
from workers.models.twin import Weights, set_weights, twin
from workers.sampling.sampler import Completion, Request

_Branch = tuple[int, int]
"""A row of the batch, and a token that continues it."""


class TransformersSampler:
    def __init__(self, policy: Policy, batch_size: int | None = None) -> None:
        self._policy = policy
        self._batch_size = batch_size or (128 if policy.device.type == "cuda" else 64)
        self._accepted = inspect.signature(policy.model.forward).parameters

    def load(self, weights: Weights) -> None:
        set_weights(self._policy, weights)

    def sample(self, requests: Sequence[Request], temperature: float) -> list[Completion]:
        # Like lengths need little padding, and equal prompts stay together.
        order = sorted(range(len(requests)), key=lambda at: (len(requests[at].prompt), requests[at].prompt))
        completions: dict[int, Completion] = {}
        with torch.no_grad(), self._policy.autocast():
            while batch := order[len(completions) : len(completions) + self._batch_size]:
                try:
                    replies = self._generate([requests[at] for at in batch], temperature)
                except torch.OutOfMemoryError:
                    if len(batch) == 1:
                        raise
                    # Each request seeds its own draws, so they are the same in a smaller batch.
                    self._batch_size = len(batch) // 2
                    print(f"Out of memory sampling {len(batch)} replies at once: trying {self._batch_size}", flush=True)
                else:
                    completions.update(zip(batch, replies, strict=True))
        return [completions[at] for at in range(len(requests))]

    def _generate(self, requests: list[Request], temperature: float) -> list[Completion]:
        device, stop_ids = self._policy.device, self._policy.renderer.stop_ids
        distinct: dict[tuple[int, ...], int] = {}
        row_of = {at: distinct.setdefault(tuple(request.prompt), len(distinct)) for at, request in enumerate(requests)}
        prompts = [list(prompt) for prompt in distinct]
        mask_bl = _left_padded([[1] * len(prompt) for prompt in prompts], device)
        if self._policy.takes_trees:
            logits_bv, cache = self._prefill_trees(prompts, len(requests))
        else:
            logits_bv, cache = self._prefill_rows(_left_padded(prompts, device), mask_bl)

        draws = [random.Random(request.seed) for request in requests]
        tokens: list[list[int]] = [[] for _ in requests]
        logprobs: list[list[float]] = [[] for _ in requests]
        while True:
            chosen = _choose(logits_bv, list(row_of.values()), [draws[at].random() for at in row_of], temperature)
            going_on: dict[int, _Branch] = {}
            for (at, row), (token, logprob) in zip(row_of.items(), chosen, strict=True):
                tokens[at].append(token)
                logprobs[at].append(logprob)
                if token not in stop_ids and len(tokens[at]) != requests[at].max_tokens:
                    going_on[at] = row, token
            if not going_on:
                break
            branches = _seated(going_on.values())
            row_of = {at: branches[branch] for at, branch in going_on.items()}
            parents = [row for row, _ in branches]
            if parents != list(range(len(mask_bl))):
                cache.reorder_cache(torch.tensor(parents, device=device))
            mask_bl = torch.nn.functional.pad(mask_bl[parents], (0, 1), value=1)
            logits_bv, cache = self._forward(
                torch.tensor([[new] for _, new in branches], device=device), mask_bl, cache
            )
        return [
            Completion(reply, scores, "stop" if reply[-1] in stop_ids else "length")
            for reply, scores in zip(tokens, logprobs, strict=True)
        ]

    def _forward(self, tokens_bt: torch.Tensor, mask_bl: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        positions = (mask_bl.cumsum(-1) - 1).clamp(min=0)[:, -tokens_bt.shape[1] :]
        optional = {"position_ids": positions, "logits_to_keep": 1}
        output = self._policy.model(
            input_ids=tokens_bt,
            attention_mask=mask_bl,
            past_key_values=cache,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._accepted},
        )
        return output.logits[:, -1], output.past_key_values

    def _prefill_rows(self, tokens_bl: torch.Tensor, mask_bl: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """Run as many whole rows at a time as `micro_batch_tokens` allows. All have one width, so their caches fit."""
        rows = max(1, self._policy.micro_batch_tokens // tokens_bl.shape[1])
        parts = [
            self._forward(tokens_bl[at : at + rows], mask_bl[at : at + rows], None)
            for at in range(0, len(tokens_bl), rows)
        ]
        return torch.cat([logits for logits, _ in parts]), _joined([cache for _, cache in parts])

    def _prefill_trees(self, prompts: list[list[int]], most_rows: int) -> tuple[torch.Tensor, Any]:
        """Run the prompts as prefix trees, then lay their keys and values out as a left-padded batch."""
        model, device = self._policy.model, self._policy.device
        paths: dict[int, list[int]] = {}
        states, caches, offset = [], [], 0
        for batch in self._policy.pack(prompts):
            output = model.model(**batch.inputs(device), use_cache=True)
            paths |= {index: [offset + node for node in path] for index, path in batch.paths().items()}
            states.append(output.last_hidden_state.flatten(0, 1))
            caches.append(output.past_key_values.layers)
            offset += len(states[-1])
        nodes_bl = _left_padded([paths[index] for index in range(len(prompts))], device)

        def laid_out(parts_bhtd: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat([part.transpose(1, 2).flatten(0, 1) for part in parts_bhtd])[nodes_bl].transpose(1, 2)

        layers = [
            InPlaceLayer(laid_out([part.keys for part in parts]), laid_out([part.values for part in parts]), most_rows)
            for parts in zip(*caches, strict=True)
        ]
        return model.lm_head(torch.cat(states)[nodes_bl[:, -1]]), InPlaceCache(layers)


class TwinSampler(TransformersSampler):
    """Has an adapter of its own, so that one thread can sample while another trains."""

    def __init__(self, policy: Policy, batch_size: int | None = None) -> None:
        super().__init__(twin(policy), batch_size)
        self._closed = False

    def close(self) -> None:
        """A call to `sample` that is under way fails at its next token."""
        self._closed = True

    def _forward(self, tokens_bt: torch.Tensor, mask_bl: torch.Tensor, cache: Any) -> tuple[torch.Tensor, Any]:
        if self._closed:
            raise StageError("the sampler was closed")
        return super()._forward(tokens_bt, mask_bl, cache)


def _seated(continuations: Iterable[_Branch]) -> dict[_Branch, int]:
    """The next row of each distinct branch, in the order of the rows. As many as can keep the row that they have."""
    branches = list(dict.fromkeys(continuations))
    staying = {branch[0]: branch for branch in branches if branch[0] < len(branches)}
    moving = (branch for branch in branches if staying.get(branch[0]) != branch)
    return {staying.get(row) or next(moving): row for row in range(len(branches))}


def _left_padded(rows: list[list[int]], device: torch.device) -> torch.Tensor:
    width = max(map(len, rows))
    return torch.tensor([[0] * (width - len(row)) + row for row in rows], device=device)


def _joined(parts: Sequence[Any]) -> Any:
    """The first of some caches, with the rows of all: keys and values, and the states of recurrent layers."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, torch.Tensor):
        return torch.cat(list(parts)) if first.ndim > 1 else first
    if isinstance(first, list | tuple):
        return type(first)(_joined(items) for items in zip(*parts, strict=True))
    if isinstance(first, dict):
        return {name: _joined([part[name] for part in parts]) for name in first}
    if hasattr(first, "reorder_cache") and not isinstance(first, type):  # A cache, or one of its layers.
        for name in list(vars(first)):
            setattr(first, name, _joined([vars(part).pop(name) for part in parts]))
    return first


def _choose(
    logits_bv: torch.Tensor, rows: list[int], uniforms: list[float], temperature: float
) -> list[tuple[int, float]]:
    """A token and its log-probability for each entry of `rows`, by inverting the distribution at its uniform draw."""
    logprobs_bv = (logits_bv.float() / (temperature or 1.0)).log_softmax(-1)
    if logprobs_bv.isnan().any():
        raise StageError("the model gave non-finite logits. If it was being trained, lower the learning rate.")
    if temperature == 0:
        tokens = logprobs_bv.argmax(-1)[rows]
    else:
        cumulative_nv = logprobs_bv.exp().cumsum(-1, dtype=torch.float64)[rows]
        points_n1 = cumulative_nv.new_tensor(uniforms)[:, None] * cumulative_nv[:, -1:]
        tokens = torch.searchsorted(cumulative_nv, points_n1, right=True)[:, 0].clamp(max=logits_bv.shape[1] - 1)
    return list(zip(tokens.tolist(), logprobs_bv[rows, tokens].tolist(), strict=True))
