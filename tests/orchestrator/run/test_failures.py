"""One sweep in which stages fail in every ordinary way."""

import pytest

from tests.orchestrator.harness import Project, until

SWEEP = """
stages:
  slow: {cmd: [bash, -c, hold slow]}
  exits: {cmd: [bash, -c, "echo first words; echo last words; exit 3"]}
  follows: {cmd: [bash, -c, ran follows], needs: [exits]}
  no_program: {cmd: [no-such-program]}
  no_module: {cmd: [python, -c, import no_such_module]}
  no_memory: {cmd: [python, -c, "bytearray(1 << 50)"]}
  no_output: {cmd: ["true"], outputs: [never/written]}
  no_result: {cmd: ["true"], result: "${out:}/report.json"}
  stale_result: {cmd: ["true"], result: old.json}
  maker: {cmd: [bash, -c, "echo ours > made"], outputs: [made]}
  between: {cmd: ["true"], needs: [maker]}
  intruder: {cmd: [bash, -c, "echo theirs > made"], needs: [between]}
  other_maker: {cmd: [bash, -c, "echo ours > table"], outputs: [table]}
  overwriter: {cmd: [bash, -c, "echo theirs > table"], needs: [other_maker]}
  reader: {cmd: [cat, made], needs: [maker, intruder]}
  signalled: {cmd: [bash, -c, "kill -SEGV $$"]}
  overtime: {cmd: [bash, -c, "trap 'exit 0' TERM; while true; do echo busy; sleep 0.05; done"], timeout: 1s}
  silent: {cmd: [bash, -c, "echo once; sleep 600"], idle_timeout: 0.5}
  talkative: {cmd: [bash, -c, "for n in $(seq 50); do echo $n; sleep 0.05; done"], idle_timeout: 2}
  leaves_a_daemon: {cmd: [bash, -c, "setsid sleep 600 & sleep 0.1"]}
"""


@pytest.fixture(scope="module")
def failed(tmp_path_factory, request):
    project = Project(tmp_path_factory.mktemp("failures"))
    request.addfinalizer(project.clean_up)  # noqa: PT021 - also if the sweep goes wrong
    project.sweep(SWEEP)
    project.write("old.json", "{}")
    running = project.start("+sweep=s")
    until(lambda: len(project.rows()) == 18)
    project.output_meanwhile = running.output
    project.sleepers = [process for process in project.processes() if process.cmdline() == ["sleep", "600"]]
    project.release("slow")
    running.expect(1)
    return project


@pytest.mark.parametrize(
    ("stage", "returncode", "reason", "message", "analysis"),
    [
        ("exits", 3, "exit", "Exit code 3: last words", "log"),
        ("no_program", 127, "exit", "no-such-program", "program is missing"),
        ("no_module", 1, "exit", "no_such_module", "module is missing"),
        ("no_memory", 1, "oom", "MemoryError", "host memory"),
        ("no_output", 0, "missing_output", "never/written", "exited 0"),
        ("no_result", 0, "missing_output", "report.json", "exited 0"),
        ("stale_result", 0, "missing_output", "an earlier run's", "exited 0"),
        ("reader", None, "missing_output", "made has changed", "Something else has changed"),
        ("overwriter", 0, "missing_output", "table has changed", "may not change what it needs"),
        ("signalled", -11, "exit", "SIGSEGV", "log"),
        ("overtime", 0, "timeout", "more than 1 s", "stages.overtime.timeout="),
        ("silent", -15, "timeout", "printed nothing", "idle_timeout"),
    ],
)
def test_each_failure_has_its_reason_and_diagnosis(failed, stage, returncode, reason, message, analysis):
    [row], entry = failed.rows(stage), failed.stage(stage)
    assert (row["returncode"], row["reason"], entry["state"]) == (returncode, reason, "failed")
    assert message in entry["error_message"]
    assert analysis in entry["failure_analysis"]


def test_a_failure_blocks_only_what_needs_it(failed):
    states = {name: failed.stage(name)["state"] for name in ("follows", "slow", "talkative", "leaves_a_daemon")}
    assert states == {"follows": "blocked", "slow": "ok", "talkative": "ok", "leaves_a_daemon": "ok"}
    assert (failed.manifest()["status"], failed.manifest()["completed_run_ids"], failed.ran()) == ("failed", [], [])


def test_a_failure_is_shown_while_the_sweep_goes_on(failed):
    assert "| first words" in failed.output_meanwhile
    assert "python -m orchestrator rerun s" in failed.output_meanwhile


def test_an_ended_stage_leaves_no_process(failed):
    assert failed.sleepers == []


def test_a_word_that_the_locale_cannot_write_is_named(project):
    project.sweep("stages: {a: {cmd: [echo, café]}}")
    project.env |= {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    project.run("+sweep=s", code=1)
    assert [row["error_message"] for row in project.rows("a")] == [
        "The locale's encoding, ascii, cannot write 'caf\\xe9'."
    ]


@pytest.mark.slow
def test_a_retry_that_keeps_the_failed_attempts_result_is_warned_of(project):
    project.write(
        "fit.sh",
        """
    if [ -e "$2/result.json" ]; then [ "$1" = skips ] || echo '{"score": 9}' > "$2/result.json"; exit 0; fi
    echo '{"score": 1}' > "$2/result.json"; exit 1
    """,
    )
    project.sweep("""
    stages:
      skips: {cmd: [bash, fit.sh, skips, "${out:}"], retries: 1}
      resumes: {cmd: [bash, fit.sh, resumes, "${out:}"], retries: 1}
    """)
    output = project.run("+sweep=s")
    assert [project.stage(name)["result"] for name in ("skips", "resumes")] == [{"score": 1}, {"score": 9}]
    [warning] = [text for text in project.manifest()["notices"] if "without writing a result" in text]
    assert warning.startswith("Warning: skips exited 0")
    assert warning in output
