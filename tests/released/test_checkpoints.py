"""A run that the release began, and SIGTERM stopped, goes on to the end that the release's unbroken run reached."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

HERE = Path(__file__).parent
STORED = HERE / "checkpoints"
COMMANDS = json.loads((STORED / "commands.json").read_text())
# Of the adapter's size. Processors round differently, which moves it by far less.
TOLERANCE = 1e-3


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def adapter(folder):
    weights = load_file(folder / "adapter/adapter_model.safetensors")
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


@pytest.mark.parametrize("stage", ["sft", "rl"])
def test_a_released_checkpoint_resumes(project, stage):
    shutil.copytree(STORED, project.folder, dirs_exist_ok=True)
    for name in ("fetch", "corpus"):
        [result] = (HERE / "rehearsal/outputs/stages").glob(f"{name}-*")
        shutil.copytree(result, project.folder / name)
    stopped, unbroken, resumed = (
        STORED / stage / "stopped",
        STORED / stage / "unbroken",
        project.folder / stage / "stopped",
    )

    command = [sys.executable, *COMMANDS[stage], "--output-dir", f"{stage}/stopped"]
    env = project.env | {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    process = subprocess.run(command, cwd=project.folder, env=env, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stdout + process.stderr

    # The rows hold timings, so a run that started again could not have written the same ones.
    earlier = metrics(stopped)
    assert metrics(resumed)[: len(earlier)] == earlier
    assert len(earlier) < len(metrics(unbroken))
    for row, released in zip(metrics(resumed), metrics(unbroken), strict=True):
        names = released.keys() & {"step", "loss", "learning_rate", "reward/all/mean"}
        assert {name: row[name] for name in names} == pytest.approx({name: released[name] for name in names}, abs=1e-4)
    assert np.linalg.norm(adapter(resumed) - adapter(unbroken)) < TOLERANCE * np.linalg.norm(adapter(unbroken))
