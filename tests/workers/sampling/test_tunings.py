"""Which engine samples each tuning, and what it is handed. test_vllm_engine.py has a real one."""

import json
import socket
from unittest.mock import Mock

import pytest
import torch
from safetensors.torch import load_file

from tests.workers.simulated_gpu import simulated_gpu
from tests.workers.training.test_fit import start
from workers import rl
from workers.models import memory
from workers.models.policy import load_policy
from workers.models.settings import ModelStageSettings
from workers.models.snapshots import snapshot
from workers.models.tuning import USUAL_LORA, LoraOptions
from workers.sampling.agreement import check_agreement
from workers.sampling.choice import SamplerChoice
from workers.sampling.settings import EngineSettings, Placement
from workers.sampling.transformers_sampler import ConcurrentSampler, TransformersSampler
from workers.sampling.whole_weights import WholeWeights
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result

UNSERVABLE = {
    "DoRA": LoraOptions(dora=True),
    "trained embeddings": LoraOptions(embeddings=True),
    "lm_head": LoraOptions(("q_proj", "lm_head")),
}


@pytest.fixture(autouse=True)
def vllm_is_installed(monkeypatch):
    monkeypatch.setattr("workers.sampling.settings.has_vllm", lambda: True)


@pytest.fixture
def tuned(miniature):
    def make(tuning="lora", options=USUAL_LORA, variant="llama", device="cpu"):
        settings = ModelStageSettings(model=miniature(variant), corpus="c", output_dir="o", device=device)
        policy = load_policy(settings, tuning)
        if tuning != "full":
            policy.add_lora(4, 8, 0, options)
        return policy

    return make


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.mark.parametrize("tuning", ["full", "qlora"])
def test_other_weights_than_the_base_never_go_to_a_server(tuned, address, tuning, tmp_path, capsys):
    policy = tuned(tuning)
    with SamplerChoice(policy, EngineSettings(vllm_service=address)).open(tmp_path, None) as sampler:
        assert isinstance(sampler, TransformersSampler)
    assert "an engine of the stage's own" in capsys.readouterr().out
    served = SamplerChoice(policy, EngineSettings(vllm_url=address))
    with pytest.raises(StageError, match="Unset vllm_url"), served.open(tmp_path, None):
        pass


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("what", UNSERVABLE)
def test_an_adapter_that_vllm_cannot_serve_goes_to_transformers_or_is_refused(tuned, address, what, tmp_path, capsys):
    with simulated_gpu():
        policy = tuned(options=UNSERVABLE[what], device="cuda")
        chosen = SamplerChoice(policy, EngineSettings(vllm_service=address))
        with chosen.open(tmp_path, None):
            assert chosen.name == "transformers"
        assert what in capsys.readouterr().out.partition("Sampling with Transformers; ")[2]
        asked = SamplerChoice(policy, EngineSettings(sampler="vllm"))
        with pytest.raises(StageError, match=f"{what}.*sampler=transformers"), asked.open(tmp_path, None):
            pass


def test_auto_starts_an_engine_for_qlora_only_if_the_dequantized_weights_fit(tuned):
    with simulated_gpu() as gpu:
        served = 2 * tuned("full", device="cuda").model.num_parameters() / gpu.capacity
        policy = tuned("qlora", device="cuda")
        names = [SamplerChoice(policy, EngineSettings(vllm_memory=times * served)).name for times in (1.2, 2)]
    assert names == ["transformers", "vllm"]


def test_auto_starts_no_engine_in_the_room_that_training_needs(tuned):
    settings = rl.Settings(model="m", corpus="c", adapter="a", output_dir="o", env={"reward": "exact"})
    with simulated_gpu() as gpu:
        policy, context = tuned("full", device="cuda"), memory.CONTEXT_BYTES / gpu.capacity
        names = [SamplerChoice(policy, settings, Placement(share=times * context)).name for times in (1.5, 2)]
    assert names == ["transformers", "vllm"]


@pytest.mark.parametrize("variant", ["llama", "qwen3_5"])
@pytest.mark.parametrize("tuning", ["full", "qlora"])
def test_whole_weights_have_the_names_and_shapes_of_the_checkpoint(tuned, tuning, variant):
    policy = tuned(tuning, variant=variant)
    whole = WholeWeights(policy)
    sent = whole.of_snapshot(snapshot(policy)) if tuning == "full" else whole.dequantized()
    checkpoint = {n: t for n, t in load_file(policy.source.folder / "model.safetensors").items() if "visual" not in n}
    assert torch.equal(sent.pop("lm_head.weight"), next(t for n, t in sent.items() if "embed_tokens" in n))
    torch.testing.assert_close(sent, checkpoint, rtol=0, atol=0 if tuning == "full" else 0.12)
    rounded = {name for name in sent if not torch.equal(sent[name], checkpoint[name])}
    assert rounded == {name for name in sent if "proj" in name and tuning == "qlora"}


def test_the_check_notices_an_engine_that_keeps_the_base_and_leaves_an_adapter_as_it_was(tuned):
    policy, stale = tuned("full"), TransformersSampler(tuned("full"))
    for weight in policy.model.parameters():
        weight.detach().mul_(0.5)
    with pytest.raises(StageError, match="has other weights"):
        check_agreement(Mock(sample=stale.sample), policy, "")
    assert check_agreement(stale, policy, "") < 1e-4
    policy = tuned(options=LoraOptions(rslora=True))
    before = snapshot(policy)
    assert check_agreement(ConcurrentSampler(policy), policy, "") < 1e-4
    torch.testing.assert_close(snapshot(policy), before, rtol=0, atol=0)


# Several RL stages on one pair of ranks. Transformers stands in for vLLM, and in some it fails on the second rank.
RANKS = """
import contextlib, json, sys, torch
from peft import set_peft_model_state_dict
from safetensors.torch import load_file
from workers import rl
from workers.models.policy import load_policy
from workers.sampling import choice, settings as engine_settings
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler
from workers.sampling.vllm_engine import LocalEngine
from workers.stage.errors import StageError
from workers.training import fit, ranks

class StandIn(LocalEngine):
    def __init__(self, arguments, environment):
        self.policy = load_policy(settings, "lora" if arguments.get("enable_lora") else "full")
    def start(self):
        if fault == "start":
            raise StageError("no kernel image")
    def load(self, name, folder):
        if not self.policy.adapter:
            self.policy.load_adapter(folder, trainable=False)
        set_peft_model_state_dict(self.policy.adapter, load_file(folder / "adapter_model.safetensors"))
    def replace_weights(self, weights):
        self.policy.model.load_state_dict({n: -t if fault == "weights" else t for n, t in weights.items()})
    def sample(self, prompts, parameters):
        requests = [Request(prompt, own["max_tokens"], own["seed"]) for prompt, own in zip(prompts, parameters)]
        replies = TransformersSampler(self.policy).sample(requests, parameters[0]["temperature"]) if prompts else []
        return [(reply.tokens, reply.logprobs) for reply in replies]
    def close(self):
        pass

choice.LocalEngine, engine_settings.has_vllm = StandIn, lambda: True
choice.sampler_name = lambda given, _, *more: engine_settings.sampler_name(given, "cuda", *more)
with ranks.process_group(torch.device("cpu")) as group:
    fit.process_group = lambda device: contextlib.nullcontext(ranks.Ranks(group.rank, group.world_size))
    for given, fault in json.loads(sys.argv[1]):
        settings, fault = rl.Settings(**given), group.rank == 1 and fault
        rl.run(settings)
        group.barrier()
"""


@pytest.mark.slow
def test_sharded_ranks_sample_with_their_engines_or_all_go_on_without(
    miniature, echo_corpus, echo_sft, tuned, tmp_path, monkeypatch
):
    tuned("full").save(tmp_path / "sft", "sft")
    (tmp_path / "stages.py").write_text(RANKS)
    (tmp_path / "rewards.py").write_text("def total(completion_ids, **_):\n    return list(map(sum, completion_ids))\n")
    common = {"model": str(miniature()), "corpus": str(echo_corpus), "device": "cpu", "gpus": 2, "shard": True}
    common |= {"env": {"reward": f"{tmp_path}/rewards.py:total"}, "max_tokens": 3, "batch_size": 16, "max_steps": 3}
    full, lora = (common | {"adapter": str(folder), "learning_rate": 1e-2} for folder in (tmp_path / "sft", echo_sft))
    runs = {
        "full": (full, None, "vllm"),
        "lora": (lora, None, "vllm"),
        "ahead": (full | {"max_async_level": 1}, None, "vllm"),
        "unstarted": (lora, "start", "transformers"),
        "wrong": (full, "weights", "transformers"),
    }
    jobs = [(given | {"output_dir": str(tmp_path / name)}, fault) for name, (given, fault, _) in runs.items()]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    launch = "from workers.training.launch import _torchrun; _torchrun('stages', 2)"
    process = start(["-c", launch, json.dumps(jobs)])
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert output.count("going on without vLLM") == 4
    assert "on rank 1, no kernel image" in output
    for name, (_, _, sampler) in runs.items():
        assert read_result(tmp_path / name)["sampler"] == sampler
        gaps = [row["logprob_mismatch"] for row in read_jsonl(tmp_path / name / "metrics.jsonl")]
        assert (len(gaps), max(gaps) < 1e-3) == (3, name != "ahead")
