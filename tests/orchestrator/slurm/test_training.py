"""The built-in pipeline, on miniature models."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

REHEARSAL = ("+sweep=qwen_sizes", "budget=rehearsal", "device=cpu", "cluster=slurm", "cluster.slurm.nodes=2")
OFFLINE = {"HF_HUB_OFFLINE": "1"}


def weights(folder):
    import torch
    from safetensors.torch import load_file

    (path,) = folder.glob("*/*model.safetensors")
    return torch.cat([weight.flatten() for _, weight in sorted(load_file(path).items())])


def test_sharded_sft_on_two_nodes_gives_the_weights_of_one_process(project, slurm, tmp_path):
    later = ("training_mode=sft-baseline", "sft.demonstrations=given", "model=qwen2_5_0_5b")
    sharded = ("model.tuning=full", "sft.shard=true", "stages.sft.resources.nodes=2", "sft.learning_rate=1e-3")
    launch = project.start(*REHEARSAL, *later, *sharded, "cluster.dashboard=false", env=OFFLINE)
    assert launch.process.wait(1500) == 0, launch.output
    rows = project.rows("sft", "qwen_sizes")
    assert sorted(row["host"] for row in rows) == ["node1", "node2"]
    assert all("Sharding the weights and the optimizer over 2 ranks" in Path(row["log"]).read_text() for row in rows)

    def alone(name, *more):
        words = [
            sys.executable,
            *rows[0]["args"][1:],
            "--nodes",
            "1",
            "--no-shard",
            "--output-dir",
            tmp_path / name,
            *more,
        ]
        subprocess.run([*slurm.on("login"), *words], env=project.env | OFFLINE, check=True)
        return weights(tmp_path / name)

    expected, untrained = alone("alone"), alone("untrained", "--epochs", "0")
    distance = (weights(Path(project.stage("sft", name="qwen_sizes")["path"])) - expected).norm()
    print(f"distance {distance:.3g}, update {(expected - untrained).norm():.3g}")
    assert distance < 1e-3 * (expected - untrained).norm()


def test_the_rehearsal_outlives_its_time_limit(project, slurm):
    small = ("cluster.slurm.cpus_per_node=1", "cluster.slurm.memory=8GB", "cluster.slurm.gpus_per_node=1")
    on_gpus = ("stages.sft.resources.gpus=1", "stages.rl.resources.gpus=1")
    launch = project.start(*REHEARSAL, *small, *on_gpus, "cluster.slurm.time=1", env=OFFLINE)
    assert launch.process.wait(1700) == 0, launch.output

    job = slurm.wait_for(project.job("qwen_sizes"), "COMPLETED")
    print(f"requeued {job['Restarts']} times")
    assert int(job["Restarts"]) > 0
    manifest = project.status("qwen_sizes")
    assert (manifest["status"], len(manifest["completed_run_ids"])) == ("ok", 3)
    assert {row["host"] for row in manifest["commands"]} == {"node1", "node2"}
    assert {row["reason"] for row in manifest["commands"]} <= {None, "cancelled"}
    finished = Counter(row["key"] for row in manifest["commands"] if row["reason"] is None)
    assert set(finished.values()) == {1}
    project.assert_nothing_left("sweep-*")
