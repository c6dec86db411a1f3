"""FSDP2 on gloo ranks, against one process. Two ranks are two nodes, and three are on one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig

from tests.workers.simulated_gpu import simulated_gpu
from tests.workers.training.on_nodes import on_nodes, outputs_of
from tests.workers.training.test_fit import assert_close_metrics, metrics
from workers import rl, sft
from workers.stage.command import BadSettings, parse
from workers.stage.files import read_jsonl, read_result
from workers.training.start import Start

# Runs several stages in one set of ranks, since starting those is what takes time. It notes what each rank holds.
STAGES = """
import contextlib, importlib, json, sys, torch
from workers.models import gpu_layers, loading, policy
from workers.stage.command import parse
from workers.training import fit, learner, ranks

def step(self, rate, real=learner.Learner.step):
    real(self, rate)
    weights = [getattr(weight, "_local_tensor", weight) for weight in self.policy.model.parameters()]
    moments = [each for state in self.state_dict()["optimizer"]["state"].values() for each in state.values()]
    held.update(weights=sum(w.untyped_storage().nbytes() for w in weights), moments=sum(m.nbytes for m in moments))

def as_on_a_gpu(self, device, real=policy.Policy.shard):
    sharding = real(self, device)
    if self.dtype == torch.bfloat16:
        gpu_layers.fuse_lora(self.model)
    return sharding

learner.Learner.step, policy.Policy.shard, held = step, as_on_a_gpu, {}
with ranks.process_group(torch.device("cpu")) as group:
    fit.process_group = lambda device: contextlib.nullcontext(ranks.Ranks(group.rank, group.world_size))
    for name, argv in json.loads(sys.argv[1]):
        module = importlib.import_module(name)
        settings = parse(module.Settings, argv)
        loading.compute_dtype = lambda *_: torch.bfloat16 if "bf16" in settings.output_dir.name else torch.float32
        module.run(settings)
        (settings.output_dir / f"held-{group.rank}.json").write_text(json.dumps(held))
        group.barrier()
"""
# Seven rows of uneven length, a pass for each: no number of ranks has as many passes on each.
SFT = ["--batch-size", 7, "--micro-batch-tokens", 30, "--schedule", "constant", "--weight-decay", 0.1]
FULL = [*SFT, "--tuning", "full"]
VALIDATED = ["--validation", '{"interval": 1, "num_examples": 2}', "--keep", "best"]
# Two problems a step, so that of three ranks one samples nothing.
RL = ["--env", '{"reward": "exact"}', "--max-tokens", 3, "--batch-size", 16, "--kl-weight", 0.1, "--max-steps", 3]


@pytest.fixture(scope="module")
def runs(miniature, echo_corpus, echo_sft, tmp_path_factory):
    """The folder of each run, named for what it trains and on how many ranks."""
    root = tmp_path_factory.mktemp("runs")
    (root / "stages.py").write_text(STAGES)

    def job(stage, name, *more, variant="llama"):
        words = ["--model", miniature(variant), "--corpus", echo_corpus, "--output-dir", root / name, "--device", "cpu"]
        return stage, [str(word) for word in (*words, "--learning-rate", 1e-3, *more)]

    def run(ranks, jobs):
        if ranks == 1:
            for stage, argv in jobs:
                stage.run(parse(stage.Settings, argv))
            return
        nodes, gpus = (2, 1) if ranks == 2 else (1, ranks)
        given = [(stage.__name__, [*argv, f"--nodes={nodes}", f"--gpus={gpus}", "--shard"]) for stage, argv in jobs]
        launch = "import pathlib; from workers.training.launch import _torchrun\n"
        launch += f"_torchrun('stages', {gpus}, {nodes}, pathlib.Path({str(root)!r}))"
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(root), prepend=":")
            with on_nodes(*[["-c", launch, json.dumps(given)]] * nodes) as processes:
                output = "".join(outputs_of(processes))
        assert [process.returncode for process in processes] == [0] * nodes, output
        assert output.count("Sharding the weights") == ranks * len(jobs)

    def usual(ranks):
        return [
            job(sft, f"full-{ranks}", *FULL, "--max-steps", 4),
            job(sft, f"lora-{ranks}", *SFT, "--max-steps", 4, "--gradient-checkpointing"),
            job(sft, f"best-{ranks}", *FULL, *VALIDATED, "--max-steps", 3, "--learning-rate", 0.04),
            job(sft, f"hybrid-{ranks}", *FULL, "--max-steps", 2, variant="qwen3_5"),
            job(rl, f"rl_lora-{ranks}", *RL, "--adapter", echo_sft),
            job(rl, f"rl_full-{ranks}", *RL, "--adapter", root / "taught"),
        ]

    def grown(name, shorter, steps):
        shutil.copytree(root / shorter, root / name)
        return job(sft, name, *FULL, "--max-steps", steps)

    taught = job(sft, "taught", "--tuning", "full", "--epochs", 5, "--batch-size", 12, "--learning-rate", 3e-3)
    starts = [job(sft, "start", *FULL, "--epochs", 0), job(sft, "lora-start", "--epochs", 0)]
    starts.append(job(sft, "hybrid-start", *FULL, "--epochs", 0, variant="qwen3_5"))
    run(1, [taught, *starts, job(sft, "on-1", *FULL, "--max-steps", 1), *usual(1)])
    mixed = [job(sft, f"{name}-bf16", *flags, "--max-steps", 4) for name, flags in (("full", FULL), ("lora", SFT))]
    run(2, [*usual(2), *mixed, grown("on-1-2", "on-1", 2)])
    run(3, [*usual(3), grown("on-1-2-3", "on-1-2", 3)])
    run(1, [grown("on-1-2-3-1", "on-1-2-3", 4)])
    (root / "rl_lora-start").symlink_to(echo_sft)
    return root


def weights(folder):
    [path] = folder.glob("*/*model.safetensors")
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())])


def assert_same_update(folder, expected, untrained):
    assert (weights(folder) - weights(expected)).norm() < 1e-3 * (weights(expected) - weights(untrained)).norm()
    assert_close_metrics(folder, expected)


STARTS = {"full": "start", "best": "start", "rl_full": "taught"}


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("name", ["full", "lora", "best", "hybrid", "rl_lora", "rl_full"])
def test_ranks_with_uneven_work_make_the_update_of_one_process(runs, name, ranks):
    assert all(row["grad_norm"] > 0 for row in metrics(runs / f"{name}-1") if row["step"])
    assert_same_update(runs / f"{name}-{ranks}", runs / f"{name}-1", runs / STARTS.get(name, f"{name}-start"))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "dtype"), [("full", torch.bfloat16), ("lora", torch.float32)])
def test_shards_in_fp32_compute_in_bf16(runs, name, dtype):
    found, wanted = ([row["loss"] for row in metrics(runs / f"{name}-{way}")] for way in ("bf16", 1))
    assert found == pytest.approx(wanted, rel=0.04)
    assert found != pytest.approx(wanted, abs=1e-4)
    assert weights(runs / f"{name}-bf16").dtype == dtype
    if name == "full":
        assert json.loads((runs / "full-bf16/model/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("tuning", "gigabytes", "wanted"), [("full", 80, False), ("full", 24, True), ("lora", 24, False), ("lora", 6, True)]
)
def test_a_model_is_sharded_by_itself_where_it_would_not_fit_a_card(tuning, gigabytes, wanted, tmp_path):
    sizes = {"hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36, "vocab_size": 151936}
    AutoConfig.for_model("qwen2", **sizes, num_attention_heads=16, num_key_value_heads=2).save_pretrained(tmp_path)
    settings = sft.Settings(model=tmp_path, corpus=tmp_path, output_dir=tmp_path / "out", gpus=2)
    with simulated_gpu(gigabytes * 10**9):
        assert Start(tuning).wants_shards(settings, torch.device("cuda", 0)) == wanted


@pytest.mark.slow
def test_the_kept_step_of_a_sharded_run_may_be_an_earlier_one(runs):
    assert read_result(runs / "best-3")["kept_step"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_each_rank_holds_about_its_share_of_the_weights_and_the_optimizer(runs, ranks):
    whole = weights(runs / "full-1").nbytes
    for rank in range(ranks):
        held = json.loads((runs / f"full-{ranks}/held-{rank}.json").read_text())
        assert held == pytest.approx({"weights": whole / ranks, "moments": 2 * whole / ranks}, rel=0.07)


@pytest.mark.slow
def test_a_checkpoint_goes_on_with_any_number_of_ranks(runs):
    names = sorted(path.name for path in (runs / "on-1-2/checkpoints").iterdir())
    assert names == ["step-00000002.pt", "step-00000002.shard-0-of-2.pt", "step-00000002.shard-1-of-2.pt"]
    for step, name in enumerate(("on-1", "on-1-2", "on-1-2-3")):  # No step was trained again.
        first, last = ([*read_jsonl(runs / each / "metrics.jsonl")][step] for each in (name, "on-1-2-3-1"))
        assert first["timestamp"] == last["timestamp"]
    assert [path.name for path in (runs / "on-1-2-3-1/checkpoints").iterdir()] == ["step-00000004.pt"]
    assert_same_update(runs / "on-1-2-3-1", runs / "full-1", runs / "start")


@pytest.mark.slow
def test_a_checkpoint_that_lacks_a_shard_is_passed_over(runs, miniature, echo_corpus, tmp_path, capsys):
    folder = shutil.copytree(runs / "on-1-2", tmp_path / "damaged")
    (folder / "checkpoints/step-00000002.shard-1-of-2.pt").unlink()
    words = ["--model", miniature("llama"), "--corpus", echo_corpus, "--output-dir", folder, "--device", "cpu", *FULL]
    sft.run(parse(sft.Settings, [*map(str, words), "--learning-rate", "1e-3", "--max-steps", "4"]))
    assert "Passing over the damaged checkpoint" in capsys.readouterr().out
    assert torch.equal(weights(folder), weights(runs / "full-1"))


@pytest.mark.parametrize(
    ("flags", "words"), [([], "several GPUs"), (["--gpus", "2", "--tuning", "qlora"], "cannot be sharded")]
)
def test_sharding_that_cannot_be_done_is_refused(flags, words):
    with pytest.raises(BadSettings, match=words):
        parse(sft.Settings, ["--model", "m", "--corpus", "c", "--output-dir", "o", "--shard", *flags])
