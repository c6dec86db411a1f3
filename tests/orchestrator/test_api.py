"""`Sweep`, as notebooks, threads and other programs use it."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator import Sweep, UsageError
from tests.orchestrator.harness import Project, until

SCORED = """
    lr: 0
    sweep: {params: {lr: [1, 2]}, metric: a.score}
    stages:
      a:
        cmd: [bash, -c, 'ran $0; test ! -e broken-$0 && echo "{\\"score\\": $0}" > $1/result.json', '${lr}', '${out:}']
"""
HELD = "stages: {a: {cmd: [bash, -c, 'trap \"ran stopping\" TERM; hold a'], grace: 5m}}"


@pytest.fixture
def inside(project, monkeypatch):
    """This process has the project's environment, and not its folder."""
    for name in os.environ.keys() - project.env.keys():
        monkeypatch.delenv(name)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    return project


def start(project, script):
    return project.start(wrapper=[sys.executable, "-c", script], env={"FORCE_COLOR": "1"})


def test_importing_the_package_imports_nothing_else():
    script = "import sys; before = set(sys.modules); import orchestrator; print(*sys.modules.keys() - before)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["orchestrator"]


@pytest.mark.parametrize("overrides", ["lr=1", {"lr": 1}, [1], None])
def test_overrides_that_are_no_list_of_strings_are_refused(overrides):
    with pytest.raises(UsageError, match="expected a list of strings"):
        Sweep("s", overrides)


def test_a_missing_folder_and_a_second_sweep_are_refused(tmp_path):
    with pytest.raises(UsageError, match="there is no folder"):
        Sweep("s", cwd=tmp_path / "gone").plan()
    with pytest.raises(UsageError, match="the sweep is s already"):
        Sweep("s", ["+sweep=t"])


def test_the_repr_shows_the_sweep_and_no_secret(tmp_path):
    sweep = Sweep("sweeps/s.yaml", ["lr=1,2", "sweep.notify=json://localhost/hush"], root="out", cwd=tmp_path)
    assert repr(sweep) == f"Sweep('s', ['lr=1,2', 'sweep.notify=***'], root='{tmp_path}/out', cwd='{tmp_path}')"


def test_each_plan_reads_the_files_anew_and_writes_nothing(inside):
    inside.sweep(SCORED.replace("'${out:}'", "'${out:}', '${oc.env:PWD}'"))
    sweep = Sweep("s", ["lr=3,4"], cwd=inside.folder)
    preview = sweep.plan()
    assert [trial.id for trial in preview.trials] == ["lr-3", "lr-4"]
    assert preview.stages[0].command.endswith(f" {inside.folder}")
    inside.sweep(SCORED.replace("a.score", "b.score"))
    with pytest.raises(UsageError, match="there is no stage 'b'"):
        sweep.plan()
    assert not inside.root.exists()


def test_a_hydra_app_keeps_its_own_state(project):
    project.sweep(SCORED)
    app = """
        import sys, hydra, omegaconf.base
        from hydra.core.global_hydra import GlobalHydra
        from omegaconf import OmegaConf
        from orchestrator import Sweep

        @hydra.main(version_base=None)
        def main(config):
            state = lambda: (GlobalHydra.instance().hydra, omegaconf.base.parse, OmegaConf.has_resolver("out"))
            before = state()
            print(len(Sweep("s", [f"lr={config.lr}"]).plan().trials), state() == before, "ray" in sys.modules)

        main()
    """
    command = [sys.executable, project.write("app.py", app), "+lr=5"]
    assert subprocess.check_output(command, cwd=project.folder, env=project.env, text=True) == "1 True False\n"


@pytest.mark.slow
def test_two_threads_run_in_their_own_folders_and_leave_the_process_as_it_was(inside, tmp_path, capsys):
    other = Project(tmp_path / "other")
    inside.sweep(HELD.replace("5m", "1s"))
    other.sweep(SCORED)
    other.write("broken-2", "")
    held, scored = Sweep("s", cwd=inside.folder), Sweep("s", ["sweep.name=t"], root="there", cwd=other.folder)

    def state():
        return os.getcwd(), dict(os.environ), list(map(signal.getsignal, signal.valid_signals()))  # noqa: PTH109

    before = state()
    with ThreadPoolExecutor() as pool:
        first, second = pool.submit(held.run, quiet=True), pool.submit(scored.run)
        try:
            inside.wait_held("a")
            assert state() == before
            assert held.status().state == "running"
            assert held.cancel().state == "cancelled"
        finally:
            inside.release("a")
    assert (first.result().ok, first.result().state) == (False, "cancelled")
    status = second.result()
    assert (status.ok, status.trials) == (False, {"lr-1": "ok", "lr-2": "failed"})
    assert repr(status) == "<Status of t: failed, 1 of 2 trials done, 1 stage failed, best lr-1>"
    assert status.folder == other.folder / "there/sweeps/t"
    printed = capsys.readouterr().out
    assert "t: 2 trials" in printed
    assert "s: 1 trial" not in printed

    narrowed = scored.rerun(trials=["lr-1"], quiet=True)
    assert (narrowed.ok, narrowed.state) == (True, "failed")
    rows = json.loads(other.run("results", "t", "--root", "there", "--format", "json"))
    assert rows[0]["metric"] == 1
    assert scored.results() == Sweep("t", root="there", cwd=other.folder).results() == rows
    gated = scored.rerun(["sweep.require=[safe]"], trials=["lr-1"], quiet=True)
    assert (gated.ok, gated.failures[-1]) == (False, "gate safe: nothing measured it")
    assert state() == before


NOTEBOOK = """
import asyncio, contextlib, io, signal, sys
from orchestrator import Sweep

signal.signal(signal.SIGINT, signal.default_int_handler)  # As a kernel does. A background job starts without it.

async def cell():
    sweep = Sweep("s")
    try:
        with contextlib.redirect_stdout(io.StringIO()) as shown:
            sweep.run()
    except KeyboardInterrupt:
        print(shown.getvalue(), "Then:", sweep.status().state, "hydra" in sys.modules)

asyncio.new_event_loop().run_until_complete(cell())
"""


@pytest.mark.slow
def test_in_a_notebook_an_interrupt_stops_the_sweep_and_a_second_cuts_the_grace_short(project):
    project.sweep(HELD)
    running = start(project, NOTEBOOK)
    project.wait_held("a")
    os.killpg(running.process.pid, signal.SIGINT)
    until(lambda: "stopping" in project.ran())
    assert running.process.poll() is None
    os.killpg(running.process.pid, signal.SIGINT)
    output = running.expect(0)
    assert "started" in output
    assert "\x1b" not in output
    assert output.endswith("Then: cancelled False\n")
    assert project.processes() == []


@pytest.mark.slow
def test_the_sweep_is_cancelled_when_its_caller_dies(project):
    project.sweep("stages: {a: {cmd: [bash, -c, hold a]}}")
    running = start(project, "from orchestrator import Sweep; Sweep('s').run()")
    project.wait_held("a")
    running.process.kill()
    until(lambda: not project.processes())
    assert project.manifest()["status"] == "cancelled"
