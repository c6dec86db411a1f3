"""The private Ray: its network, its dashboard and its GPUs."""

import ipaddress
import json
import os
import re
import shutil
import urllib.error
import urllib.request

import psutil
import pytest

from tests.orchestrator.harness import REPOSITORY, needs_namespaces, until


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def test_it_binds_and_contacts_only_loopback(project):
    """Traced inside a network namespace, so that a fault here cannot reach anything either."""
    needs_namespaces("-rn")
    if not (shutil.which("strace") and shutil.which("ip")):
        pytest.skip("needs strace and ip")
    trace = project.folder / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg", "-o", trace]
    isolated = ["unshare", "-rn", "bash", "-c", 'ip link set lo up && exec "$@"', "_", *strace]
    output = project.start("+sweep=plain_commands", wrapper=isolated, env={"HOME": str(project.folder)}).expect(0)
    assert "Ray dashboard: http://127.0.0.1:" in output
    assert project.manifest("plain_commands")["best_run_id"] == "lr-0.1"
    addresses = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', trace.read_text())
    assert len(addresses) > 20
    assert {address for address in addresses if not is_loopback(address)} == set()
    assert "htons(53)" not in trace.read_text()


@pytest.mark.parametrize(
    ("fault", "patience", "message"),
    [("os._exit(7)", "60", "ended with code 7"), ("signal.pause()", "1", "did not start in 1 s")],
)
def test_a_dashboard_that_cannot_start_is_named_and_nothing_runs(project, fault, patience, message):
    breaking = project.folder / "breaking"
    breaking.mkdir()
    (breaking / "sitecustomize.py").write_text(
        f"import os, signal, sys\nif any(word.endswith('/dashboard/dashboard.py') for word in sys.orig_argv): {fault}\n"
    )
    search_path = os.pathsep.join([str(breaking), str(REPOSITORY)])
    env = {"PYTHONPATH": search_path, "RAY_DASHBOARD_STARTUP_TIMEOUT_S": patience}
    launch = project.start("+sweep=plain_commands", env=env)
    assert f"its dashboard {message} (no output). Try cluster.dashboard=false." in launch.expect(2)
    assert not (project.folder / "outputs" / "stages").exists()
    assert not project.processes()


def assert_dashboard_shows(project, task, output):
    """It starts beside the node and the job, and must miss neither."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def get(path):
        with opener.open(f"{project.manifest()['dashboard']}/{path}") as response:
            return response.read()

    def started():
        tasks = json.loads(get("api/v0/tasks?detail=true"))["data"]["result"]["result"]
        return [each["task_id"] for each in tasks if each["name"] == task and each["task_log_info"]]

    with pytest.raises(urllib.error.HTTPError, match="401"):
        get("api/v0/tasks")
    opener.addheaders = [("Authorization", f"Bearer {(project.folder / '.ray/auth_token').read_text()}")]
    (task_id,) = until(started)
    assert [job["status"] for job in json.loads(get("api/jobs/"))] == ["RUNNING"]
    (node,) = until(lambda: [n for n in json.loads(get("nodes?view=summary"))["data"]["summary"] if "mem" in n])
    assert node["raylet"]["state"] == "ALIVE"
    until(lambda: output in get(f"api/v0/logs/file?task_id={task_id}&suffix=out"))


GPUS = """
x: 0
sweep: {params: {x: [1, 2]}}
cluster: {cpus: 3, gpus: 2}
stages:
  gpu: {cmd: [bash, -c, 'ran $0 $CUDA_VISIBLE_DEVICES; echo said by $0; hold $0', "gpu${x}"], resources: {gpus: 1}}
  cpu: {cmd: [bash, -c, 'ran cpu "[$CUDA_VISIBLE_DEVICES]"']}
"""


def test_stages_see_only_their_gpus_and_a_second_sweep_waits_for_them(project):
    project.sweep(GPUS)
    project.env |= {"CUDA_VISIBLE_DEVICES": "4,5", "HOME": str(project.folder)}
    first = project.start("+sweep=s")
    project.wait_held("gpu1", "gpu2")
    until(lambda: project.ran() == ["cpu []", "gpu1 4", "gpu2 5"])

    pids = {process.pid for process in first.family()}
    listening = [c for c in psutil.net_connections() if c.pid in pids and c.status == psutil.CONN_LISTEN]
    assert listening
    assert all(is_loopback(connection.laddr.ip) for connection in listening)
    assert "~/.ray/auth_token" in first.output
    assert_dashboard_shows(project, task="s/x-1/gpu", output=b"said by gpu1")

    second = project.start("+sweep=s", "sweep.name=t", "x=3", "cluster.dashboard=false")
    until(lambda: "GPU 4 is held by sweep s" in second.output)
    project.release("gpu2", "gpu3")
    second.expect(0)
    assert "gpu3 5" in project.ran()
    project.release("gpu1")
    first.expect(0)


def test_two_torchrun_stages_at_once_have_ports_of_their_own(project):
    needs_namespaces("-rn")  # torchrun listens on every interface that it finds.
    if not shutil.which("ip"):
        pytest.skip("needs ip")
    project.sweep("""
    x: 0
    sweep: {params: {x: [1, 2]}}
    stages:
      a: {cmd: [torchrun, --no-python, --master-addr=127.0.0.1, bash, -c, 'ran $MASTER_PORT; hold $0', "a${x}"]}
    """)
    running = project.start("+sweep=s", wrapper=["unshare", "-rn", "bash", "-c", 'ip link set lo up && exec "$@"', "_"])
    project.wait_held("a1", "a2")
    project.release("a1", "a2")
    running.expect(0)
    assert len(set(project.ran())) == 2
