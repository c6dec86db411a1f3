"""Miniature models and small corpora. torch is imported only by the tests that ask for a model."""

import functools

import pytest

from tests.workers.provider import running_provider
from workers.data.problem import Problem
from workers.stage.files import write_jsonl

# Each is an architecture and what is changed in its config.
VARIANTS = {
    "llama": ("llama", {}),
    "qwen2": ("qwen2", {}),
    "bf16_qwen2": ("qwen2", {"dtype": "bfloat16"}),
    "qwen3": ("qwen3", {}),
    "qwen3_5": ("qwen3_5", {}),
    "sliding_qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "capped_gemma2": ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5, "sliding_window": 6}),
    "scaled_granite": ("granite", {"logits_scaling": 4.0}),
    "dropout_gpt2": ("gpt2", {}),
}


@pytest.fixture(params=VARIANTS)
def variant(request):
    return request.param


@pytest.fixture(scope="session")
def miniature(tmp_path_factory):
    """The folder of a variant. Its weights are large enough for a wrong mask or position to show."""

    @functools.cache
    def build(variant="llama"):
        import torch

        from workers.models.miniature import build_miniature

        torch.set_num_threads(1)
        architecture, changes = VARIANTS[variant]
        folder = tmp_path_factory.mktemp(variant)
        build_miniature(architecture, folder, initializer_range=0.15, **changes)
        return folder

    return build


@pytest.fixture
def bf16_storage_at_any_size(monkeypatch):
    """So that a miniature in bf16 takes the path of a large model on every processor."""
    monkeypatch.setattr("workers.models.cpu.bf16_storage._MIN_BYTES_SAVED", 0)


@pytest.fixture(params=["MKL", "oneDNN"])
def either_library(request, monkeypatch):
    monkeypatch.setattr("workers.models.cpu.matmul.USES_MKL", request.param == "MKL")


@pytest.fixture
def make_policy(miniature, tmp_path, bf16_storage_at_any_size):
    """A miniature whose adapter is not zero, so that all of its weights get gradients."""

    def make(variant="llama", model=None, **settings):
        import torch

        from workers.models.policy import load_policy
        from workers.models.settings import ModelStageSettings

        folders = {"model": model or miniature(variant), "corpus": tmp_path, "output_dir": tmp_path}
        policy = load_policy(ModelStageSettings(**{"device": "cpu"} | folders | settings))
        policy.add_lora(rank=4, alpha=8, seed=0)
        for name, parameter in policy.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.05)
        return policy

    return make


@pytest.fixture(scope="session")
def echo_corpus(tmp_path_factory):
    """Problems of uneven length, each answered by the letter that it ends with."""
    folder = tmp_path_factory.mktemp("corpus")
    problems = [
        Problem(f"p{n}", [{"role": "user", "content": "say " * (n % 3) + a}], a, [{"role": "assistant", "content": a}])
        for n, a in enumerate("abababababab")
    ]
    for split, rows in {"sft": problems, "rl": problems, "validation": problems[:4], "test": problems[4:10]}.items():
        write_jsonl(folder / f"{split}.jsonl", map(vars, rows))
    return folder


@pytest.fixture(scope="session")
def echo_sft(miniature, echo_corpus, tmp_path_factory):
    """An SFT stage that has learned to reply with a letter and stop, but not always with the right one."""
    from workers import sft

    folder = tmp_path_factory.mktemp("sft")
    folders = {"model": miniature(), "corpus": echo_corpus, "output_dir": folder}
    sft.run(sft.Settings(**folders, device="cpu", epochs=4, batch_size=12, learning_rate=1e-2))
    return folder


@pytest.fixture
def provider():
    with running_provider() as server:
        yield server
