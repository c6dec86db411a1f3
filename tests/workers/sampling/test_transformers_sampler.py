import collections
import json
import shutil

import pytest
import torch

from tests.workers.models.stock import naive_logprobs, stock_copy
from workers.sampling import kv_cache
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler

SYSTEM = list(range(40, 52))
PROMPTS = [[*SYSTEM, 1, 2, 3], [*SYSTEM, 4], SYSTEM, [7, 8, 9]]
REQUESTS = [Request(prompt, 3 + 2 * seed, 10 * n + seed) for n, prompt in enumerate(PROMPTS) for seed in range(4)]


@pytest.mark.parametrize("temperature", [0, 0.3])
def test_logprobs_match_a_naive_pass(make_policy, variant, temperature, monkeypatch):
    monkeypatch.setattr(kv_cache, "_SPARE_TOKENS", 3)
    policy = make_policy(variant, micro_batch_tokens=16)
    stock = stock_copy(policy)
    for request, completion in zip(REQUESTS, TransformersSampler(policy).sample(REQUESTS, temperature), strict=True):
        expected = naive_logprobs(stock, request.prompt, completion.tokens, temperature or 1)
        assert completion.logprobs == pytest.approx(expected[range(len(expected)), completion.tokens], abs=2e-4)
        assert len(completion.tokens) == request.max_tokens or completion.stop_reason == "stop"
        if temperature == 0:
            assert completion.tokens == expected.argmax(-1).tolist()


def test_a_reply_does_not_depend_on_its_batch(make_policy):
    policy = make_policy()
    together, alone = (TransformersSampler(policy, size).sample(REQUESTS, 1.0) for size in (64, 1))
    assert [completion.tokens for completion in together] == [completion.tokens for completion in alone]


def test_draws_follow_the_distribution_whatever_the_generation_config_says(make_policy, miniature, tmp_path):
    folder = shutil.copytree(miniature(), tmp_path / "model")
    config = {"do_sample": True, "top_k": 1, "temperature": 0.01, "repetition_penalty": 5.0}
    (folder / "generation_config.json").write_text(json.dumps(config))
    policy = make_policy(model=folder)
    completions = TransformersSampler(policy, 4000).sample([Request(SYSTEM, 1, seed) for seed in range(4000)], 0.6)
    counts = collections.Counter(completion.tokens[0] for completion in completions)
    expected = naive_logprobs(stock_copy(policy), SYSTEM, [0], 0.6)[0].exp()
    assert expected.max() < 0.8
    assert [counts[token] / 4000 for token in range(len(expected))] == pytest.approx(expected, abs=0.025)


def test_a_reply_that_ends_moves_one_row_of_the_cache_at_most(make_policy, monkeypatch):
    moved, move = [], kv_cache.InPlaceLayer.move
    monkeypatch.setattr(kv_cache.InPlaceLayer, "move", lambda *given: (moved.append(len(given[1])), move(*given)))
    TransformersSampler(make_policy()).sample([Request([n, 1], 2 + n, 0) for n in range(6)], 0)
    assert max(moved) == 1


def test_a_shared_prefix_and_equal_replies_are_computed_once(make_policy):
    policy, widths = make_policy(), []
    policy.model.model.embed_tokens.register_forward_pre_hook(lambda _, args: widths.append(args[0].numel()))
    TransformersSampler(policy).sample([Request(prompt, 2, 0) for prompt in PROMPTS[:2] * 8], 0)
    assert widths == [len(SYSTEM) + 3 + 1, 2]


@pytest.mark.parametrize("variant", ["qwen3_5", "capped_gemma2"])
def test_a_plain_prefill_keeps_within_micro_batch_tokens(make_policy, variant):
    policy, sizes = make_policy(variant, micro_batch_tokens=45), []
    policy.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel()))
    TransformersSampler(policy).sample([Request(prompt, 2, 0) for prompt in PROMPTS], 0)
    assert sizes == [45, 15, 4]


def test_a_batch_that_runs_out_of_memory_is_halved_and_gives_the_same_replies(make_policy, capsys):
    policy, room = make_policy("qwen3_5"), 4
    wanted = [completion.tokens for completion in TransformersSampler(policy).sample(REQUESTS, 1.0)]

    def allocate(_, args):
        if len(args[0]) > room:
            raise torch.OutOfMemoryError("CUDA out of memory")

    policy.model.get_input_embeddings().register_forward_pre_hook(allocate)
    assert [completion.tokens for completion in TransformersSampler(policy).sample(REQUESTS, 1.0)] == wanted
    assert "Out of memory sampling 16 replies at once: trying 8" in capsys.readouterr().out
    room = 0
    with pytest.raises(torch.OutOfMemoryError):
        TransformersSampler(policy).sample(REQUESTS, 1.0)
