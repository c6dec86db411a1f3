"""When a job stops requeueing itself, and what its next run starts from."""

import subprocess
import sys

import pytest

from orchestrator.run.explanations import overtaken_by_edits
from orchestrator.run.rerun import RerunRequest
from orchestrator.run.slurm.progress import note_start, progress_of, why_hopeless
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.receipts import fence
from orchestrator.store.submissions import Submission
from tests.orchestrator.harness import REPOSITORY


def runs_allowed(folder, writes, *, had_its_time=True):
    """Each of `writes` is the file that a run leaves. Returns how many runs ended in a requeue."""
    root, record = Root(folder), Submission("1", "s")
    entries = [{"state": "pending", "result": "train-0a", "path": "stages/train-0a"}]
    for number, (name, text) in enumerate(writes):
        note_start(record, progress_of(root, entries))
        path = folder / "stages/train-0a" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if why := why_hopeless(record, progress_of(root, entries), had_its_time=had_its_time):
            assert "no progress" in why
            return number
    return len(writes)


def steps(*numbers):
    return [("metrics.jsonl", f'{{"step": {step}, "run": {run}}}\n') for run, step in enumerate(numbers)]


@pytest.mark.parametrize(
    ("writes", "requeues"),
    [
        pytest.param(steps(10, 20, 30, 40, 50), 5, id="its step rises"),
        pytest.param([(f"checkpoint-{n}/weights", "w") for n in (5, 10, 15, 20)], 4, id="its checkpoints advance"),
        pytest.param(steps(10, 9, 20), 1, id="it starts from nothing"),
        pytest.param([("out", "same")] * 3, 1, id="it writes the same again"),
        pytest.param([("log", f"at {time}") for time in range(9)], 2, id="only its files change"),
    ],
)
def test_a_job_is_requeued_only_while_a_stage_comes_further(tmp_path, writes, requeues):
    assert runs_allowed(tmp_path, writes) == requeues


def test_a_run_that_was_cut_short_gets_another_chance_and_progress_renews_that(tmp_path):
    assert runs_allowed(tmp_path, steps(1, 1, 1, 2, 2, 2, 2, 3), had_its_time=False) == 6


def test_a_stage_that_ends_is_progress(tmp_path):
    root, record = Root(tmp_path), Submission("1", "s")
    note_start(record, progress_of(root, [{"state": "ok"}, {"state": "pending"}]))
    now = progress_of(root, [{"state": "ok"}, {"state": "failed"}])
    assert why_hopeless(record, now, had_its_time=True) is None
    assert why_hopeless(record, now, had_its_time=True)


def test_a_lost_attempts_files_are_kept_by_a_launch_that_was_queued_and_never_started_it(graph_of):
    graph = graph_of("stages: {a: {cmd: [echo]}}")
    (node,), root = graph.to_run(), graph.history.root
    lost = node.bound.result
    root.result_folder(lost).mkdir(parents=True)
    fence(root, lost)
    queued = graph.bind(node)
    assert (queued.result, queued.resume_from) == (ResultId("a", lost.key, 2), lost)
    assert graph.bind(node) == queued


ENDS_ON_THE_SAME_SIGNAL = """
import os, signal, types
from pathlib import Path
from orchestrator.run.guard.supervision import Supervisor
from orchestrator.store.layout import SegmentPaths

supervisor = Supervisor(os.pipe()[0])
command = types.SimpleNamespace(segment=SegmentPaths(Path()), marker="m", timeout=None, idle_timeout=None, grace=1)
command.parts, command.metrics = list, None
pid = os.posix_spawnp("true", ["true"], {})

def signalled_after_the_command_has_ended():
    os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    signal.raise_signal(signal.SIGTERM)

code, stop = supervisor.supervise(command, pid, signalled_after_the_command_has_ended, print)
print(code, stop and stop.reason)
"""


def test_a_command_that_exits_0_on_the_signal_that_its_guard_gets_too_has_not_succeeded():
    said = subprocess.check_output([sys.executable, "-c", ENDS_ON_THE_SAME_SIGNAL], cwd=REPOSITORY, text=True)
    assert said == "0 worker_lost\n"


@pytest.mark.slow
def test_a_job_warns_at_its_end_of_results_that_an_edit_has_outdated_while_it_waited(project, graph_of):
    project.write("a.py", "")
    project.sweep("stages: {a: {cmd: [python, a.py]}}")
    project.start("+sweep=s").expect(0)
    project.write("a.py", "# edited")
    root = Root(project.folder / "outputs")

    def warnings_of(request):
        with request.launch() as launch:
            return list(overtaken_by_edits(request.graph(launch)))

    [warning] = warnings_of(RerunRequest.continuing(root, "s", Submission("1", "s")))
    assert warning.startswith("Warning: a is out of date already: a.py")
    assert warnings_of(RerunRequest(root, "s", [], [], [])) == [warning]
