import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

from tests.orchestrator.harness import is_alive, needs_namespaces, until

HALFWAY = """
stages:
  early: {cmd: [bash, -c, ran early]}
  unheard: {cmd: [bash, -c, "hold unheard; ran unheard"], needs: [early]}
  cut_off: {cmd: [bash, -c, "trap 'ran saved; exit 0' TERM; setsid sleep 600 & hold cut_off; ran cut_off"]}
  last: {cmd: [bash, -c, ran last], needs: [unheard, cut_off]}
"""


def test_a_killed_driver_loses_nothing_and_needs_no_unlock(project):
    project.sweep(HALFWAY)
    running = project.start("+sweep=s")
    project.wait_held("unheard", "cut_off")
    family = running.family()
    # Frozen first, so that one stage ends without the driver ever hearing of it.
    running.process.send_signal(signal.SIGSTOP)
    project.release("unheard")
    until(lambda: list(project.root.glob("receipts/unheard-*")))
    running.process.kill()
    until(lambda: not project.processes() and not any(map(is_alive, family)), seconds=40)

    manifest = project.status()
    assert manifest["status"] == "interrupted"
    states = {stage["stage"]: stage["state"] for stage in manifest["stages"]}
    assert states == {"early": "ok", "unheard": "ok", "cut_off": "pending", "last": "pending"}

    with (project.root / "sweeps/s/segments/1/journal.jsonl").open("a") as journal:
        journal.write('{"event": "torn by the cra')
    project.release("cut_off")
    project.run("+sweep=s")
    assert project.ran() == ["cut_off", "early", "last", "saved", "unheard"]
    assert [(row["stage"], row["segment"], row["reason"]) for row in project.rows()] == [
        ("early", 1, None),
        ("unheard", 1, None),
        ("cut_off", 1, "worker_lost"),
        ("cut_off", 2, None),
        ("last", 2, None),
    ]
    assert "journal" not in project.run("gc") + project.run("status", "s")


def test_two_sweeps_that_want_one_stage_run_it_once_while_status_reads(project):
    project.sweep("""
    x: 0
    sweep: {params: {x: "range(0,30)"}}
    stages:
      shared: {cmd: [bash, -c, "hold shared; ran shared"]}
      many: {cmd: [bash, -c, ran $0, "${x}"], needs: [shared]}
    """)
    first = project.start("+sweep=s")
    project.wait_held("shared")
    second = project.start("+sweep=s", "sweep.name=t")
    until(lambda: project.stage("shared", name="t").get("queue_reason") == "sweep s is running it")
    project.release("shared")
    while first.process.poll() is None or second.process.poll() is None:
        assert project.status("t")["status"] in ("running", "ok")
    first.expect(0)
    second.expect(0)
    assert project.ran() == sorted([*map(str, range(30)), "shared"])
    assert project.rows("shared", name="t")[0]["args"][0] == "reuse_artifact"
    with closing(sqlite3.connect(project.root / "orchestrator.db")) as database:
        assert database.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert database.execute("select count(*) from attempts group by sweep").fetchall() == [(31,), (31,)]


EDITED = """
stages:
  during: {cmd: [bash, -c, 'hold during; cat data.txt > "$0/saw"', "${out:}"], inputs: [data.txt]}
  before: {cmd: [bash, script.sh, "${out:}"], needs: [gate]}
  gate: {cmd: [bash, -c, hold gate]}
"""


def test_an_edit_during_the_sweep_is_never_filed_under_the_old_key(project):
    def write(version):
        project.write("data.txt", version)
        project.write("script.sh", f'echo -n {version} > "$1/saw"')

    write("old")
    project.sweep(EDITED)
    running = project.start("+sweep=s")
    project.wait_held("during", "gate")
    write("new")
    project.release("during", "gate")
    output = running.expect(0)
    assert "data.txt changed while during ran" in output
    assert [Path(project.stage(name)["path"], "saw").read_text() for name in ("during", "before")] == ["new", "new"]
    assert "0 to run" in project.run("rerun", "s")
    assert "reuse before" in project.run("plan", "--full", "+sweep=s")

    write("old")
    plan = project.run("plan", "--full", "+sweep=s")
    assert "run   during" in plan
    assert "run   before" in plan


FULL_DISK = """
mount -t tmpfs -o size=2m none outputs || exit 77
run() { "$@" > said 2>&1; echo "exit $?"; grep -io "the disk is full" said | head -1; }
run "$@"
head -c 9999999 /dev/zero > outputs/ballast
run "$@"
rm outputs/ballast outputs/stages/greedy-*/big; touch modest
run "$@"
"""


def test_a_full_disk_gives_a_clear_error_and_damages_no_earlier_result(project):
    needs_namespaces("-rm")
    project.sweep("""
    stages:
      early: {cmd: [bash, -c, 'ran early; echo kept > "$0/weights"', "${out:}"]}
      greedy: {cmd: [bash, -c, '[ -e modest ] || head -c 9999999 /dev/zero > "$0/big"', "${out:}"], needs: [early]}
    """)
    project.root.mkdir()
    output = project.start("+sweep=s", wrapper=["unshare", "-rm", "bash", "-c", FULL_DISK, "_"]).expect(0)
    said = [line for line in output.splitlines() if not line.startswith("head:")]
    assert said == ["exit 1", "The disk is full", "exit 1", "The disk is full", "exit 0"]
    assert project.ran() == ["early"]
    assert project.processes() == []


IMPATIENT = """
import sys
from orchestrator.cli.main import main
from orchestrator.run import driver
driver._RECONNECT_SECONDS = 0
sys.exit(main(["+sweep=s"]))
"""


def test_when_ray_dies_and_cannot_be_had_again_the_sweep_ends_as_failed(project):
    project.sweep("stages: {a: {cmd: [bash, -c, hold a]}}")
    running = project.start(wrapper=[sys.executable, "-c", IMPATIENT], env={"HOME": str(project.folder)})
    project.wait_held("a")
    shutil.rmtree(project.folder / ".ray")
    project.write(".ray", "a file where the token's folder should be")
    running.relatives("raylet/raylet")[0].kill()
    running.expect(1)
    assert (project.manifest()["status"], [row["reason"] for row in project.rows()]) == ("failed", ["worker_lost"])
    assert "Cannot write Ray's token" in project.stage("a")["error_message"]
    assert project.processes() == []
