"""One root with some history. Each test gets a copy of it.

`wide` is stored in `format_1_history`. It ran two learning rates with two seeds. Then a trial was pinned, and `train`
was forced where lr is 1. `deep` is launched anew. It shares `prepare` and one `train` with `wide`, and its other trial
fails with a checkpoint.
"""

import json
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

from orchestrator.cli.main import main
from orchestrator.store.layout import Root
from tests.orchestrator.harness import Project

STORED = Path(__file__).parent / "format_1_history"
DEEP = """
lr: 1
seed: 1
sweep: {params: {lr: [2, 3]}, metric: train.score}
cluster: {cpus: 2, gpus: 1, dashboard: false}
stages:
  prepare:
    cmd: [bash, -c, 'echo prepared; echo ''{"cost_usd": 1}'' > "$0/result.json"', "${out:}"]
  train:
    cmd: [bash, train.sh, "${out:}", "${lr}", "${seed}", "${out:prepare}"]
    resources: {gpus: 0.5}
"""
_CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "os.symlink", "shutil.copyfile"}


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("original") / "project")
    without_archives = shutil.ignore_patterns("archive", "archives.json")
    shutil.copytree(STORED, project.folder, symlinks=True, dirs_exist_ok=True, ignore=without_archives)
    project.sweep(DEEP, "deep")
    try:
        project.output_of_deep = project.run("+sweep=deep", code=1)
    finally:
        project.clean_up()
    (project.root / "sweeps/deep/report.html").write_text("Megabytes that no test here reads.")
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
