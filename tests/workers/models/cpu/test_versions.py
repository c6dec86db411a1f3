"""The fast CPU layers step aside on a library's version that they do not know."""

import re
from pathlib import Path

import pytest
import torch

from tests.workers.models.stock import assert_matches_naive, branching_samples
from workers.models import cpu
from workers.models.cpu.matmul import on_x86
from workers.models.logprobs import logprobs_by_sample
from workers.sampling.sampler import Request
from workers.sampling.transformers_sampler import TransformersSampler

pytestmark = pytest.mark.skipif(not on_x86(), reason="needs an x86 CPU")


def has_our_layers(policy):
    return any(type(layer).__module__.startswith(cpu.__name__) for layer in policy.model.modules())


def outputs(policy):
    replies = TransformersSampler(policy).sample([Request([1, 2, 3, n], 4, n) for n in range(4)], 1.0)
    return logprobs_by_sample(policy, branching_samples()), [reply.tokens for reply in replies]


@pytest.mark.parametrize("library", cpu.KNOWN_VERSIONS, ids=lambda library: library.__name__)
def test_an_unknown_version_is_logged_and_takes_the_plain_path_to_the_same_results(
    make_policy, library, monkeypatch, capsys
):
    fast = make_policy("bf16_qwen2")
    wanted = outputs(fast)
    assert has_our_layers(fast)
    assert "fast CPU layers are off" not in capsys.readouterr().out

    monkeypatch.setitem(cpu.KNOWN_VERSIONS, library, ((0, 1), (0, 2)))
    plain = make_policy("bf16_qwen2")
    assert f"not tested with {library.__name__} {library.__version__}" in capsys.readouterr().out
    assert not has_our_layers(plain)
    assert {weight.dtype for weight in plain.model.parameters()} == {torch.float32}
    (batch,) = plain.pack([[1, 2, 3], [1, 2, 4]])
    assert list(batch.inputs(plain.device)) == ["input_ids", "attention_mask", "position_ids"]
    torch.testing.assert_close(outputs(plain), wanted, atol=1e-4, rtol=0)
    assert_matches_naive(plain, branching_samples())


def test_the_known_versions_are_those_that_the_tests_are_run_with():
    script = (Path(__file__).parents[4] / ".ci/torch-range").read_text()
    for library, known in cpu.KNOWN_VERSIONS.items():
        ends = re.findall(rf"\b{library.__name__}==(\d+)\.(\d+)", script)
        assert tuple((int(major), int(minor)) for major, minor in ends) == known
