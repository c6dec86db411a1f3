import subprocess
import sys

from tests.orchestrator.harness import REPOSITORY

# What the project needs beyond torch, transformers and peft, and what those three bring.
ABSENT = ["datasets", "hydra", "omegaconf", "openai", "optuna", "plotly", "pyarrow", "pydantic", "ray", "sqlite_utils"]


def test_the_trainer_benchmark_on_random_weights_needs_only_torch_transformers_and_peft(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({ABSENT}))\n")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    command = [sys.executable, "-m", "benchmarks.trainer", "--random-weights", "tiny", "--work", "sft", "grpo32"]
    # It fails unless both sides did the same work, and for SFT reached the same losses.
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("times as fast") == 2
