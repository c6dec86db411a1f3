"""The log-probabilities of the tokens that carry loss."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from workers.models import cpu
from workers.models.devices import to_device
from workers.models.loading import LLAMA_LIKE
from workers.models.memory import GPU_CHUNK_LOGITS
from workers.models.packing import MicroBatch
from workers.models.policy import Policy
from workers.models.sample import Sample

# The most logits that exist at once on a CPU: 128 MB in fp32.
CHUNK_LOGITS = 2**25
# The architectures whose logits are just the head's output, neither scaled nor capped.
_LINEAR_HEAD = {*LLAMA_LIKE, "qwen3_5_text", "gemma3_text"}


def target_logprobs(
    policy: Policy, samples: Sequence[Sample], temperature: float = 1.0, budget: int | None = None
) -> Iterator[tuple[list[Sample], torch.Tensor]]:
    """For each micro-batch, its samples and the log-probabilities of their targets, end to end in that order."""
    for batch in policy.pack([sample.context for sample in samples], budget):
        yield [samples[index] for index in batch.paths()], _run(policy, samples, batch, temperature)


def joint_logprobs(policy: Policy, samples: Sequence[Sample], temperature: float, budget: int) -> torch.Tensor:
    """Of all the samples' targets, in the order given, for a loss that needs them in one backward pass."""
    contexts = [sample.context for sample in samples]
    # All are held until that pass anyway, so the budget must not part a prompt's replies.
    batches = policy.pack(contexts, max(budget, sum(map(len, contexts))))
    if policy.sharding:
        batches = [MicroBatch([tree for batch in batches for tree in batch.trees])]
    found: dict[int, torch.Tensor] = {}
    for batch in batches:
        sizes = {index: len(samples[index].targets) for index in batch.paths()}
        found.update(zip(sizes, torch.split(_run(policy, samples, batch, temperature), [*sizes.values()]), strict=True))
    return torch.cat([found[index] for index in range(len(samples))])


def _run(policy: Policy, samples: Sequence[Sample], batch: MicroBatch, temperature: float) -> torch.Tensor:
    model, device, paths = policy.model, policy.device, batch.paths()
    max_logits = GPU_CHUNK_LOGITS if device.type == "cuda" else CHUNK_LOGITS
    chunk = max(1, max_logits // model.config.get_text_config().vocab_size)
    nodes = [path[target - 1] for index, path in paths.items() for target in samples[index].targets]
    tokens = [samples[index].tokens[target] for index in paths for target in samples[index].targets]
    nodes_t, tokens_t = to_device([nodes, tokens], device)

    def compute() -> torch.Tensor:
        inputs = batch.inputs(device, policy.dtype)
        if model.config.model_type in _LINEAR_HEAD and not getattr(model.config, "final_logit_softcapping", None):
            states, head = model.model(**inputs, use_cache=False).last_hidden_state, model.lm_head
        else:
            states, head = model(**inputs, use_cache=False).logits, torch.nn.Identity()
        states = states.flatten(0, 1)
        if cpu.is_fused(head):
            return cpu.head_logprobs(head, states, nodes_t, tokens_t, temperature)
        if type(head) is torch.nn.Linear and not head.weight.requires_grad:
            return _fused_logprobs(head.weight, states.index_select(0, nodes_t), tokens_t, temperature, chunk)
        return _checkpointed_logprobs(head, states.index_select(0, nodes_t), tokens_t, temperature, chunk)

    return policy.run(compute)


def logprobs_by_sample(policy: Policy, samples: Sequence[Sample], temperature: float = 1.0) -> list[torch.Tensor]:
    """The log-probabilities of each sample's targets, in the order given, on the CPU and with no gradient."""
    found: dict[int, torch.Tensor] = {}
    while waiting := [sample for sample in samples if id(sample) not in found]:
        try:
            with torch.no_grad():
                for members, logprobs in target_logprobs(policy, waiting, temperature):
                    parts = torch.split(logprobs.cpu(), [len(member.targets) for member in members])
                    found.update(zip(map(id, members), parts, strict=True))
        except torch.OutOfMemoryError:
            halved = policy.halve_token_budget([sample.context for sample in waiting], policy.token_budget)
            if halved is None or policy.sharding:
                raise
            policy.micro_batch_tokens = halved
    return [found[id(sample)] for sample in samples]


def _checkpointed_logprobs(
    head: Callable[[torch.Tensor], torch.Tensor],
    states_th: torch.Tensor,
    tokens_t: torch.Tensor,
    temperature: float,
    chunk: int,
) -> torch.Tensor:
    """For any head. Each chunk's logits are computed again in the backward pass, or all would be kept until then."""

    def pick(states_ch: torch.Tensor, tokens_c: torch.Tensor) -> torch.Tensor:
        return (head(states_ch).float() / temperature).log_softmax(-1).gather(1, tokens_c[:, None])[:, 0]

    if len(tokens_t) <= chunk:
        return pick(states_th, tokens_t)
    chunks = zip(torch.split(states_th, chunk), torch.split(tokens_t, chunk), strict=True)
    return torch.cat([checkpoint(pick, *part, use_reentrant=False) for part in chunks])


def _fused_logprobs(
    head_vh: torch.Tensor, states_th: torch.Tensor, tokens_t: torch.Tensor, temperature: float, chunk: int
) -> torch.Tensor:
    """Neither saves logits nor recomputes them. The head has no bias, as in all of `_LINEAR_HEAD`.

    The gradient of a token's log-probability is its row of the head, less the mean row under the distribution.
    """
    picked, gradients = [], []
    with torch.no_grad():
        for states_ch, tokens_c1 in zip(
            torch.split(states_th, chunk), torch.split(tokens_t[:, None], chunk), strict=True
        ):
            logprobs_cv = (states_ch @ head_vh.T).float().div_(temperature).log_softmax(-1)
            picked.append(logprobs_cv.gather(1, tokens_c1))
            if states_th.requires_grad:
                # Subtracted in fp32: for a likely token, bf16 would round the whole difference away.
                logprobs_cv.exp_().scatter_(1, tokens_c1, picked[-1].expm1())
                gradients.append(logprobs_cv.to(head_vh.dtype) @ head_vh)
            del logprobs_cv  # Or it would stay beside the next chunk's.
    logprobs_t = torch.cat(picked)[:, 0]
    if not gradients:
        return logprobs_t
    return logprobs_t - ((states_th - states_th.detach()) * torch.cat(gradients)).sum(-1).float() / temperature
