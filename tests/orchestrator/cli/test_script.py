"""The console script, and its completion in a real bash."""

import os
import pty
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.orchestrator.harness import REPOSITORY

SCRIPT = Path(sys.executable).with_name("orchestrator")
COMPLETED = {
    "rer": "rerun ",
    "+sw": "+sweep=",
    "plan +sweep=mi": "plan +sweep=mine ",
    "+sweep=mine --det": "+sweep=mine --detach ",
    "+sweep=mine -m optimizer=sgd,": "+sweep=mine -m optimizer=sgd,adam ",
    "+sweep=mine optimizer=adam optimizer.": "+sweep=mine optimizer=adam optimizer.beta=",
    "+sweep=missing lr": "+sweep=missing lr",
    "status --root kept o": "status --root kept old ",
    "+sweep=mine --root optimizer": "+sweep=mine --root optimizer",
    "rerun old root=kept --force tr": "rerun old root=kept --force train ",
}


@pytest.mark.slow
def test_tab_completes_in_bash(project):
    project.sweep("defaults: [{/optimizer: sgd}, _self_]\nstages: {a: {cmd: [echo]}}", "mine")
    project.write("conf/optimizer/sgd.yaml", "momentum: 0")
    project.write("conf/optimizer/adam.yaml", "beta: 0")
    shutil.copytree(REPOSITORY / "tests/orchestrator/store/format_1/outputs", project.folder / "kept", symlinks=True)
    # Ctrl-T notes the line as it stands, and clears it.
    note = """bind -x '"\\C-t": echo "$READLINE_LINE" >> lines; READLINE_LINE='"""
    project.write("bashrc", f'eval "$(orchestrator -sc install=bash)"\n{note}')
    ours, its = pty.openpty()
    env = project.env | {"PATH": f"{SCRIPT.parent}:{os.environ['PATH']}", "HISTFILE": "", "INPUTRC": os.devnull}
    with subprocess.Popen(
        ["bash", "--rcfile", "bashrc", "-i"],
        cwd=project.folder,
        env=env | {"TERM": "dumb"},
        stdin=its,
        stdout=its,
        stderr=its,
        start_new_session=True,
    ) as bash:
        os.write(ours, "".join([*(f"orchestrator {typed}\t\x14" for typed in COMPLETED), "exit\n"]).encode())
        try:
            bash.wait(300)
        finally:
            bash.kill()
            os.close(ours)
            os.close(its)
    lines = (project.folder / "lines").read_text().splitlines()
    assert lines == [f"orchestrator {line}" for line in COMPLETED.values()]


def test_hints_name_the_program_as_it_was_typed(project):
    def hint(*program, path=os.defpath):
        done = subprocess.run([*program, "xyz"], env=project.env | {"PATH": path}, capture_output=True, text=True)
        return done.stderr.partition("To run a sweep: ")[2]

    assert hint(SCRIPT.name, path=str(SCRIPT.parent)) == "orchestrator +sweep=xyz\n"
    assert hint(SCRIPT) == f"{SCRIPT} +sweep=xyz\n"
    assert hint(sys.executable, "-m", "orchestrator") == "python -m orchestrator +sweep=xyz\n"


def test_the_script_and_the_module_see_the_same_of_the_users_folder(project):
    project.write("textwrap.py", "raise SystemExit('a module of the user was imported')")
    project.write("hydra_plugins/mine.py", "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('n', len)")
    project.sweep("size: ${n:four}")
    for program in ([SCRIPT], [sys.executable, "-m", "orchestrator"]):
        command = [*program, "+sweep=s", "--cfg", "job", "--resolve", "-p", "size"]
        assert subprocess.check_output(command, cwd=project.folder, env=project.env) == b"# @package size\n4\n"
