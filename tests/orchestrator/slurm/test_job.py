"""A sweep's job, from its submission to its end."""

import ipaddress
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.orchestrator.harness import command_line, until
from tests.orchestrator.slurm.cluster import ADDRESSES, NODES
from tests.orchestrator.slurm.user import ONE_NODE, TWO_NODES, TWO_TRIALS, SlurmProject

ASK_RAY = """
import sys
from ray._raylet import GcsClient
print(len(GcsClient(address=sys.argv[1]).get_all_node_info(timeout=60)), "nodes")
"""


def assert_only_the_token_opens_ray(project, slurm):
    commands = "\n".join(command_line(process) for node in NODES for process in slurm.processes(node))
    (address,) = set(re.findall(r"/raylet .*--gcs-address=(\S+)", commands))
    token = Path(project.env["HOME"], ".ray/auth_token")
    assert token.stat().st_mode & 0o077 == 0
    assert token.read_text() not in commands

    def ask(env):
        words = [*slurm.on("login"), sys.executable, "-c", ASK_RAY, address]
        done = subprocess.run(words, env=project.env | env, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr

    assert "3 nodes" in ask({"RAY_AUTH_MODE": "token"})
    assert "AuthenticationError" in ask({"RAY_AUTH_MODE": "disabled"})


def assert_only_its_hosts_were_contacted(slurm):
    traces = slurm.traces()
    assert traces.keys() == set(ADDRESSES)
    for host, trace in traces.items():
        calls = "\n".join(line for line in trace.splitlines() if " bind(" not in line)
        found = map(ipaddress.ip_address, re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', calls))
        addresses = {getattr(address, "ipv4_mapped", None) or address for address in found}
        others = {str(address) for address in addresses if not address.is_loopback}
        assert set() < others <= set(ADDRESSES.values()), host
        assert "htons(53)" not in calls, host


@pytest.mark.parametrize("traced", [True])
def test_a_job_on_two_nodes_keeps_to_itself_and_goes_on_after_the_warning(project, slurm):
    project.sweep(TWO_TRIALS)
    slurm.set_partition("down")
    following = project.start("+sweep=s", *TWO_NODES, "cluster.dashboard=true", wrapper=slurm.strace("login"))
    job = project.job()
    until(lambda: "is queued" in following.output)
    project.run("add", "s", "x=3")
    slurm.set_partition("up")

    project.wait_held("w1", "w2")
    assert {project.place("w1"), project.place("w2")} == {("node1", "0"), ("node2", "0")}
    assert project.status()["status"] == "running"
    until(lambda: "w2 is at work" in project.run("logs", "s", "work"))
    assert_only_the_token_opens_ray(project, slurm)
    project.run("add", "s", "x=4")
    project.release("w1")
    project.wait_held("w3")

    slurm.set_partition("down")
    slurm.run("scancel", "--batch", "--signal=USR1", job)
    slurm.wait_for(job, "PENDING")
    assert project.history("w2") == project.history("w3") == ["began", "saved"]
    assert f"Slurm job {job} is queued again" in project.run("status", "s")
    project.release("w2", "w3", "w4")
    slurm.set_partition("up")

    following.expect(0)
    assert project.ran().count("first") == 1
    assert project.history("w1") == project.history("w4") == ["began", "finished"]
    assert project.history("w2") == project.history("w3") == ["began", "saved", "resumed", "finished"]
    assert sorted(project.status()["completed_run_ids"]) == ["x-1", "x-2", "x-3", "x-4"]
    assert slurm.wait_for(job, "COMPLETED")["Restarts"] == "1"
    assert slurm.jobs() == [job]
    project.assert_nothing_left()
    assert_only_its_hosts_were_contacted(slurm)


def test_two_sweeps_share_a_node_and_scancel_ends_only_one_and_loses_nothing(project, slurm):
    project.sweep(TWO_TRIALS)
    on_node1 = (*ONE_NODE, "cluster.slurm.options.nodelist=node1")
    mine = project.start("+sweep=s", *on_node1)
    theirs = project.start("+sweep=s", "sweep.name=t", "x=3,4", "root=theirs", *on_node1)
    project.wait_held("w1", "w2", "w3", "w4")
    job = project.job()
    assert sorted(project.place(f"w{x}") for x in (1, 2, 3, 4)) == [("node1", gpu) for gpu in "0123"]
    low, high = sorted(project.place(name)[1] for name in ("w1", "w2"))
    assert slurm.job(job)["GRES"] == f"gpu:2(IDX:{low}-{high})"

    project.release("w1")
    until(lambda: project.stage("work", "x-1")["state"] == "ok")
    slurm.run("scancel", job)
    mine.expect(130)
    assert slurm.wait_for(job, "CANCELLED")["Restarts"] == "0"
    assert (project.status()["status"], project.history("w2")) == ("cancelled", ["began", "saved"])

    project.release("w2", "w3", "w4")
    theirs.expect(0)
    assert project.history("w3") == project.history("w4") == ["began", "finished"]

    project.run("rerun", "s")
    assert project.job() != job
    assert project.history("w1") == ["began", "finished"]
    assert project.history("w2") == ["began", "saved", "resumed", "finished"]
    project.assert_nothing_left()


@pytest.mark.slow
def test_two_users_share_both_nodes_and_each_has_a_dashboard(project, slurm, tmp_path):
    other = SlurmProject(tmp_path / "other" / "project", slurm)
    # With the system's Python, since the tests' own may lie in root's home.
    other.env["PYTHONPATH"] += f":{sysconfig.get_path('purelib')}"
    system_python = f'shift; exec /usr/bin/python{sysconfig.get_python_version()} "$@"'
    as_other = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups", "sh", "-c", system_python, "sh"]
    if subprocess.run([*as_other, "python", "-c", "import ray, orchestrator"], env=other.env, check=False).returncode:
        pytest.skip("needs the same Python from the system, and packages that other users can read")
    tmp_path.chmod(0o755)
    for folder in (other.folder, other.env["HOME"]):
        shutil.chown(folder, "nobody")
    launches = []
    for user, wrapper in ((project, []), (other, as_other)):
        user.sweep(TWO_TRIALS)
        launches.append(user.start("+sweep=s", *TWO_NODES, "cluster.dashboard=true", wrapper=wrapper))
    for user in (project, other):
        user.wait_held("w1", "w2")
    places = {user.place(name) for user in (project, other) for name in ("w1", "w2")}
    assert places == {(node, gpu) for node in NODES for gpu in "01"}
    assert project.manifest()["dashboard"] != other.manifest()["dashboard"]

    for user, launch in zip((project, other), launches, strict=True):
        user.release("w1", "w2")
        launch.expect(0)
        assert user.history("w1") == user.history("w2") == ["began", "finished"]
    project.assert_nothing_left()


PARTS = """
import json, os, socket, sys
import torch, torch.distributed as dist

dist.init_process_group("gloo")
places = [None] * dist.get_world_size()
dist.all_gather_object(places, [socket.gethostname(), os.environ["CUDA_VISIBLE_DEVICES"]])
if dist.get_rank() == 0:
    with open(f"{sys.argv[1]}/result.json", "w") as file:
        json.dump({"places": json.dumps(sorted(places))}, file)
dist.destroy_process_group()
"""


def test_inside_an_allocation_a_users_torchrun_spans_its_nodes_and_a_failed_part_stops_the_other(project, slurm):
    project.write("parts.py", PARTS)
    project.write("fails.sh", '[ $NODE_RANK = 0 ] && exec bash work.sh part0 "$1"; hold part1; echo no luck; exit 7')
    project.sweep("""
    stages:
      spans: {cmd: [torchrun, parts.py, "${out:}"], resources: {nodes: 2, gpus: 1}}
      fails: {cmd: [bash, fails.sh, "${out:}"], needs: [spans], resources: {nodes: 2}}
    """)
    neighbour = slurm.occupy("--nodelist=node2", "--gpus=1")
    salloc = ["salloc", "--nodes=2", "--gpus-per-node=1", "--cpus-per-task=2"]
    running = project.start("+sweep=s", "cluster=slurm", "cluster.dashboard=false", wrapper=salloc)
    project.wait_held("part0", "part1")
    project.release("part1")
    assert "no luck" in running.expect(1)

    assert project.stage("spans")["result"] == {"places": '[["node1", "0"], ["node2", "1"]]'}
    assert sorted((row["host"], row["returncode"]) for row in project.rows("spans")) == [("node1", 0), ("node2", 0)]
    assert project.history("part0") == ["began", "saved"]
    assert sorted(row["returncode"] for row in project.rows("fails")) == [7, 143]
    assert len(slurm.jobs()) == 2
    slurm.run("scancel", neighbour)
    project.assert_nothing_left("sweep-*")
