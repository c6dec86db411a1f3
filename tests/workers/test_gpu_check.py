"""The GPU check's own CUDA branches, on a simulated card without bf16. tests/test_benchmarks.py runs the command."""

import re

import pytest

from benchmarks.gpu_check import gradients, memory, sampling, works
from benchmarks.gpu_check.bench import Bench
from benchmarks.gpu_check.table import render
from tests.workers.simulated_gpu import simulated_gpu
from workers.models.packing import pack


@pytest.mark.slow
def test_the_checks_hold_in_fp16_and_measure_memory(tmp_path, capsys, monkeypatch):
    # fp16 is slow on a CPU. These cases take all the branches.
    names = ("GRPO trees, checkpointing", "SFT rows, out of memory", "full GRPO trees, checkpointing")
    cases = {name: gradients.CASES[name] for name in names}
    monkeypatch.setattr(gradients, "CASES", cases)
    with simulated_gpu(bf16=False):
        bench = Bench(tmp_path / "tiny", "cuda", every_dtype=True)
        bench.build("tiny")
        rows = [*gradients.run(bench), *sampling.run(bench), next(memory.run(bench))]
    assert not any(row.failed for row in rows), render([("", "", row) for row in rows])
    assert all(row.case.startswith("fp16") for row in rows)
    assert "Out of memory" in capsys.readouterr().out
    assert re.fullmatch(r"\d\.\d\d of the estimate", rows[-1].note)


@pytest.mark.parametrize("hidden_size", [576, 896, 1536, 2048, 3584])
@pytest.mark.parametrize("budget", [1024, 16384])
def test_a_gpu_takes_the_rows_for_trees_as_trees_at_the_real_sizes(hidden_size, budget):
    contexts = [sample.context for sample in works.TREES.samples()]
    assert all(batch.needs_mask for batch in pack(contexts, budget, hidden_size))
