"""Preemption, dead nodes and cancelling."""

import os
import signal

import pytest

from tests.orchestrator.harness import until
from tests.orchestrator.slurm.cluster import NODES
from tests.orchestrator.slurm.user import ONE_NODE, TWO_NODES, TWO_TRIALS

pytestmark = pytest.mark.slow

RESUMED = ["began", "saved", "resumed", "finished"]


@pytest.mark.parametrize("partition", ["main", "gentle"])
def test_a_preempted_job_saves_waits_and_goes_on(project, slurm, partition):
    project.sweep(TWO_TRIALS)
    following = project.start("+sweep=s", *TWO_NODES, f"cluster.slurm.partition={partition}")
    project.wait_held("w1", "w2")
    job = project.job()
    urgent = slurm.occupy("--partition=urgent", "--nodes=2", "--exclusive")
    slurm.wait_for(job, "PENDING")
    assert project.history("w1") == project.history("w2") == ["began", "saved"]
    assert project.status()["status"] == "queued"
    assert [slurm.temporary_files(node) for node in NODES] == [set(), set()]

    project.release("w1", "w2")
    slurm.run("scancel", urgent)
    following.expect(0)
    assert project.history("w1") == project.history("w2") == RESUMED
    assert project.ran().count("first") == 1
    assert slurm.wait_for(job, "COMPLETED")["Restarts"] == "1"
    project.assert_nothing_left()


def test_a_job_that_gets_nowhere_within_its_limit_stops_requeueing(project, slurm):
    project.sweep(TWO_TRIALS)
    project.write("step", "1")
    following = project.start("+sweep=s", "x=1", *ONE_NODE, "cluster.slurm.time=1")
    assert "no progress" in following.expect(1)
    assert project.history("w1") == ["began", "saved", "resumed", "saved"]
    assert slurm.wait_for(project.job(), "FAILED")["Restarts"] == "1"
    assert "no progress" in project.run("status", "s")
    project.assert_nothing_left()


def kill_node(project, slurm, names, batch_host):
    """Returns the name of the work that was on it, and of the other."""
    project.wait_held(*names)
    (dead,) = (node for node in NODES if (node == slurm.job(project.job())["BatchHost"]) == batch_host)
    lost, spared = sorted(names, key=lambda name: project.place(name)[0] != dead)
    for stage in project.manifest()["stages"]:  # The dead node's work has saved earlier.
        if stage["run_ids"] == [f"x-{lost[1:]}"]:
            project.write(f"{stage['path']}/checkpoint", "")
    slurm.power_off(dead)
    slurm.run("scontrol", "update", f"nodename={dead}", "state=down", "reason=dead")  # As after SlurmdTimeout.
    slurm.boot(dead)
    return lost, spared


def test_the_work_of_a_dead_node_goes_on_in_the_same_job(project, slurm):
    project.sweep(TWO_TRIALS)
    following = project.start("+sweep=s", *TWO_NODES)
    lost, spared = kill_node(project, slurm, ("w1", "w2"), batch_host=False)
    project.release(lost, spared)
    following.expect(0)
    assert project.history(lost) == ["began", "resumed", "finished"]
    assert project.history(spared) == ["began", "finished"]
    assert project.place(lost) == project.place(spared)
    assert slurm.wait_for(project.job(), "COMPLETED")["Restarts"] == "0"
    project.assert_nothing_left()


def test_the_death_of_the_batch_host_requeues_the_job(project, slurm):
    project.sweep(TWO_TRIALS)
    following = project.start("+sweep=s", *TWO_NODES)
    lost, spared = kill_node(project, slurm, ("w1", "w2"), batch_host=True)
    project.wait_held(lost, spared)
    project.release(lost, spared)
    following.expect(0)
    assert project.history(lost) == ["began", "resumed", "finished"]
    assert project.history(spared) == RESUMED
    assert project.ran().count("first") == 1
    project.assert_nothing_left()


def test_a_stage_on_both_nodes_saves_when_one_dies_and_goes_on_in_the_next_run(project, slurm):
    project.sweep("""
    stages:
      both: {cmd: [bash, -c, 'exec bash work.sh part$NODE_RANK $0', "${out:}"], resources: {nodes: 2}, grace: 20s}
    """)
    following = project.start("+sweep=s", *TWO_NODES)
    lost, spared = kill_node(project, slurm, ("part0", "part1"), batch_host=False)
    project.wait_held(lost, spared)
    project.release(lost, spared)
    following.expect(0)
    assert project.history(lost) == ["began", "resumed", "finished"]
    assert project.history(spared) == RESUMED
    assert slurm.wait_for(project.job(), "COMPLETED")["Restarts"] == "1"
    project.assert_nothing_left()


def test_cancel_stops_a_trial_and_then_the_job(project, slurm):
    project.sweep(TWO_TRIALS)
    project.run("+sweep=s", *TWO_NODES, "--detach")
    project.wait_held("w1", "w2")
    project.run("cancel", "s", "--trial", "x-1")
    assert (project.history("w1"), project.history("w2")) == (["began", "saved"], ["began"])

    slurm.run("scancel", "--batch", "--signal=USR1", project.job())
    project.wait_held("w2")
    project.run("cancel", "s")
    assert project.history("w1") == ["began", "saved"]
    assert project.history("w2") == ["began", "saved", "resumed", "saved"]
    project.assert_nothing_left()
    assert project.status()["status"] == "cancelled"
    assert slurm.job(project.job())["Restarts"] == "1"


def test_a_closed_terminal_leaves_the_job_and_ctrl_c_cancels_it(project, slurm):
    project.sweep(TWO_TRIALS)
    closed = project.start("+sweep=s", "x=1", *ONE_NODE)
    interrupted = project.start("+sweep=s", "x=2", "sweep.name=t", *ONE_NODE)
    project.wait_held("w1", "w2")
    for following, number in ((closed, signal.SIGHUP), (interrupted, signal.SIGINT)):
        os.kill(following.family()[0].pid, number)
    closed.process.wait(90)
    interrupted.expect(130)
    assert project.history("w2") == ["began", "saved"]

    project.release("w1")
    assert "w1 is at work" in project.run("logs", "s", "--follow")
    until(lambda: project.manifest()["status"] == "ok")
    assert project.history("w1") == ["began", "finished"]
    project.assert_nothing_left()


def test_a_users_own_batch_job_is_used_and_requeued(project, slurm):
    project.sweep(TWO_TRIALS)
    sbatch = ["sbatch", "--wait", "--nodes=2", "--gpus-per-node=1", "--cpus-per-task=2", "--open-mode=append"]
    script = project.write("job.sh", '#!/bin/bash\nexec "$@"\n')
    submitted = project.start("+sweep=s", "cluster=slurm", wrapper=[*sbatch, "--output=.output-job", script])
    project.wait_held("w1", "w2")
    (job,) = slurm.jobs()
    assert {project.place("w1")[0], project.place("w2")[0]} == set(NODES)
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    project.wait_held("w1", "w2")
    project.release("w1", "w2")
    submitted.expect(0)
    assert project.history("w1") == project.history("w2") == RESUMED
    assert slurm.jobs() == [job]
    project.assert_nothing_left()
