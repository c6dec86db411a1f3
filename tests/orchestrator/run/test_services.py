"""Services on a real Ray, with a small HTTP server for a judge."""

import signal
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from orchestrator.errors import UsageError
from tests.orchestrator.harness import is_alive, until
from tests.orchestrator.loopback_cluster import LoopbackCluster, free_port

JUDGE = """
import http.server, os, sys
RUBRIC = open("rubric.txt").read()
open("starts", "a").write(sys.argv[3] + "\\n")

class Judge(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        is_ours = self.headers["Authorization"] == "Bearer " + os.environ["ORCHESTRATOR_SERVICE_TOKEN"]
        self.send_response(401 if not is_ours else 503 if os.path.exists(f"unwell{os.getpid()}") else 200)
        self.end_headers()
        self.wfile.write(f"{sys.argv[3]} {RUBRIC}".encode())

print("judging", flush=True)
http.server.ThreadingHTTPServer((sys.argv[1], int(sys.argv[2])), Judge).serve_forever()
"""
# As careless scripts do, it takes a failed call for a verdict, and keeps that when it resumes.
ASK = """
import json, os, sys, time, urllib.request
url, name, folder = sys.argv[1:]
if os.environ.get("HOLD"):
    open(f"{name}.held", "w").close()
    while not os.path.exists(f"{name}.go"):
        time.sleep(0.05)
request = urllib.request.Request(url, headers={"Authorization": "Bearer " + os.environ["ORCHESTRATOR_SERVICE_TOKEN"]})
try:
    verdict = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=5).read().decode()
except OSError:
    verdict = "nothing"
if not os.path.exists(f"{folder}/result.json"):
    json.dump({"verdict": verdict, "node": os.environ.get("NODE")}, open(f"{folder}/result.json", "w"))
"""
SWEEP = """
x: 1
model: small
sweep: {params: {x: [1, 2]}}
cluster: {cpus: 3, gpus: 1, gpu_memory: 80GB, dashboard: false}
services:
  judge:
    cmd: python judge.py ${host:} ${port:} ${model}
    ready: /health
    grace: 1
    resources: {gpu_memory: 20GB}
stages:
  ask:
    cmd: [python, ask.py, "${service:judge}", "ask${x}", "${out:}"]
"""
HOLD = {"HOLD": "1"}


@pytest.fixture
def project(project):
    for name, text in {"judge.py": JUDGE, "ask.py": ASK, "rubric.txt": "strict"}.items():
        project.write(name, text)
    project.sweep(SWEEP)
    return project


def starts(project):
    return (project.folder / "starts").read_text().split()


def verdicts(project):
    return [stage["result"]["verdict"] for stage in project.manifest()["stages"]]


@pytest.mark.slow
def test_trials_share_a_service_that_shows_everywhere_and_starts_only_for_work(project):
    proxied = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": "localhost"}
    launch = project.start("+sweep=s", env=HOLD | proxied)
    project.wait_held("ask1", "ask2")
    assert {user.environ()["no_proxy"] for user in launch.relatives("ask.py")} == {"localhost,127.0.0.1"}
    address = until(lambda: project.manifest()["services"][0]["address"])
    (judge,) = launch.relatives("judge.py")
    token = judge.environ()["ORCHESTRATOR_SERVICE_TOKEN"]
    assert [f"http://{c.laddr.ip}:{c.laddr.port}" for c in judge.net_connections() if c.status == "LISTEN"] == [address]
    assert address.startswith("http://127.0.0.1:")
    assert f"service judge at {address}" in project.run("status", "s")
    project.release("ask1", "ask2")
    launch.expect(0)
    assert not project.processes()
    assert (starts(project), verdicts(project)) == (["small"], ["small strict"] * 2)
    (row,) = project.rows("judge")
    assert (row["service"], row["reason"], row["gpu_share"], row["run_ids"]) == (True, None, 0.25, ["x-1", "x-2"])
    assert row["args"] == ["python", "judge.py", *address.removeprefix("http://").split(":"), "small"]
    assert "judging" in project.run("logs", "s", "judge")
    assert '"stage": "judge"' in (project.root / "sweeps/s/report.html").read_text().replace('":"', '": "')
    with closing(sqlite3.connect(project.root / "orchestrator.db")) as database:
        hours = database.execute("select sum(gpu_hours) from attempts").fetchone()[0]
    assert hours == pytest.approx(row["elapsed_seconds"] / 4 / 3600)
    assert not [path for path in project.root.rglob("*") if path.is_file() and token.encode() in path.read_bytes()]

    assert "2 up to date" in project.run("+sweep=s")
    project.run("+sweep=s", "model=small,large", "x=1")
    assert (starts(project), verdicts(project)) == (["small", "large"], ["small strict", "large strict"])
    project.write("rubric.txt", "kind")
    assert "rubric.txt has changed" in project.run("+sweep=s")
    assert verdicts(project) == ["small kind"] * 2
    project.write("judge.py", JUDGE + "# edited")
    assert "judge.py changed" in project.run("plan", "+sweep=s")
    project.run("gc", "--yes")


@pytest.mark.slow
@pytest.mark.parametrize("fate", ["killed", "unwell", "frozen", "guard killed"])
def test_when_a_service_dies_its_users_are_lost_whatever_they_exit_with_and_it_starts_again(project, fate):
    launch = project.start("+sweep=s", *["services.judge.timeout=10"] * (fate == "frozen"), env=HOLD)
    project.wait_held("ask1", "ask2")
    (judge,) = launch.relatives("judge.py")
    if fate == "unwell":
        project.write(f"unwell{judge.pid}", "")
    elif fate == "frozen":
        judge.suspend()
    else:
        (judge if fate == "killed" else judge.parent()).kill()
        until(lambda: not is_alive(judge) and len(project.rows("ask")) == 2)
    project.release("ask1", "ask2")
    launch.expect(0)
    assert (starts(project), verdicts(project)) == (["small"] * 2, ["small strict"] * 2)
    assert [row["reason"] for row in project.rows("ask")] == ["worker_lost"] * 2 + [None] * 2
    assert not project.processes()


@pytest.mark.slow
@pytest.mark.parametrize("edited", ["judge.py", "rubric.txt"])
def test_a_service_whose_files_are_edited_serves_no_later_stage(project, edited):
    launch = project.start("+sweep=s", "cluster.cpus=2", env=HOLD)
    project.wait_held("ask1")
    project.write(edited, JUDGE.replace("{RUBRIC}", "kind") if edited == "judge.py" else "kind")
    project.release("ask1", "ask2")
    assert f"{edited} changed while ask ran" in launch.expect(0)
    assert verdicts(project) == ["small strict", "small kind"]


@pytest.mark.slow
def test_a_service_that_cannot_start_fails_its_users_unless_it_is_optional(project):
    project.sweep(
        """
        services:
          broken: {cmd: [bash, -c, "ran broken; echo 'error: no weights'; exit 3", "${port:}"], retries: 1}
          silent: {cmd: [bash, -c, "sleep 600", "${port:}"], timeout: 1}
          spare: {cmd: [bash, -c, "true", "${port:}"], optional: true}
          huge: {cmd: [bash, -c, "ran huge", "${port:}"], optional: true, resources: {cpus: 2}}
          open: {cmd: [python, -m, http.server, --bind, 127.0.0.1, "${port:}"]}
        stages:
          a: {cmd: [echo, "${service:broken}", "${service:open}"], retries: 5, resources: {cpus: 0}}
          b: {cmd: [echo, "${service:silent}"]}
          c: {cmd: [bash, -c, "ran c $*", "-"], args: {url: "${service:spare}", n: 1}, unkeyed: [url]}
          d: {cmd: [bash, -c, "ran d $URL"], env: {URL: "${service:huge}"}, unkeyed: [URL]}
        """
    )
    said = project.run("+sweep=s", code=1)
    assert project.ran() == ["broken", "broken", "c --n 1", "d"]
    assert project.stage("a")["error_message"] == "Its service broken failed: Exit code 3: error: no weights"
    assert "not ready after 1 s" in project.stage("b")["error_message"]
    assert "c goes without the service spare, which did not start" in said
    assert "d goes without the service huge, which does not fit beside it" in said
    assert not project.processes()


@pytest.mark.slow
@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_service_ends_with_its_sweep(project, number, code):
    launch = project.start("+sweep=s", env=HOLD)
    project.wait_held("ask1", "ask2")
    launch.process.send_signal(number)
    launch.expect(code)
    until(lambda: not project.processes())
    assert project.status()["services"][0]["state"] != "running"
    project.run("rerun", "s")
    assert verdicts(project) == ["small strict"] * 2
    assert len(project.rows("judge")) == 2


@pytest.mark.slow
def test_on_a_cluster_a_service_may_be_on_another_node_unless_it_is_local(project):
    cluster = LoopbackCluster()
    try:
        cluster.add_node("head", num_cpus=2, num_gpus=0)
        cluster.add_node("card", num_cpus=2, num_gpus=1)
        project.env |= cluster.client_env | {"RAY_ADDRESS": cluster.address}
        for local, node in (("false", "head"), ("true", "card")):
            project.run("+sweep=s", f"services.judge.local={local}", f"model={local}x", "x=1")
            assert project.stage("ask")["result"] == {"verdict": f"{local}x strict", "node": node}
        assert [row["gpu_share"] for row in project.rows("judge")] == [0.25] * 2
    finally:
        cluster.close()


@pytest.mark.slow
def test_stages_share_a_card_by_memory_and_one_that_runs_out_gets_more_at_no_retry(project):
    project.write(
        "train.sh",
        """
        ran $1 $ORCHESTRATOR_GPU_SHARE $ORCHESTRATOR_GPU_MEMORY
        [ $1 = small ] || [ $1 = tiny ] && { hold $1; exit; }
        [ $1 != hopeless ] && [ $ORCHESTRATOR_GPU_MEMORY -ge 60000000000 ] && exit
        echo "torch.OutOfMemoryError: CUDA out of memory."; exit 1
        """,
    )
    project.write("check.py", "import sys; sys.stdin.read(); print('[[{\"gpu_memory\": 8000000000}]]')")
    sweep = SWEEP.partition("stages:")[0].replace("[1, 2]", "[1]")
    project.sweep(
        sweep
        + """stages:
  small: {cmd: [bash, train.sh, small], resources: {gpu_memory: 40GB}}
  tiny: {cmd: [bash, train.sh, tiny], resources: {gpu_memory: auto}, check: [python, check.py]}
  greedy: {cmd: [bash, train.sh, greedy], resources: {gpus: 0.1}, needs: [small]}
  served: {cmd: [bash, train.sh, served, "${service:judge}"], resources: {gpu_memory: 16GB}, needs: [small]}
  hopeless: {cmd: [bash, train.sh, hopeless], resources: {gpu_memory: 16GB}, needs: [small]}
"""
    )
    launch = project.start("+sweep=s")
    project.wait_held("small", "tiny")
    project.release("small", "tiny")
    assert "greedy ran out of memory on a shared GPU" in launch.expect(1)
    assert [line.removesuffix("000000000") for line in project.ran()] == [
        *("greedy 0.1 8", "greedy 1 80", "hopeless 0.2 16", "hopeless 1 80", "served 0.2 16", "served 0.75 60"),
        *("small 0.5 40", "tiny 0.1 8"),
    ]
    assert [stage["stage"] for stage in project.manifest()["stages"] if stage["state"] != "ok"] == ["hopeless"]
    assert Path(project.rows("hopeless")[-1]["log"]).exists()


def test_a_stage_is_keyed_on_its_service_unless_the_setting_is_unkeyed(graph_of):
    def key(*overrides, text=SWEEP):
        return graph_of(text, *overrides).by_trial["x-1"]["ask"].bound.result

    assert key() == key("services.judge.resources.gpu_memory=30GB", "services.judge.ready=/other") != key("model=large")
    unkeyed = SWEEP.replace(', "${service:judge}"', "") + '    args: {url: "${service:judge}"}\n    unkeyed: [url]\n'
    without = ("services.judge.optional=true", "services.judge.enabled=false")
    assert key(text=unkeyed) == key("model=large", text=unkeyed) == key(*without, text=unkeyed)
    fetching = unkeyed.replace("ready: /health", "needs: [fetch]") + "  fetch: {from: sweeps}\n"
    assert key(text=fetching) == key(text=unkeyed)


def test_what_a_service_needs_its_users_need(graph_of):
    text = SWEEP.replace("${model}\n", "${out:fetch}\n") + "  fetch: {cmd: [echo, '${model}']}\n"
    assert list(graph_of(text).by_trial["x-1"]["ask"].needs) == ["fetch"]


def test_a_setting_named_services_is_still_a_setting(argvs_of):
    assert argvs_of("services: {web: 3}\nstages: {a: {cmd: [echo, '${services.web}']}}") == {"default": ["echo", "3"]}


def test_plan_says_that_a_service_and_its_user_can_never_fit(project):
    said = project.run("plan", "+sweep=s", "stages.ask.resources.gpu_memory=70GB")
    assert "stages.ask (1 CPU, 70 GB of a GPU) and services.judge (1 CPU, 20 GB of a GPU) must run at once" in said
    assert "refused" not in project.run("plan", "+sweep=s", "stages.ask.resources.gpu_memory=60GB")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("${service:judge}", "${service:jugde}", "no service 'jugde'.*Did you mean"),
        ("ready: /health", "ready: health", "services.judge.ready: expected an HTTP path"),
        ("ready: /health", "redy: /health", "services.judge: unknown key 'redy'"),
        ("ready: /health", "enabled: false", "stages.ask: it uses .* not enabled"),
        ("ready: /health", "optional: true", "whole value of an unkeyed name"),
        ("ready: /health", "needs: [ask]", "cycle"),
        ("ready: /health", "env: {API_KEY: abcdefgh12345678}", "services.judge.env.API_KEY"),
        ("ready: /health", "env: {OTHER: '${service:judge}'}", "only a stage can use"),
        ("${port:}", "8000", "must listen on"),
        ("judge.py", "absent.py", "services.judge.cmd: there is no file"),
        ('"${out:}"', '"${port:}"', "stages.ask: only a service can use"),
        ("  ask:", "  judge:", "a stage has that name too"),
        ("{gpu_memory: 20GB}", "{gpu_memory: 20}", "expected a size such as 12GB, or auto"),
        ("{gpu_memory: 20GB}", "{gpu_memory: 20GB, gpus: 2}", "part of one card"),
        ("ready: /health", "preload: [flash-attn]", "expected modules"),
    ],
)
def test_a_mistake_is_named(graph_of, old, new, message):
    with pytest.raises(UsageError, match=message):
        graph_of(SWEEP.replace(old, new))
