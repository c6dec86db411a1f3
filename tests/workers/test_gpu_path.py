"""The branches that a GPU takes, on the simulated one. `benchmarks.gpu_check` is for a real one."""

import functools
import itertools
import random
import traceback

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from benchmarks import memory_estimate
from orchestrator.run.guard.diagnosis import diagnose_exit
from tests.workers.models.stock import assert_matches_naive, branching_samples, naive, naive_logprobs, stock_copy
from tests.workers.simulated_gpu import simulated_gpu
from workers import evaluate, rl, sft
from workers.methods.sft import cross_entropy
from workers.models import logprobs, memory, packing
from workers.models.miniature import build_miniature
from workers.models.packing import pack
from workers.models.policy import load_policy
from workers.models.sample import Sample
from workers.models.settings import ModelStageSettings
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import ConcurrentSampler, TransformersSampler
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result
from workers.training import learner as learner_module
from workers.training.learner import Learner
from workers.training.loss import Term
from workers.training.ranks import Ranks

PROMPTS = [[40, 41, 42, 1, 2, 3], [40, 41, 42, 4], [7, 8]]
REQUESTS = [Request(prompt, 2 + 2 * seed, 10 * n + seed) for n, prompt in enumerate(PROMPTS) for seed in range(2)]


@pytest.fixture
def gpu():
    with simulated_gpu() as card:
        yield card


@pytest.fixture
def on_gpu(make_policy):
    return functools.partial(make_policy, device="cuda")


@pytest.fixture(scope="module")
def deep_qwen2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deep")
    build_miniature("qwen2", folder, num_hidden_layers=24, dtype="bfloat16")
    return folder


def rows(count, length, weight=1.0):
    draw, targets = random.Random(0), list(range(1, length + 1))
    return [Sample([n, *draw.choices(range(256), k=length)], targets, [weight] * length) for n in range(count)]


def gradient(learner):
    return torch.cat([parameter.grad.flatten() for parameter in learner.parameters.values()])


def relative_gap(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize(
    ("variant", "trees"), [("llama", True), ("qwen3", True), ("qwen2", False), ("capped_gemma2", False)]
)
def test_loss_and_gradients_match_a_naive_pass(gpu, on_gpu, variant, trees, monkeypatch):
    monkeypatch.setattr(packing, "_MASKED_ATTENTION_COST", 1 if trees else 1e6)
    monkeypatch.setattr(logprobs, "GPU_CHUNK_LOGITS", 259 * 20)
    policy, samples = on_gpu(variant, gpu_dtype="float32", micro_batch_tokens=80), branching_samples()[3:13]
    masked = [batch.needs_mask for batch in policy.pack([sample.context for sample in samples])]
    assert any(masked) == trees
    assert_matches_naive(policy, samples, temperature=0.7)


@pytest.mark.parametrize("variant", ["qwen2", "qwen3_5", "sliding_qwen2"])
def test_sampled_logprobs_match_a_naive_pass(gpu, on_gpu, variant):
    policy = on_gpu(variant, gpu_dtype="float32")
    stock = stock_copy(policy)
    for request, done in zip(REQUESTS, TransformersSampler(policy).sample(REQUESTS, 0.7), strict=True):
        expected = naive_logprobs(stock, request.prompt, done.tokens, 0.7)[range(len(done.tokens)), done.tokens]
        assert done.logprobs == pytest.approx(expected.tolist(), abs=2e-4)


@pytest.mark.parametrize(("bf16", "dtype", "gap"), [(True, torch.bfloat16, 0.05), (False, torch.float16, 0.01)])
def test_half_precision_follows_the_card_and_keeps_small_gradients(on_gpu, bf16, dtype, gap):
    # A long step's mean gives each token about this weight, which fp16 cannot carry back unscaled.
    samples = rows(2, 12, weight=1e-6)
    with simulated_gpu(bf16=bf16):
        policy = on_gpu("qwen2")
        assert (policy.dtype, policy.model.dtype, torch.backends.cuda.cudnn_sdp_enabled()) == (dtype, dtype, False)
        learner = Learner(policy, Ranks())
        loss, wanted = naive(policy, samples)
        assert learner.backward(Term(samples, cross_entropy))["loss"] == pytest.approx(loss, rel=gap)
        assert relative_gap(gradient(learner), torch.cat([part.flatten() for part in wanted])) < gap


def test_a_step_that_overflows_fp16_is_computed_again_and_the_scale_is_checkpointed(on_gpu, monkeypatch):
    monkeypatch.setattr(learner_module, "_STEPS_BEFORE_DOUBLING", 2)
    with simulated_gpu(bf16=False):
        policy, samples = on_gpu("qwen2"), rows(2, 12, weight=8.0)
        learner, resumed = (Learner(policy, Ranks(), max_grad_norm=1e9) for _ in range(2))
        scale = learner.backward(Term(samples, cross_entropy))["loss_scale"]
        assert 1 < scale < 2**16
        assert relative_gap(gradient(learner), torch.cat([g.flatten() for g in naive(policy, samples)[1]])) < 0.01
        resumed.load_state_dict(learner.state_dict())
        assert [resumed.backward(Term(rows(1, 4, 0.1), cross_entropy))["loss_scale"] for _ in range(2)] == [
            scale,
            2 * scale,
        ]


@pytest.mark.parametrize(("bf16", "dtype", "gap"), [(True, torch.bfloat16, 0.05), (False, torch.float16, 0.01)])
def test_full_weights_compute_in_half_precision_and_add_up_updates_that_it_would_round_away(
    miniature, bf16, dtype, gap
):
    samples, settings = rows(2, 12, weight=1e-3), {"model": miniature("qwen2"), "corpus": "c", "output_dir": "o"}
    exact = Learner(load_policy(ModelStageSettings(**settings, device="cpu"), "full"), Ranks())
    exact.backward(Term(samples, cross_entropy))
    wanted = gradient(exact)
    with simulated_gpu(bf16=bf16) as gpu:
        policy = load_policy(ModelStageSettings(**settings, micro_batch_tokens=12), "full")
        learner, norm = Learner(policy, Ranks()), policy.model.model.norm
        assert (policy.model.dtype, type(norm).__name__, policy.footprint.tuning) == (dtype, "_RmsNorm", "full")
        learner.backward(Term(samples, cross_entropy))
        assert {(w.grad.dtype, w.grad.device.type) for w in learner.parameters.values()} == {(torch.float32, "cuda")}
        assert relative_gap(gradient(learner), wanted) < gap
        assert set(gpu.attention_heads) == {(4, 2 if bf16 else 4)}
        # These weights are 1, and a step is under half of the distance to the next number in 16 bits.
        moved = []
        for _ in range(4):
            learner.backward(Term(samples[:1], cross_entropy))
            learner.step(torch.finfo(dtype).eps / 5)
            moved.append((norm.weight != 1).float().mean().item())
    assert moved[0] == 0
    assert moved[-1] > 0.5


def test_an_adapter_with_whole_layers_trains_in_fp16(miniature, tmp_path):
    config = LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["input_layernorm"])
    get_peft_model(AutoModelForCausalLM.from_pretrained(miniature()), config).save_pretrained(tmp_path)
    with simulated_gpu(bf16=False):
        policy = load_policy(ModelStageSettings(model=miniature(), corpus=tmp_path, output_dir=tmp_path))
        policy.load_adapter(tmp_path, trainable=True)
        learner = Learner(policy, Ranks())
        learner.backward(Term(rows(1, 8), cross_entropy))
        learner.step(1e-2)
        norms = [weight for name, weight in policy.model.named_parameters() if "modules_to_save" in name]
        assert len(norms) == 2
        assert all(weight.isfinite().all() and (weight != 1).any() for weight in norms)


def test_what_fp16_cannot_do_is_named_with_the_way_out(on_gpu):
    with simulated_gpu(bf16=False):
        assert on_gpu("capped_gemma2").dtype == on_gpu("qwen3_5").dtype == torch.float32
        with pytest.raises(StageError, match="bfloat16, which Simulated GPU lacks"):
            on_gpu(gpu_dtype="bfloat16")
        policy = on_gpu()
        policy.model.model.norm.weight.fill_(60000)
        with pytest.raises(StageError, match=r"non-finite loss.*gpu_dtype=float32"):
            Learner(policy, Ranks()).backward(Term(rows(1, 4), cross_entropy))
        for temperature in (0, 1):
            with pytest.raises(StageError, match=r"non-finite logits.*gpu_dtype=float32"):
                TransformersSampler(policy).sample(REQUESTS, temperature)


@pytest.mark.parametrize("bf16", [True, False])
def test_shared_keys_reach_the_kernel_only_where_flash_can_take_them(on_gpu, bf16):
    with simulated_gpu(bf16=bf16) as gpu:
        Learner(on_gpu("qwen2"), Ranks()).backward(Term(rows(2, 8), cross_entropy))
    assert set(gpu.attention_heads) == {(4, 2 if bf16 else 4)}


@pytest.mark.parametrize("trainable", [True, False])
def test_a_decode_step_takes_few_operators_and_one_read(gpu, on_gpu, deep_qwen2, trainable):
    policy, counts = on_gpu(model=deep_qwen2), []
    if not trainable:
        policy.model.requires_grad_(False)
    policy.model.register_forward_pre_hook(lambda *_: counts.append((gpu.operators.total(), gpu.reads)))
    TransformersSampler(policy).sample(REQUESTS, 1.0)  # Replies part and end, so rows of the cache move.
    steps = [(after[0] - before[0], after[1] - before[1]) for before, after in itertools.pairwise(counts)]
    assert len(steps) == 2
    assert all(1000 < operators <= 1500 and reads == 1 for operators, reads in steps), steps


def test_a_micro_batch_of_many_chunks_takes_at_most_three_reads(gpu, on_gpu, deep_qwen2, monkeypatch):
    monkeypatch.setattr(logprobs, "GPU_CHUNK_LOGITS", 259 * 16)
    learner = Learner(on_gpu(model=deep_qwen2), Ranks())
    before = gpu.reads
    learner.backward(Term(rows(4, 40), cross_entropy))
    learner.step(1e-3)
    assert 1 <= gpu.reads - before <= 3


@pytest.mark.parametrize(
    "module",
    ["models.logprobs", "models.packing", "sampling.kv_cache", "sampling.transformers_sampler", "training.loss"],
)
def test_a_tensor_that_is_left_on_the_cpu_fails(gpu, on_gpu, module, monkeypatch):
    def work():
        TransformersSampler(policy).sample(REQUESTS, 1.0)
        Learner(policy, Ranks()).backward(Term(rows(2, 8), cross_entropy))

    policy = on_gpu()
    monkeypatch.setattr(
        f"workers.{module}.to_device", lambda values, _, dtype=torch.int64: torch.tensor(values, dtype=dtype)
    )
    with pytest.raises(RuntimeError, match="same device"):
        work()


def test_running_out_of_memory_halves_the_micro_batch_and_then_checkpoints_with_the_same_update(gpu, on_gpu, capsys):
    policy, samples = on_gpu(gpu_dtype="float32"), rows(4, 200)
    learner = Learner(policy, Ranks())
    loss, wanted = learner.backward(Term(samples, cross_entropy))["loss"], gradient(learner)
    scores = torch.cat(logprobs.logprobs_by_sample(policy, samples))
    gpu.reset_peak()
    learner.backward(Term(samples[:1], cross_entropy))
    gpu.limit = (gpu.allocated + 0.9 * (gpu.peak - gpu.allocated)) / gpu.capacity
    assert learner.backward(Term(samples, cross_entropy))["loss"] == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(torch.cat(logprobs.logprobs_by_sample(policy, samples)), scores)
    said = capsys.readouterr().out
    for words in ("800 tokens in a micro-batch: trying 400", "trying 200", "trying gradient checkpointing"):
        assert words in said
    assert policy.micro_batch_tokens < 800
    assert relative_gap(gradient(learner), wanted) < 1e-5
    gpu.limit = (gpu.allocated + 1e5) / gpu.capacity
    with pytest.raises(torch.OutOfMemoryError):
        learner.backward(Term(samples, cross_entropy))


@pytest.mark.parametrize(
    ("architecture", "hidden", "layers", "vocabulary"),
    [("llama", 64, 6, 512), ("qwen2", 96, 4, 4096), ("qwen3", 128, 3, 1024)],
)
def test_the_estimate_of_memory_is_near_the_tensors_peak(on_gpu, tmp_path, architecture, hidden, layers, vocabulary):
    sizes = {"hidden_size": hidden, "intermediate_size": 5 * hidden, "head_dim": hidden // 4}
    build_miniature(architecture, tmp_path, **sizes, num_hidden_layers=layers, vocab_size=vocabulary)
    with simulated_gpu(bf16=architecture != "qwen2") as gpu:
        policy = on_gpu(model=tmp_path)
        footprint = policy.footprint
        assert footprint.weights == pytest.approx(gpu.allocated, rel=0.02)
        gpu.reset_peak()
        TransformersSampler(policy).sample([Request([n] * 100, 2, n) for n in range(16)], 1.0)
        assert footprint.weights + footprint.sampling_pass(16, 102, 1600) == pytest.approx(gpu.peak, rel=0.2)
        for checkpointing in (False, True):
            learner = Learner(policy, Ranks(), gradient_checkpointing=checkpointing)
            gpu.reset_peak()
            learner.backward(Term(rows(4, 128), cross_entropy))
            assert footprint.weights + footprint.training_pass(512, checkpointing) == pytest.approx(gpu.peak, rel=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "variant", "length"),
    [
        *(("qwen3", variant, 128) for variant in memory_estimate.VARIANTS if variant != "lora"),
        ("gemma3_text", "lora", 128),
        ("llama", "lora", 32768),
    ],
)
def test_the_estimate_holds_for_each_tuning_and_for_a_long_row(tmp_path, architecture, variant, length):
    sizes = {"hidden_size": 128, "intermediate_size": 512, "head_dim": 32, "vocab_size": 512}
    build_miniature(architecture, tmp_path, **sizes, num_hidden_layers=2 if length > 128 else 4)
    with memory_estimate.WithoutProducts():
        found = memory_estimate.measure(tmp_path, variant, length, rows=1 if length > 128 else 4, samples_too=False)
    assert {work: estimate / peak for work, (_, estimate, peak) in found.items()} == pytest.approx(
        dict.fromkeys(found, 1), rel=0.2
    )


QWEN_3B = memory.Footprint(36, 2048, 11008, 2048, 256, 151936, True, False, dtype="bfloat16", lora_rank=16)


@pytest.mark.parametrize(
    ("gigabytes", "longest", "tokens", "checkpointing"),
    [(80, 700, 15616, False), (16, 700, 1536, False), (16, 2048, 16384, True), (10, 700, 7424, True)],
)
def test_a_micro_batch_is_the_largest_that_fits_and_checkpoints_only_if_it_must(
    gigabytes, longest, tokens, checkpointing
):
    room = memory.available_bytes(gigabytes * 1e9, QWEN_3B.weights + QWEN_3B.optimizer)
    assert QWEN_3B.micro_batch(room, longest) == (tokens, checkpointing)
    assert QWEN_3B.micro_batch(room, longest, 300, not checkpointing) == (300, not checkpointing)


def test_a_stage_with_a_share_of_a_card_keeps_its_batches_within_it(gpu, on_gpu, capsys):
    policy, widths = on_gpu(), []
    policy.gpu_share = (memory.CONTEXT_BYTES + gpu.allocated + 6e4) / gpu.capacity
    policy.model.register_forward_pre_hook(lambda *given: widths.append(len(given[2]["input_ids"])), with_kwargs=True)
    TransformersSampler(policy).sample([Request([n, 1], 2, n) for n in range(10)], 1.0)
    assert widths == [5, 5]
    ConcurrentSampler(policy).sample([Request([n, 1], 2, n) for n in range(10)], 1.0)
    assert 1 <= max(widths[2:]) < 5  # It leaves half to the trainer.
    Learner(policy, Ranks()).backward(Term(rows(1, 4), cross_entropy))
    assert "up to 1024 tokens a micro-batch, with gradient checkpointing" in capsys.readouterr().out


def test_a_stage_is_held_to_what_vllm_and_its_neighbours_leave_it(gpu, on_gpu):
    policy, context = on_gpu(), memory.CONTEXT_BYTES / gpu.capacity
    policy.gpu_share = 0.5
    with policy.ceding_gpu_share(0.2):
        assert gpu.limit == pytest.approx(0.8 - context)
        Learner(policy, Ranks()).backward(Term(rows(1, 4), cross_entropy))
        assert gpu.limit == pytest.approx(0.3 - context)
    assert (gpu.limit, policy.gpu_share) == (pytest.approx(0.5 - context), 0.5)


def test_a_share_that_was_granted_for_gpu_memory_holds_from_the_start_and_around_vllm(gpu, on_gpu, monkeypatch):
    monkeypatch.setenv("ORCHESTRATOR_GPU_SHARE", "0.25")
    policy, context = on_gpu(), memory.CONTEXT_BYTES / gpu.capacity
    assert (policy.gpu_share, gpu.limit) == (0.25, pytest.approx(0.25 - context))
    with policy.ceding_gpu_share(0.1):
        assert gpu.limit == pytest.approx(0.15 - context)
    assert gpu.limit == pytest.approx(0.25 - context)


@pytest.mark.parametrize("granted", ["0.5", "0.75", "1", ""])
def test_a_fraction_of_gpus_does_not_cap_a_model_that_has_yet_to_load(gpu, miniature, monkeypatch, granted):
    monkeypatch.setenv("ORCHESTRATOR_GPU_SHARE", granted)
    policy = load_policy(sft.Settings(model=miniature(), corpus="c", output_dir="o", gpus=0.5))
    assert (policy.gpu_share, gpu.limit) == (float(granted or 0.5), 1)


@pytest.mark.parametrize("spare", [0, 1.5])
def test_a_stage_that_outgrows_its_share_fails_in_words_that_bring_a_whole_card(
    gpu, on_gpu, miniature, echo_corpus, tmp_path, monkeypatch, spare
):
    weights = on_gpu().footprint.weights
    monkeypatch.setenv("ORCHESTRATOR_GPU_SHARE", str((memory.CONTEXT_BYTES + spare * weights) / gpu.capacity))
    with pytest.raises(torch.OutOfMemoryError) as failure:
        sft.run(sft.Settings(model=miniature(), corpus=echo_corpus, output_dir=tmp_path))
    lines = "".join(traceback.format_exception(failure.value)).splitlines()
    assert "GPU memory" in diagnose_exit(1, lines, oom_killed=False, disk_full=False).failure_analysis


@pytest.mark.parametrize(("reply", "masked"), [(32, True), (280, False), (512, False)])
def test_a_gpu_takes_trees_only_for_short_replies(reply, masked):
    sequences = [[0] * 30 + [prompt] * 70 + [n] * reply for prompt in range(1, 9) for n in range(8)]
    assert {batch.needs_mask for batch in pack(sequences, 16384, 896)} == {masked}


@pytest.mark.parametrize(("lengths", "passes"), [(range(100, 420, 20), 1), ([2000] + [50] * 7, 2)])
def test_a_gpu_splits_a_step_only_where_padding_would_cost_more_than_a_pass(lengths, passes):
    batches = pack([[0] * 20 + [n] * (n - 20 + at) for at, n in enumerate(lengths)], 16384, 896)
    assert [batch.needs_mask for batch in batches] == [False] * passes


@pytest.mark.parametrize(("bf16", "tuning"), [(True, "lora"), (False, "lora"), (True, "full")])
def test_the_stages_train_and_evaluate(miniature, echo_corpus, tmp_path, bf16, tuning):
    def run(stage, **settings):
        folder = tmp_path / stage.__name__
        stage.run(stage.Settings(model=miniature(), corpus=echo_corpus, output_dir=folder, **settings))
        assert read_result(folder)["device"] == "cuda"
        return folder

    exact = {"env": {"reward": "exact"}, "max_tokens": 3}
    with simulated_gpu(bf16=bf16):
        imitated = run(sft, epochs=4, batch_size=12, learning_rate=1e-2, checkpoint_steps=2, tuning=tuning)
        trained = run(rl, adapter=imitated, max_steps=2, batch_size=32, kl_weight=0.1, **exact)
        run(evaluate, adapter=trained, samples=0, **exact)
    losses = [row["loss"] for row in read_jsonl(imitated / "metrics.jsonl")]
    assert losses[-1] < 0.6 * losses[0]
    assert all(row["logprob_mismatch"] < 0.05 for row in read_jsonl(trained / "metrics.jsonl"))
