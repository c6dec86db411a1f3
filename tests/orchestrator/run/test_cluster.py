"""A real two-node Ray cluster on loopback, with logical GPUs."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from orchestrator.run.guard.processes import signal_all
from tests.orchestrator.harness import needs_namespaces, until
from tests.orchestrator.loopback_cluster import LoopbackCluster, free_port

pytestmark = pytest.mark.slow

METRICS_PORT = free_port()


@pytest.fixture(scope="module")
def cluster():
    cluster = LoopbackCluster()
    try:
        cluster.add_node("head", num_cpus=2, num_gpus=1, include_dashboard=True, metrics_export_port=METRICS_PORT)
        cluster.add_node("big", num_cpus=2, num_gpus=2, resources={"accelerator_type:H100": 1, "licence": 1})
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def joined(project, cluster):
    project.env |= cluster.client_env | {"RAY_ADDRESS": cluster.address}
    return project


def test_stages_get_their_nodes_and_gpus_and_show_in_the_dashboard(joined, cluster):
    joined.sweep("""
    say: 'ran $0 $NODE gpus=$CUDA_VISIBLE_DEVICES $FROM_LAUNCH'
    stages:
      pair: {cmd: [bash, -c, "${say}", pair], resources: {gpus: 2, accelerator: H100, memory: 100MB}}
      licensed: {cmd: [bash, -c, "${say}", licensed], resources: {custom: {licence: 1}}}
      half:
        cmd: [bash, half.sh, "${out:}"]
        resources: {gpus: 0.5}
      broken: {cmd: [bash, -c, "echo oops; exit 3"]}
    """)
    joined.write("half.sh", """echo '{"step": 1, "loss": 0.25}' > $1/metrics.jsonl; echo live words; hold half""")
    running = joined.start("+sweep=s", env={"FROM_LAUNCH": "passed"})
    joined.wait_held("half")

    def task(name):
        tasks = json.loads(cluster.get("/api/v0/tasks?limit=1000&detail=1"))["data"]["result"]["result"]
        return next((task for task in tasks if task["name"] == f"s/default/{name}"), {})

    until(lambda: task("half").get("state") == "RUNNING")
    until(lambda: task("half")["task_log_info"])
    until(lambda: "live words" in cluster.get(f"/api/v0/logs/file?task_id={task('half')['task_id']}&suffix=out"))
    until(lambda: (task("broken").get("state"), task("pair").get("state")) == ("FAILED", "FINISHED"))
    assert until(lambda: joined.stage("half")["gpus"]) == ["0"]

    def exported(name, *labels):
        lines = cluster.get("/metrics", base=f"http://127.0.0.1:{METRICS_PORT}").splitlines()
        return [float(line.split()[-1]) for line in lines if all(text in line for text in (f"{name}{{", *labels))]

    until(lambda: exported("orchestrator_metric", 'name="loss"', 'stage="half"') == [0.25])
    until(lambda: exported("orchestrator_stages", 'state="failed"', 'sweep="s"') == [1])
    joined.release("half")
    assert cluster.dashboard in running.expect(1)
    assert joined.ran() == ["licensed big gpus= passed", "pair big gpus=0,1 passed"]


def test_an_impossible_request_is_refused_at_once(joined):
    joined.sweep("stages: {small: {cmd: [bash, -c, ran small]}, huge: {cmd: [x], resources: {gpus: 3}}}")
    output = joined.run("+sweep=s", code=2)
    assert "stages.huge.resources: it asks for 1 CPU, 3 GPUs, but the most on any node is 2 GPUs" in output
    assert (joined.ran(), joined.manifest()["status"]) == ([], None)


def test_a_wrong_token_or_address_is_refused(joined):
    joined.sweep("stages: {a: {cmd: ['true']}}")
    output = joined.run("+sweep=s", code=2, env={"RAY_AUTH_TOKEN": "0" * 64})
    assert "RAY_AUTH_TOKEN" in output
    assert "RAY_AUTH_MODE=disabled" in output
    assert "Cannot reach" in joined.run("+sweep=s", f"cluster.address=127.0.0.1:{free_port()}", code=2)


def test_it_is_the_entry_point_of_a_ray_job(joined, cluster):
    joined.sweep("stages: {a: {cmd: [touch, made], resources: {custom: {licence: 1}}}}")
    entry_point = f"cd {joined.folder} && {sys.executable} -m orchestrator +sweep=s"
    submit = [Path(sys.executable).with_name("ray"), "job", "submit", "--", "bash", "-c", entry_point]
    env = joined.env | {"RAY_ADDRESS": cluster.dashboard, "no_proxy": "*"}
    job = subprocess.run(submit, env=env, capture_output=True, text=True, check=False)
    assert job.returncode == 0, job.stdout + job.stderr
    assert (joined.folder / "made").exists()


def test_a_killed_driver_leaves_no_command_on_the_cluster(joined):
    joined.sweep("stages: {a: {cmd: [bash, -c, \"trap 'ran saved; exit' TERM; setsid sleep 600 & hold a\"]}}")
    running = joined.start("+sweep=s")
    joined.wait_held("a")
    running.process.kill()
    until(lambda: not joined.processes())
    assert joined.ran() == ["saved"]


def test_the_rehearsal_runs_on_logical_gpus_with_two_ranks(joined):
    joined.run(
        *("+sweep=qwen_sizes", "budget=rehearsal", "model=qwen2_5_0_5b", "device=cpu"),
        *("stages.sft.resources.gpus=1", "stages.rl.resources.gpus=2"),
        env={"HF_HUB_OFFLINE": "1"},
    )
    assert joined.manifest("qwen_sizes")["completed_run_ids"] == ["qwen-qwen2-5-0-5b-instruct"]
    assert joined.stage("rl", name="qwen_sizes")["gpus"] == ["0", "1"]


RESUMING = """
exec 3>> "$1/work"
echo "$NODE found: $(ls "$1" | xargs)" >&3
touch "$1/checkpoint"
if [ "$NODE" = doomed ]; then trap '' TERM; hold doomed; echo late >&3; echo late > "$1/late"; else hold heir; fi
"""


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_stage_on_a_dead_or_frozen_node_resumes_elsewhere_and_the_old_attempt_is_shut_out(joined, cluster, fate):
    joined.sweep('stages: {a: {cmd: [bash, resuming.sh, "${out:}"], resources: {custom: {spot: 1}}}}')
    joined.write("resuming.sh", RESUMING)
    doomed = cluster.add_node("doomed", num_cpus=1, resources={"spot": 1})
    running = joined.start("+sweep=s")
    joined.wait_held("doomed")
    on_node = doomed.children(recursive=True)
    signal_all(on_node, signal.SIGSTOP)
    signal_all(on_node, fate)
    until(lambda: "waits for the return of a node" in (joined.stage("a")["queue_reason"] or ""))

    heir = cluster.add_node("heir", num_cpus=1, resources={"spot": 1})
    joined.wait_held("heir")
    joined.release("doomed")
    signal_all(on_node, signal.SIGCONT)
    until(lambda: len(list(joined.root.glob("sweeps/s/segments/1/attempts/*.json"))) == (fate == signal.SIGSTOP))
    joined.release("heir")
    running.expect(0)
    signal_all([*on_node, *heir.children(recursive=True)], signal.SIGKILL)

    assert [row["reason"] for row in joined.rows()] == ["worker_lost", None]
    folder = Path(joined.stage("a")["path"])
    assert (folder / "work").read_text() == "doomed found: work\nheir found: checkpoint work\n"
    assert not (folder / "late").exists()
    assert "0 to run" in joined.run("+sweep=s")
    until(lambda: cluster.count_alive() == 2)


TORCHRUN_SCRIPT = """
import json, os, sys
from pathlib import Path
import torch, torch.distributed as dist

out, rank = Path(sys.argv[1]), int(os.environ["RANK"])
dist.init_process_group("gloo")
print(f"rank {rank} of {dist.get_world_size()} on", os.environ["NODE"], "at", os.environ["ORCHESTRATOR_NODE_ADDRESS"])
total = torch.tensor(float(Path(f"weight-{rank}.txt").read_text()))
dist.all_reduce(total)
if rank == 0:
    (out / "result.json").write_text(json.dumps({"total": total.item()}))
dist.destroy_process_group()
"""


def test_a_torchrun_script_runs_on_two_nodes_with_one_receipt_and_a_row_for_each(joined):
    joined.sweep('stages: {a: {cmd: [torchrun, train.py, "${out:}"], resources: {nodes: 2, gpus: 1}}}')
    for name, text in {"train.py": TORCHRUN_SCRIPT, "weight-0.txt": "1", "weight-1.txt": "2"}.items():
        joined.write(name, text)
    joined.run("+sweep=s")

    stage, rows = joined.stage("a"), joined.rows()
    assert stage["result"] == {"total": 3}
    assert [(row["part"], row["nodes"], row["returncode"], row["gpus"]) for row in rows] == [
        (rank, 2, 0, ["0"]) for rank in range(2)
    ]
    assert [part["log"] for part in stage["parts"]] == [row["log"] for row in rows]
    said = [Path(row["log"]).read_text().partition(f"rank {row['part']} of 2 on ")[2].split()[:3] for row in rows]
    assert sorted(said) == [["big", "at", "127.0.0.1"], ["head", "at", "127.0.0.1"]]
    assert "rank 1 of 2" in joined.run("logs", "s")
    (receipt,) = joined.root.glob("receipts/*")
    assert sorted(json.loads(receipt.read_text())["reads"]["files"]) == ["weight-0.txt", "weight-1.txt"]
    with contextlib.closing(sqlite3.connect(joined.root / "orchestrator.db")) as database:
        assert database.execute("select part from trial_attempts").fetchall() == [(0,), (1,)]
        (hours,) = database.execute("select gpu_hours from trials").fetchone()
    assert hours == pytest.approx(sum(row["elapsed_seconds"] for row in rows) / 3600)


PARTS = """
case $1-$NODE_RANK in
  broken-0) trap 'hold saving; ran saved; exit' TERM; touch "$2/up"; hold never ;;
  broken-1) until [ -e "$2/up" ]; do sleep 0.05; done; echo "ValueError: bad batch"; exit 3 ;;
  victim-0) echo "RuntimeError: Connection closed by peer"; echo $$ > "$2/pid"; exit 1 ;;
  victim-1) until [ -s "$2/pid" ] && ! kill -0 "$(< "$2/pid")"; do sleep 0.05; done; echo "KeyError: x"; exit 4 ;;
  late-0) echo '{}' > "$2/result.json" ;;
  late-1) hold never ;;
esac
"""


def test_the_part_that_fails_first_is_named_and_the_others_get_their_grace(joined):
    joined.sweep("""
    wide: {nodes: 2, cpus: 0.5}
    stages:
      broken: {cmd: [bash, parts.sh, broken, "${out:}"], resources: "${wide}", grace: 300}
      victim: {cmd: [bash, parts.sh, victim, "${out:}"], resources: "${wide}"}
      late: {cmd: [bash, parts.sh, late, "${out:}"], resources: {nodes: 2, cpus: 0}, idle_timeout: 4}
    """)
    joined.write("parts.sh", PARTS)
    running = joined.start("+sweep=s")
    joined.wait_held("saving")
    assert joined.rows("broken") == []
    joined.release("saving")
    running.expect(1)

    assert joined.ran() == ["saved"]
    for name, error in {"broken": "3: ValueError: bad batch", "victim": "4: KeyError: x", "late": "for 4 s."}.items():
        stage = joined.stage(name)
        assert stage["error_message"].startswith("Part 1 on ")
        assert stage["error_message"].endswith(error)
        assert stage["log"] == stage["parts"][1]["log"]
    assert [(row["returncode"], row["reason"]) for row in joined.rows("late")] == [(0, "timeout"), (-15, "timeout")]
    assert not list(joined.root.glob("receipts/*"))


RANKED = """
trap "ran '$1 stopped on $NODE_RANK'; exit" TERM
if [ "$NODE_RANK" = 1 ]; then touch "$2/up"; else
  until [ -e "$2/up" ]; do sleep 0.05; done
  echo "{\\"step\\": 2, \\"score\\": $1}" > "$2/metrics.jsonl"
  echo "{\\"score\\": $1}" > "$2/result.json"
fi
[ "$1" = 9 ] || hold never
"""


def test_pruning_and_a_timeout_stop_every_part(joined):
    joined.write("ranked.sh", RANKED)
    joined.sweep("""
    x: 0
    sweep:
      params: {x: [9, 1]}
      metric: train.score
      prune: {method: asha, metric: score, min_step: 2, factor: 2}
    stages:
      train: {cmd: [bash, ranked.sh, "${x}", "${out:}"], resources: {nodes: 2, cpus: 2}}
    """)
    joined.run("+sweep=s")
    assert [joined.stage("train", trial)["state"] for trial in ("x-9", "x-1")] == ["ok", "pruned"]
    assert joined.ran() == ["1 stopped on 0", "1 stopped on 1"]

    joined.sweep("stages: {a: {cmd: [sleep, '600'], resources: {nodes: 2}, timeout: 1s}}", name="slow")
    joined.run("+sweep=slow", code=1)
    assert [(row["returncode"], row["reason"]) for row in joined.rows(name="slow")] == [(-15, "timeout")] * 2


SURVIVING = """
if [ -e "$PROJECT/again" ]; then ran "found $(ls "$1" | xargs)"; exit; fi
trap "hold saving; touch '$1/checkpoint'; exit" TERM
echo $PPID > "$PROJECT/guard-$NODE_RANK"
hold "part-$NODE_RANK"
"""


@pytest.mark.parametrize("rank", [0, 1])
def test_when_a_part_is_lost_the_retry_waits_until_the_other_has_saved(joined, rank):
    joined.sweep('stages: {a: {cmd: [bash, surviving.sh, "${out:}"], resources: {nodes: 2}, grace: 300}}')
    joined.write("surviving.sh", SURVIVING)
    running = joined.start("+sweep=s")
    joined.wait_held("part-0", "part-1")
    joined.write("again", "")
    psutil.Process(int((joined.folder / f"guard-{rank}").read_text())).kill()
    joined.wait_held("saving")
    until(lambda: "making sure that the command has ended" in (joined.stage("a")["queue_reason"] or ""))
    joined.release("saving")
    running.expect(0)

    assert joined.ran() == ["found checkpoint"] * 2
    assert [row["reason"] for row in joined.rows()] == ["worker_lost", "worker_lost", None, None]
    assert joined.rows()[0]["error_message"].startswith(f"Part {rank} on ")
    assert joined.stage("a")["generation"] == 2


def test_a_node_that_does_not_see_the_files_is_named(joined, cluster):
    needs_namespaces("-rm")
    joined.sweep("stages: {a: {cmd: [bash, -c, ran a]}}")
    hide = ["unshare", "-rm", "bash", "-c", f'mount -t tmpfs none {joined.folder} && exec "$@"', "_"]
    cluster.add_node("blind", wrapper=hide, num_cpus=1)
    until(lambda: cluster.count_alive() == 3)
    assert "node blind (127.0.0.1) does not see the root" in joined.run("+sweep=s", code=2)
    assert joined.ran() == []
