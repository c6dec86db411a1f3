"""The packed paths against a naive forward pass of each sequence alone."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.workers.models.stock import assert_matches_naive, branching_samples
from workers.methods.sft import cross_entropy
from workers.models import logprobs
from workers.models import policy as policy_module
from workers.models.cpu import layers, matmul, prefix_trees
from workers.models.packing import pack
from workers.models.sample import Sample
from workers.models.settings import ModelStageSettings
from workers.training import micro_batching
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks


@pytest.mark.parametrize("budget", [1, 40, 4096])
@pytest.mark.usefixtures("either_library")
def test_loss_and_gradients_match_a_naive_pass(make_policy, variant, budget, monkeypatch):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 259 * 7 if budget > 40 else 2**25)
    monkeypatch.setattr(layers, "_HEAD_CHUNK_ROWS", 7 if budget > 40 else 128)
    monkeypatch.setattr(prefix_trees, "_BLOCK_QUERIES", 16)
    monkeypatch.setattr(matmul, "_UPCAST_CHUNK", 100)
    policy = make_policy(variant, micro_batch_tokens=budget)
    assert policy.supports_prefix_trees == (variant in ("llama", "qwen2", "bf16_qwen2", "qwen3"))
    assert_matches_naive(policy, branching_samples())


@pytest.mark.parametrize(
    "options",
    [
        {"use_rslora": True, "lora_dropout": 0.5},
        {"use_dora": True},
        {"lora_bias": True},
        {"bias": "all"},
        {"target_modules": ["q_proj", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_adapters_made_elsewhere_match_a_naive_pass(miniature, tmp_path, options):
    config = LoraConfig(**{"r": 4, "target_modules": ["q_proj", "down_proj"]} | options)
    made = get_peft_model(AutoModelForCausalLM.from_pretrained(miniature("qwen2")), config)
    for parameter in made.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    made.save_pretrained(tmp_path, save_embedding_layers=False)
    folders = {"model": miniature("qwen2"), "corpus": tmp_path, "output_dir": tmp_path}
    policy = policy_module.load_policy(ModelStageSettings(device="cpu", **folders))
    policy.load_adapter(tmp_path, trainable=True)
    assert_matches_naive(policy, branching_samples(), temperature=0.7)


@pytest.mark.usefixtures("either_library")
def test_frozen_biases_are_added(make_policy):
    policy = make_policy("qwen2")
    for name, parameter in policy.model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    assert_matches_naive(policy, branching_samples(), temperature=0.7)


@pytest.mark.parametrize(("variant", "asked"), [("qwen3", None), ("qwen3_5", None), ("bf16_qwen2", True)])
def test_gradient_checkpointing_recomputes_layers_and_changes_nothing(make_policy, variant, asked, monkeypatch):
    policy, samples = make_policy(variant), branching_samples()
    calls = []
    policy.model.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(1))
    if not asked:
        monkeypatch.setattr(micro_batching, "LARGE_FOR_A_CPU", 0)
    Learner(policy, Ranks(), gradient_checkpointing=None if asked else False).backward(Term(samples, cross_entropy))
    plain_calls = len(calls)
    Learner(policy, Ranks(), gradient_checkpointing=asked).backward(Term(samples, cross_entropy))
    assert len(calls) == 3 * plain_calls
    assert_matches_naive(policy, samples)
    assert not any(module.training for module in policy.model.modules())


def test_a_cap_on_attention_scores_is_applied(make_policy, miniature):
    tokens = torch.arange(20)[None]
    reference = AutoModelForCausalLM.from_pretrained(miniature("capped_gemma2"), attn_implementation="eager")
    policy = make_policy("capped_gemma2")
    with policy.adapter.disable_adapter():
        torch.testing.assert_close(policy.model(tokens).logits, reference(tokens).logits)


def test_shared_prefixes_run_once_and_the_head_only_where_there_is_a_loss(make_policy):
    policy, seen = make_policy(), {}
    policy.model.model.embed_tokens.register_forward_pre_hook(lambda _, args: seen.update(body=args[0].numel()))
    policy.model.lm_head.register_forward_pre_hook(lambda _, args: seen.update(head=len(args[0])))
    prompt = list(range(50))
    list(logprobs.target_logprobs(policy, [Sample([*prompt, n, 9], [50, 51], [1, 1]) for n in range(8)]))
    assert seen == {"body": 50 + 8, "head": 1 + 8}


@pytest.mark.parametrize("on_cpu", [False, True])
@pytest.mark.parametrize("hidden_size", [None, 64])
@pytest.mark.parametrize("budget", [10, 30, 100])
def test_micro_batches_keep_to_the_budget_and_hold_every_sequence_once(budget, hidden_size, on_cpu):
    sequences = [sample.tokens for sample in branching_samples()]
    found = []
    for batch in pack(sequences, budget, hidden_size, on_cpu):
        tokens = batch.inputs(torch.device("cpu"))["input_ids"].flatten()
        assert len(tokens) <= max(budget, *(len(sequences[index]) for index in batch.paths()))
        found += [(index, tokens[path].tolist()) for index, path in batch.paths().items()]
    assert sorted(found) == list(enumerate(sequences))


@pytest.mark.parametrize(("reply", "widths"), [(10, [20 + 2 * (100 + 80)]), (30, [360, 360]), (100, [920, 920])])
def test_a_cpu_takes_a_large_pass_only_to_keep_the_replies_to_a_prompt_together(reply, widths):
    sequences = [[0] * 20 + [prompt] * 100 + [n] * reply for prompt in (1, 2) for n in range(8)]
    assert [batch.width for batch in pack(sequences, 1024, 64, on_cpu=True)] == widths


def test_a_block_of_queries_reads_only_the_keys_of_its_branches():
    (batch,) = pack([[0] * 128 + [n] * 128 for n in range(1, 5)], 1024, 64, on_cpu=True)
    assert [len(keys) for keys, _ in batch.inputs(torch.device("cpu"))["blocks"]] == [128, 256, 256, 256, 256]


def test_sequences_too_long_for_a_dense_mask_take_plain_rows():
    prompt = [1] * 5000
    batches = pack([[*prompt, 2], [*prompt, 3]], 100_000, hidden_size=4096)
    assert [list(batch.inputs(torch.device("cpu"))) for batch in batches] == [["input_ids"]]
