import math
import re
import subprocess
import sys

import pytest

from benchmarks.gpu_check import CHECKS
from benchmarks.gpu_check.table import within
from benchmarks.shared_engine import most_at_once
from tests.orchestrator.harness import REPOSITORY

# What the project needs beyond torch, transformers and peft, and what those three bring.
ABSENT = ["datasets", "hydra", "omegaconf", "openai", "optuna", "plotly", "pyarrow", "pydantic", "ray", "sqlite_utils"]
# The sampler kills its process, and a token of a tree sees the branches before its own.
PLANTED = """
if "benchmarks.gpu_check.worker" in sys.orig_argv:
    import signal
    from workers.models.packing import MicroBatch
    from workers.sampling.transformers_sampler import TransformersSampler

    TransformersSampler.sample = lambda *_: signal.raise_signal(signal.SIGKILL)
    sound = MicroBatch.inputs
    MicroBatch.inputs = lambda *given: {"input_ids": sound(*given)["input_ids"]}
"""


@pytest.fixture
def start_up(tmp_path, monkeypatch):
    """The file that every Python process runs first. It hides the other libraries."""
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    return tmp_path / "sitecustomize.py"


@pytest.mark.slow
def test_the_trainer_benchmark_on_random_weights_needs_only_torch_transformers_and_peft(start_up):
    command = [sys.executable, "-m", "benchmarks.trainer", "--random-weights", "tiny", "--work", "sft", "grpo32"]
    # It fails unless both sides did the same work, and for SFT reached the same losses.
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("times as fast") == 2


def test_a_work_that_only_trl_can_do_is_refused_for_the_plain_loop():
    command = [sys.executable, "-m", "benchmarks.trainer", "--random-weights", "tiny", "--work", "dpo"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert (done.returncode, "--work dpo needs --peer trl" in done.stderr) == (2, True)


def gpu_check(*flags):
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", *flags], cwd=REPOSITORY, capture_output=True, text=True
    )
    return done, [line for line in done.stdout.splitlines() if line.startswith("tiny ")]


@pytest.mark.slow
def test_the_gpu_check_passes_on_a_miniature_with_only_torch_transformers_and_peft(start_up):
    done, rows = gpu_check("--device", "cpu")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {row.split()[1] for row in rows} == set(CHECKS)
    assert all(" ok" in row for row in rows if row.split()[1] in ("gradients", "sampling", "resume"))


@pytest.mark.slow
def test_the_gpu_check_goes_on_after_a_crash_and_exits_1_on_a_mismatch(start_up):
    start_up.write_text(start_up.read_text() + PLANTED)
    done, rows = gpu_check("--device", "cpu", "--checks", "sampling", "gradients")
    assert done.returncode == 1
    assert re.search("sampling .* ERROR .* code -9", rows[0])
    # Only trees have a mask.
    compared = [row for row in rows if re.search(": (gradient|log-probabilities) ", row)]
    assert {("trees" in row, "MISMATCH" in row) for row in compared} == {(True, True), (False, False)}


def test_the_gpu_check_without_a_gpu_says_what_to_do(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done, rows = gpu_check()
    assert (done.returncode, rows) == (2, [])
    assert "add --device cpu" in done.stderr


@pytest.mark.parametrize(("error", "limit"), [(2.0, 1.0), (math.nan, 1.0), (0.0, math.nan), (0.0, math.inf)])
def test_an_error_above_its_limit_or_a_number_that_is_not_finite_is_a_mismatch(error, limit):
    assert within("case", error, limit).failed


@pytest.mark.slow
def test_the_sweep_benchmark_on_cuda_without_a_gpu_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in ("train.csv", "test.csv"):
        (tmp_path / name).touch()
    command = [sys.executable, "-m", "benchmarks.whole_sweep", tmp_path, "--device", "cuda"]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 2
    assert "needs a GPU" in done.stderr


@pytest.mark.parametrize(
    ("spans", "most"), [([(0, 1), (1, 2)], 1), ([(0, 9), (1, 2), (3, 4)], 2), ([(0, 5), (1, 5), (4, 6)], 3)]
)
def test_attempts_count_as_at_once_only_while_all_of_them_run(spans, most):
    assert most_at_once([{"started_at": start, "finished_at": end} for start, end in spans]) == most
