"""One root with some history, made once by real launches. Each test gets a copy of it.

`wide` ran two learning rates with two seeds. Then a trial was pinned, and `train` was forced where lr is 1.
`deep` shares `prepare` and one `train` with it, and its other trial failed with a checkpoint.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys

import pytest

from orchestrator.cli.main import main
from orchestrator.store.layout import Root
from tests.orchestrator.harness import Project

TRAIN = """
out=$1 lr=$2 seed=$3
echo "training $lr $seed"
if [ $lr = 3 ] || { [ $lr$seed = 20 ] && [ ! -e $out/checkpoint ]; }; then touch $out/checkpoint; sleep 0.2; exit 1; fi
echo '{"step": 1, "loss": 9, "eval": {"reward": null}}' > $out/metrics.jsonl
echo '{"step": 2, "loss": '$lr', "eval": {"reward": 0.5}, "note": "text"}' >> $out/metrics.jsonl
echo $RANDOM > $out/weights
improved=$([ $lr = 2 ] && echo true || echo false)
echo '{"score": '$((lr * 10 + seed * 2))', "cost_usd": 0.25, "improved": '$improved'}' > $out/result.json
"""
BOTH = """
lr: 1
seed: 1
cluster: {cpus: 2, gpus: 1, dashboard: false}
stages:
  prepare:
    cmd: [bash, -c, 'echo prepared; echo ''{"cost_usd": 1}'' > "$0/result.json"', "${out:}"]
  train:
    cmd: [bash, train.sh, "${out:}", "${lr}", "${seed}", "${out:prepare}"]
    resources: {gpus: 0.5}
"""
WIDE = """\
    retries: 1
  borrowed: {from: outputs/mine}
  export:
    cmd: [bash, -c, 'mkdir -p outputs/exports; echo exported > outputs/exports/table']
    outputs: [outputs/exports]
  best:
    scope: sweep
    cmd: [cp, "${out:train}/weights", "${sweep_dir:}/best"]
    outputs: ["${sweep_dir:}/best"]
sweep: {params: {lr: [1, 2], seed: [0, 1]}, metric: train.score, average_over: [seed]}
"""
DEEP = "sweep: {params: {lr: [2, 3]}, metric: train.score}\n"
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "shutil.copyfile"}


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("original") / "project")
    project.write("train.sh", TRAIN)
    project.write("outputs/mine/weights", "mine")
    project.sweep(BOTH + WIDE, "wide")
    project.sweep(BOTH + DEEP, "deep")
    try:
        project.run("+sweep=wide")
        project.output_of_deep = project.run("+sweep=deep", code=1)
        project.run("pin", "wide", "--trial", "lr-1*seed-0")
        project.run("rerun", "wide", "--force", "train", "--trial", "lr-1*")
    finally:
        project.clean_up()
    return project


class Used:
    """A copy of the project, with the verbs run in this process."""

    def __init__(self, original, folder, capsys):
        self.folder = folder
        self.root = Root.at(folder / "outputs")
        self._original = original
        self._capsys = capsys

    def restore(self):
        for path in self.folder.iterdir():
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        shutil.copytree(self._original.folder, self.folder, symlinks=True, dirs_exist_ok=True)

    def run(self, *words, code=0):
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        exit_code = main(list(map(str, words)))
        for number, handler in handlers.items():
            signal.signal(number, handler)
        printed = self._capsys.readouterr()
        assert exit_code == code, printed
        self.errors = printed.err
        return printed.err if code == 2 else printed.out

    def run_killed(self, *words, before):
        """Kills the verb before the first change on disk that `before` picks. False if it ended first."""

        def run():
            sys.addaudithook(lambda event, _: event in _CHANGES and before(event) and os.kill(os.getpid(), 9))
            os._exit(main(list(map(str, words))))

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join()
        assert process.exitcode in (0, -9)
        return process.exitcode != 0

    def status(self, name, *more):
        return json.loads(self.run("status", name, "--json", *more))

    def train(self, name, lr, seed=1):
        """The folder of a trial's `train`."""
        manifest = self.status(name)
        trial = next(t["id"] for t in manifest["trials"] if {"seed": 1, **t["params"]} == {"lr": lr, "seed": seed})
        return (self.root.sweep(name).trials / trial / "train").resolve()

    def results(self):
        return set(self.root.results_folder.iterdir())

    def catalog(self):
        return json.loads(self.root.catalog.read_text())


@pytest.fixture
def used(original, project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    used = Used(original, project.folder, capsys)
    used.restore()
    return used
