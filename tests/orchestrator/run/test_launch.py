"""One sweep with every ordinary kind of stage, launched once and looked at from all sides."""

import json
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.orchestrator.harness import Project

SECRET = "hf_s3cr3t_0123456789"
NO_REPORT = "stages.report.enabled=false"
VALUES = ["a/b", "a-b", "[x] $(y) 'z'", [1, 2]]
SWEEP = """
value: null
sweep:
  params: {value: %s}
  metric: echo.length
stages:
  prepare:
    cmd: [bash, -c, 'ran prepare; sleep 0.1; echo to stdout; echo to stderr >&2', "${out:}"]
  echo:
    cmd: [python, echo.py, "${out:}"]
    args: {value: "${value}", data: "${out:prepare}"}
    env: {PASSED_ON: "${oc.env:HF_TOKEN}", PLAIN: 1}
  borrowed: {from: ready_made}
  borrower: {cmd: [cat, "${out:borrowed}/weights"]}
  flaky:
    cmd: [bash, -c, '[ -e "$0/checkpoint" ] || { touch "$0/checkpoint"; echo "token $HF_TOKEN"; exit 1; }', "${out:}"]
    retries: 1
  report:
    scope: sweep
    cmd: bash -c 'cp "$1" "$0/trials.json"; cp "$2/seen.json" "$0/best.json"' ${out:} ${trials:} ${out:echo}
"""
ECHO = """
import hashlib, json, os, pathlib, signal, sys
out, *words = sys.argv[1:]
names = ["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "MASTER_PORT", "PLAIN", "TMPDIR", "HOME"]
seen = dict(words=words[1:-2], cwd=os.getcwd(), python=sys.executable, **{name: os.environ[name] for name in names})
seen["secret_lengths"] = [len(os.environ[name]) for name in ("HF_TOKEN", "PASSED_ON")]
seen["blocked"], seen["nice"] = list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), os.nice(0)
pathlib.Path(out, "seen.json").write_text(json.dumps(seen))
pathlib.Path(out, "result.json").write_text(json.dumps(dict(length=len(words[1]), improved=True, gap=float("nan"))))
"""


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("launch"))
    project.sweep(SWEEP % json.dumps(VALUES))
    project.write("echo.py", ECHO)
    project.write("ready_made/weights", "heavy")
    long_folder = project.folder / ("t" * 150)
    long_folder.mkdir()
    project.env |= {"HF_TOKEN": SECRET, "TMPDIR": str(long_folder)}
    project.output = project.run("+sweep=s", "-m")
    project.left_behind = project.processes()
    project.first = project.manifest()
    yield project
    project.clean_up()


def seen(project, trial):
    return json.loads((project.root / "sweeps/s/trials" / trial["id"] / "echo/seen.json").read_text())


def test_the_manifest_has_the_keys_and_types_of_a_pipeline_log(done):
    manifest = done.first
    assert {name: manifest[name] for name in ("status", "improved", "anti_hacking_passed", "model_sweep")} == {
        "status": "ok",
        "improved": True,
        "anti_hacking_passed": None,
        "model_sweep": [],
    }
    assert (manifest["artifact_repo_id"], manifest["training_mode"], manifest["schema_version"]) == (None, None, 1)
    assert manifest["started_at"] < manifest["finished_at"]
    assert manifest["completed_run_ids"] == [trial["id"] for trial in manifest["trials"]]
    for row in manifest["commands"]:
        assert all(isinstance(word, str) for word in row["args"])
        assert (type(row["returncode"]), type(row["elapsed_seconds"])) == (int, float)
    assert "NaN" not in (done.root / "sweeps/s/status.json").read_text()


def test_a_shared_stage_runs_once_and_its_output_is_logged(done):
    [row] = done.rows("prepare")
    assert done.ran() == ["prepare"]
    assert len(row["run_ids"]) == 4
    assert Path(row["log"]).read_text() == done.run("logs", "s", "prepare") == "to stdout\nto stderr\n"


def test_awkward_values_arrive_intact_in_flat_distinct_folders(done):
    assert len(list((done.root / "sweeps/s/trials").iterdir())) == 4
    assert [seen(done, trial)["words"] for trial in done.first["trials"]] == [[v] for v in VALUES[:3]] + [["1", "2"]]


def test_a_stage_gets_the_launching_environment_however_long_tmpdir_is(done):
    stage = seen(done, done.first["trials"][0])
    assert (stage["cwd"], stage["python"]) == (str(done.folder), sys.executable)
    assert (stage["TMPDIR"], stage["HOME"]) == (done.env["TMPDIR"], done.env["HOME"])
    assert (stage["CUDA_VISIBLE_DEVICES"], stage["OMP_NUM_THREADS"], stage["PLAIN"]) == ("", "1", "1")
    assert stage["blocked"] == []
    assert stage["nice"] == int(subprocess.check_output(["nice"]))


def test_a_secret_reaches_stages_and_is_stored_nowhere(done):
    assert seen(done, done.first["trials"][0])["secret_lengths"] == [len(SECRET)] * 2
    holding = [path for path in done.root.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]
    assert holding == [Path(done.rows("flaky")[0]["log"])]  # The stage itself printed it there.
    assert SECRET not in done.output


def test_a_retry_finds_the_files_of_the_failed_attempt(done):
    first, second = done.rows("flaky")
    assert [(row["attempt"], row["returncode"], row["reason"]) for row in (first, second)] == [
        (1, 1, "exit"),
        (2, 0, None),
    ]
    assert first["log"] != second["log"]


def test_a_folder_stands_in_for_a_stage(done):
    [row] = done.rows("borrowed")
    assert row["args"] == ["reuse_artifact", "borrowed", str(done.folder / "ready_made")]
    assert (row["returncode"], row["elapsed_seconds"]) == (0, 0.0)
    assert done.run("logs", "s", "borrower") == "heavy"


def test_a_sweep_stage_runs_last_and_sees_the_best_trial(done):
    assert done.first["commands"][-1]["stage"] == "report"
    folder = Path(done.stage("report")["path"])
    assert json.loads((folder / "best.json").read_text())["words"] == [VALUES[2]]
    trials = json.loads((folder / "trials.json").read_text())
    assert [trial["stages"]["echo"]["result"]["length"] for trial in trials["trials"]] == [3, 3, 12, 1]
    assert trials["best"] == done.first["best_run_id"] == trials["trials"][2]["id"]


def test_receipts_and_the_database_agree_with_the_manifest(done):
    rows = [(row["args"], row["returncode"], row["elapsed_seconds"]) for row in done.first["commands"]]
    with closing(sqlite3.connect(done.root / "orchestrator.db")) as database:
        stored = database.execute("select args, returncode, elapsed_seconds from attempts order by position").fetchall()
        assert database.execute("pragma journal_mode").fetchone() == ("delete",)
    assert [(json.loads(args), *rest) for args, *rest in stored] == rows
    receipts = [json.loads(path.read_text())["attempt"] for path in (done.root / "receipts").iterdir()]
    assert len(receipts) == 8
    assert all((r["args"], r["returncode"], r["elapsed_seconds"]) in rows for r in receipts)


def test_the_output_is_plain_lines_and_nothing_is_left_running(done):
    assert "\x1b" not in done.output
    assert "INFO" not in done.output
    assert "Sharing stages between trials saved" in done.output
    assert done.left_behind == []


def test_the_same_command_again_runs_nothing_and_starts_no_ray_even_with_a_new_secret(done):
    (done.root / "sweeps/s/ray.log").unlink()
    assert "0 to run" in done.run("+sweep=s", env={"HF_TOKEN": "hf_rotated_9876543210"})
    assert not (done.root / "sweeps/s/ray.log").exists()
    assert done.manifest()["commands"] == done.first["commands"]


def test_plan_says_what_would_run_and_why(done):
    output = done.run("plan", "--full", "+sweep=s", "stages.echo.env.PLAIN=2", "value=a-b")
    assert "reuse prepare" in output
    assert "run   echo [value-a-b]: env.PLAIN changed" in output
    assert "run   report: follows all trials" in output


def test_another_sweep_reuses_the_results_and_says_so(done):
    done.run("+sweep=s", "sweep.name=other", NO_REPORT)
    rows = done.rows(name="other")
    assert {row["args"][0] for row in rows} == {"reuse_artifact"}
    assert done.stage("prepare")["path"] in [row["args"][2] for row in rows]
    assert "other" in done.run("status")


def test_a_required_gate_decides_the_exit_code(done):
    done.run("+sweep=s", "sweep.name=gated", NO_REPORT, "sweep.require=[improved]")
    output = done.run("+sweep=s", "sweep.name=gated", NO_REPORT, "sweep.require=[anti_hacking_passed]", code=1)
    assert "GATE FAILED: anti_hacking_passed" in output
    assert done.manifest("gated")["status"] == "failed"


def test_a_misspelt_metric_picks_no_best_trial(done):
    output = done.run("+sweep=s", "sweep.name=typo", "sweep.metric=echo.lenght", code=1)
    assert "Did you mean length?" in output
    assert done.stage("report", name="typo")["state"] == "failed"


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"rubbish" * 999)])
def test_a_lost_or_corrupt_database_is_rebuilt(done, damage):
    damage(done.root / "orchestrator.db")
    done.run("+sweep=s", "sweep.name=other", NO_REPORT)
    with closing(sqlite3.connect(done.root / "orchestrator.db")) as database:
        assert database.execute("select count(*) from attempts where sweep = 's'").fetchone() == (len(done.rows()),)


def test_a_copied_root_invalidates_nothing(done):
    subprocess.run(["cp", "-r", "outputs", "copy"], cwd=done.folder, check=True)
    manifest = json.loads(done.run("status", "s", "--json", "--root", "copy"))
    assert all(Path(row["log"]).is_relative_to(done.folder / "copy") for row in manifest["commands"] if row["log"])
    assert "0 to run" in done.run("+sweep=s", "root=copy")
    assert (done.folder / "copy/sweeps/s/trials/value-a-b/echo").resolve().is_relative_to(done.folder / "copy")


@pytest.mark.parametrize("words", [["status", "s"], ["status"], ["logs", "s"], ["--help"]])
def test_looking_imports_nothing_heavy(done, words):
    imports = done.run(*words, env={"PYTHONPROFILEIMPORTTIME": "1"}).splitlines()
    imported = {line.rpartition("|")[2].strip() for line in imports if line.startswith("import time:")}
    assert "orchestrator.cli.main" in imported
    assert not imported & {"ray", "torch", "hydra", "omegaconf", "plotly", "jinja2", "pydantic"}


def test_any_stages_alerts_and_highlights_reach_the_summary_and_the_report(project):
    project.write("said.json", '{"alerts": ["it got <worse>", 3], "highlights": ["kept 5 rows"]}')
    project.sweep("stages: {judge: {cmd: [cp, said.json, '${out:}/result.json']}}")
    said = project.run("+sweep=s")
    assert "ALERT: judge: it got <worse>\n" in said
    assert "judge: kept 5 rows\n" in said
    page = (project.root / "sweeps/s/report.html").read_text()
    assert '"note bad">judge of default: it got &lt;worse&gt;<' in page
    assert "kept 5 rows" in page
