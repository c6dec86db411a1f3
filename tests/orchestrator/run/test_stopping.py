import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.orchestrator.harness import command_line, is_alive, until

STUBBORN = """
stages:
  polite:
    cmd: [bash, -c, "trap 'sleep 0.3; ran saved; exit 0' TERM; setsid sleep 600 & hold polite"]
    grace: 60
  stubborn:
    cmd: [bash, -c, "trap '' TERM; (setsid sleep 600 &); hold stubborn"]
    grace: 1s
  later: {cmd: [bash, -c, ran later], needs: [polite]}
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_gives_commands_their_grace_and_leaves_no_process(project, number):
    project.sweep(STUBBORN)
    running = project.start("+sweep=s")
    project.wait_held("polite", "stubborn")
    family = running.family()
    os.killpg(running.process.pid, number)
    running.expect(130)
    assert [process for process in family if is_alive(process)] == project.processes() == []
    rows = {row["stage"]: (row["returncode"], row["reason"]) for row in project.rows()}
    assert rows == {"polite": (0, "cancelled"), "stubborn": (-9, "cancelled")}
    assert project.ran() == ["saved"]
    assert {stage["state"] for stage in project.manifest()["stages"]} == {project.manifest()["status"]} == {"cancelled"}
    assert "3 to run" in project.run("plan", "+sweep=s")


def test_a_second_ctrl_c_cuts_the_grace_short(project):
    project.sweep("stages: {a: {cmd: [bash, -c, \"trap '' TERM; hold a\"], grace: 1h}}")
    running = project.start("+sweep=s")
    project.wait_held("a")
    running.process.send_signal(signal.SIGINT)
    until(lambda: "Cancelling" in running.output)
    running.process.send_signal(signal.SIGINT)
    running.expect(130)
    assert [(row["returncode"], row["reason"]) for row in project.rows()] == [(-9, "cancelled")]


FAMILY = """
stages:
  a:
    cmd: [bash, -c, 'ran a; touch "$0/checkpoint-$$"; (sleep 600 &); setsid sleep 600 & hold a', "${out:}"]
  after: {cmd: [bash, -c, ran after], needs: [a]}
  exits: {cmd: [bash, -c, "ran exits; [ -e mended ] || exit 3"]}
  fine: {cmd: [bash, -c, ran fine]}
"""


def test_killed_workers_guards_and_raylets_leave_no_process_and_are_retried(project):
    project.sweep(FAMILY)
    running = project.start("+sweep=s")
    until(lambda: len(project.rows()) == 2)
    for victim in ("ray::s/default/a", "orchestrator.run.guard", "raylet/raylet", "ray::s/default/a"):
        project.wait_held("a")
        commands = [process for process in project.processes() if command_line(process) == "sleep 600"]
        assert len(commands) == 2
        for process in running.relatives(victim):
            process.kill()
        until(lambda commands=commands: not any(map(is_alive, commands)))
    running.expect(1)
    assert project.processes() == []
    assert [row["reason"] for row in project.rows("a")] == ["worker_lost"] * 4
    assert [row["reason"] for row in project.rows("exits")] == ["exit"]

    project.release("a")
    project.write("mended", "")
    project.run("rerun", "s")
    assert project.ran() == ["a"] * 5 + ["after", "exits", "exits", "fine"]
    assert len(list(Path(project.stage("a")["path"]).glob("checkpoint-*"))) == 5


def test_a_detached_sweep_is_watched_and_cancelled_from_another_terminal(project):
    project.sweep("""
    x: 0
    sweep: {params: {x: [1, 2, 3]}}
    stages:
      shared: {cmd: [bash, -c, hold shared]}
      a:
        cmd: [bash, -c, 'cp metrics.jsonl $1; echo hello $0; hold a$0; echo bye $0', "${x}", "${out:}"]
    """)
    project.write("metrics.jsonl", '{"step": 3, "total_steps": 9, "loss": 0.25}\n{"step": 4, "half a ro')
    terminal = project.start("+sweep=s", "--detach")
    assert "status s --watch" in terminal.expect(0)
    with pytest.raises(ProcessLookupError):
        os.killpg(terminal.process.pid, signal.SIGHUP)
    project.wait_held("shared", "a1")
    assert "already running" in project.run("+sweep=s", code=2)
    assert "already running" in project.run("rerun", "s", code=2)

    until(lambda: project.stage("a", "x-1")["progress"])
    status = project.run("status", "s")
    assert "step 3/9, loss 0.25" in status
    assert "waits for 1 CPU (and 1 more)" in status
    assert [project.stage("a", f"x-{x}")["runs_ahead"] for x in (2, 3)] == [0, 1]

    watch, follow = project.start("status", "s", "--watch"), project.start("logs", "s", "a", "--trial", "x-2", "-f")
    project.run("cancel", "s", "--trial", "x-1")
    assert (project.stage("a", "x-1")["state"], project.stage("shared")["state"]) == ("cancelled", "running")
    until(lambda: "hello 2" in follow.output)
    project.release("a2")
    assert follow.expect(0) == "hello 2\nbye 2\n"

    project.run("cancel", "s")
    assert "cancelled" in watch.expect(0)
    assert project.manifest()["status"] == "cancelled"
    until(lambda: not project.processes())


def test_huge_binary_output_without_line_ends_is_streamed(project):
    size = 600_000_000
    project.sweep(
        f'stages: {{a: {{cmd: [bash, -c, \'head -c {size} /dev/zero | tr "\\0" "\\377"; hold a; exit 1\']}}}}'
    )
    running = project.start("+sweep=s")
    project.wait_held("a")
    ours = [psutil.Process(running.process.pid), *running.relatives("orchestrator.run"), *running.relatives("ray::s")]
    peaks = [int(Path(f"/proc/{p.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 for p in ours]
    project.release("a")
    assert len(running.expect(1)) < 10_000
    log = Path(project.rows()[0]["log"])
    assert log.stat().st_size == size
    assert max(peaks) < size / 2
    log.unlink()
