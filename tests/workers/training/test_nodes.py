"""How the nodes of a stage meet. test_fit.py and test_sharding.py train on two."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.workers.training.on_nodes import on_nodes, outputs_of
from workers import rl, sft
from workers.stage.errors import StageError
from workers.training.launch import data_parallel
from workers.training.ranks import Ranks
from workers.training.start import Start

MEET = """
import pathlib, sys
from workers.training.nodes import rendezvous
with rendezvous(int(sys.argv[1]), pathlib.Path(sys.argv[2])) as met:
    print(met.file.name, oct(met.file.stat().st_mode)[-3:], met.file.read_bytes())
"""
FOLDERS = {"model": "m", "corpus": "c", "output_dir": "o"}


def test_all_nodes_get_one_new_private_file_whatever_an_earlier_attempt_left(tmp_path):
    (tmp_path / ".ranks-0").write_text("the addresses of ranks that are gone")
    with on_nodes(*[["-c", MEET, 3, tmp_path]] * 3) as nodes:
        (said,) = set(outputs_of(nodes))
    assert said.split()[1:] == ["600", "b''"]
    assert not any(tmp_path.iterdir())


def test_a_node_that_does_not_share_the_folder_says_so(tmp_path):
    with on_nodes(["-c", MEET, 2, tmp_path / "here"], ["-c", MEET, 2, tmp_path / "there"]) as nodes:
        assert f"node 1 and node 0 do not share {tmp_path / 'there'}" in nodes[1].communicate()[0]


def test_ranks_are_numbered_over_the_nodes_and_a_failure_names_its_rank(tmp_path, monkeypatch):
    (tmp_path / "probe.py").write_text(
        "import json, os, pathlib, sys, time\n"
        "own, folder = [int(os.environ[n]) for n in ('RANK', 'LOCAL_RANK', 'WORLD_SIZE')], pathlib.Path(sys.argv[1])\n"
        "(folder / f'{own[0]}.partial').write_text(json.dumps(own))\n"
        "(folder / f'{own[0]}.partial').rename(folder / f'{own[0]}.json')\n"
        "while own[0] == 3 and len(list(folder.glob('*.json'))) < 4: time.sleep(0.05)\n"
        "sys.exit(7 if own[0] == 3 else 0)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    launch = "import pathlib, sys; from workers.training.launch import _torchrun\n"
    launch += "_torchrun('probe', 2, 2, pathlib.Path(sys.argv[1]))"
    with on_nodes(*[["-c", launch, tmp_path]] * 2) as nodes:
        outputs = outputs_of(nodes)
    found = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    assert found == [[0, 0, 4], [1, 1, 4], [2, 0, 4], [3, 1, 4]], outputs
    assert "rank 3 of 4 exited with code 7" in outputs[1]


def test_a_cpu_rank_exits_with_its_code_and_output_before_the_teardown_in_which_gloo_may_abort(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import atexit, os, sys, torch\n"
        "sys.last = type('Aborting', (), {'__del__': lambda self, abort=os.abort: abort()})()\n"
        "atexit.register(print, 'closed')\n"
        "sys.exit(3)"
    )
    variables = {"LOCAL_RANK": "0", "LOCAL_WORLD_SIZE": "1", "PYTHONPATH": str(tmp_path), "PYTHONUNBUFFERED": ""}
    command = [sys.executable, "-m", "workers.training.rank_main", "0", "1", "probe"]
    ended = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (3, "closed\n"), ended.stderr


def test_ranks_whose_cards_compute_in_different_dtypes_are_refused(miniature, tmp_path):
    class BesideAnOlderCard(Ranks):
        def all_gather(self, items):
            return [*items, "float16"]

    settings = sft.Settings(model=miniature(), corpus=tmp_path, output_dir=tmp_path, device="cpu")
    with pytest.raises(StageError, match="float16 and float32"):
        Start().load(settings, BesideAnOlderCard(), torch.device("cpu"))


def test_a_save_leaves_alone_what_nfs_keeps_of_a_deleted_checkpoint_that_is_still_open(train, tmp_path):
    (undeletable := tmp_path / "run/checkpoints/.nfs0001").mkdir(parents=True)
    train(sft, "run", max_steps=1)
    assert sorted(path.name for path in undeletable.parent.iterdir()) == [".nfs0001", "step-00000001.pt"]


@pytest.mark.parametrize(
    ("nodes", "variables", "words"),
    [
        (2, {}, "needs this command on each node"),
        (2, {"NODE_RANK": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, r"NODE_RANK \(0 to 1\)"),
        (1, {"NNODES": "2", "ORCHESTRATOR_NODE_ADDRESS": "127.0.0.1"}, "needs --nodes 2"),
    ],
)
def test_a_command_whose_nodes_are_not_its_environments_is_refused(nodes, variables, words, monkeypatch):
    monkeypatch.delenv("NODE_RANK", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StageError, match=words):
        data_parallel(sft.run, "workers.sft")(sft.Settings(**FOLDERS, nodes=nodes))


def test_each_ranks_engine_has_gpus_of_that_ranks_node(monkeypatch):
    monkeypatch.setattr("workers.sampling.settings.has_vllm", lambda: True)
    settings = rl.Settings(**FOLDERS, adapter="a", env={"reward": "exact"}, gpus=6, vllm_gpus=4, nodes=2)
    assert [settings.engine_gpus(rank) for rank in range(settings.processes)] == [(2, 3), (4, 5), (2, 3), (4, 5)]
