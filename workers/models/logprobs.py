"""The log-probabilities of the tokens that carry loss."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils.checkpoint import checkpoint

from workers.models.linear import FusedLinear
from workers.models.policy import Policy
from workers.models.products import product
from workers.models.sample import Sample

# The most logits that exist at once: 128 MB in fp32.
CHUNK_LOGITS = 2**25
# With no second pass to pay for, a CPU takes only as many rows as keep it busy.
CPU_CHUNK_ROWS = 128


def target_logprobs(
    policy: Policy, samples: Sequence[Sample], temperature: float = 1.0
) -> Iterator[tuple[list[Sample], torch.Tensor]]:
    """For each micro-batch, its samples and the log-probabilities of their targets, end to end in that order."""
    model = policy.model
    # Nothing from the last target on helps to predict a target.
    contexts = [sample.tokens[: sample.targets[-1]] for sample in samples]
    for batch in policy.pack(contexts):
        paths = batch.paths()
        members = [samples[index] for index in paths]
        nodes = [path[target - 1] for index, path in paths.items() for target in samples[index].targets]
        tokens = [sample.tokens[target] for sample in members for target in sample.targets]
        with policy.autocast():
            inputs = batch.inputs(policy.device)
            if policy.has_bare_head:
                states, head = model.model(**inputs, use_cache=False).last_hidden_state, model.lm_head
            else:
                states, head = model(**inputs, use_cache=False).logits, torch.nn.Identity()
            chunk = max(1, CHUNK_LOGITS // model.config.get_text_config().vocab_size)
            logprobs = _in_chunks(head, states.flatten(0, 1), nodes, tokens, temperature, chunk)
        del states
        yield members, logprobs


def logprobs_by_sample(policy: Policy, samples: Sequence[Sample], temperature: float = 1.0) -> list[torch.Tensor]:
    """Of each sample's targets, in the order given, with no gradient."""
    found: dict[int, torch.Tensor] = {}
    with torch.no_grad():
        for members, logprobs in target_logprobs(policy, samples, temperature):
            parts = torch.split(logprobs, [len(member.targets) for member in members])
            found.update(zip(map(id, members), parts, strict=True))
    return [found[id(sample)] for sample in samples]


def _in_chunks(
    head: Callable[[torch.Tensor], torch.Tensor],
    states_nh: torch.Tensor,
    nodes: list[int],
    tokens: list[int],
    temperature: float,
    chunk: int,
) -> torch.Tensor:
    def pick(states_ch: torch.Tensor, rows_t: torch.Tensor, tokens_t: torch.Tensor) -> torch.Tensor:
        return (head(states_ch).float() / temperature).log_softmax(-1)[rows_t, tokens_t]

    # Replies that share a prefix are predicted from the same node, whose logits are then computed once.
    distinct, rows = torch.unique(torch.tensor(nodes, device=states_nh.device), return_inverse=True)
    wanted = torch.tensor(tokens, device=states_nh.device)
    if isinstance(head, FusedLinear):
        return _in_one_pass(head, states_nh[distinct] / temperature, rows, wanted)
    if len(distinct) <= chunk:
        return pick(states_nh[distinct], rows, wanted)
    logprobs = torch.zeros(len(tokens), device=states_nh.device)
    for number, states_ch in enumerate(torch.split(states_nh[distinct], chunk)):
        inside = rows // chunk == number
        # Recomputed in the backward pass, or the logits of all chunks would be kept until then.
        logprobs[inside] = checkpoint(pick, states_ch, rows[inside] % chunk, wanted[inside], use_reentrant=False)
    return logprobs


def _in_one_pass(
    head: FusedLinear, states_nh: torch.Tensor, rows_t: torch.Tensor, tokens_t: torch.Tensor
) -> torch.Tensor:
    """Neither keeps logits nor computes them twice. The head has no bias, as in all models whose head is bare.

    The gradient of a token's log-probability is its row of the head, less the mean row under the distribution.
    """
    logprobs_t, means_ch = states_nh.new_zeros(len(tokens_t)), []
    with torch.no_grad():
        for number, states_ch in enumerate(torch.split(states_nh, CPU_CHUNK_ROWS)):
            inside = rows_t // CPU_CHUNK_ROWS == number
            logprobs_cv = head(states_ch)
            torch.log_softmax(logprobs_cv, -1, out=logprobs_cv)
            logprobs_t[inside] = logprobs_cv[rows_t[inside] % CPU_CHUNK_ROWS, tokens_t[inside]]
            if states_nh.requires_grad:
                means_ch.append(product(logprobs_cv.exp_(), head.weight.T))
            del logprobs_cv  # Or it would stay beside the next chunk's.
    if not means_ch:
        return logprobs_t
    slopes_th = head.weight[tokens_t] - torch.cat(means_ch)[rows_t]
    return logprobs_t + ((states_nh - states_nh.detach()).index_select(0, rows_t) * slopes_th).sum(-1)
