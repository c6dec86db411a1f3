"""One segment of a sweep, from its invocation to its final manifest."""

import contextlib
import os
import platform
import sqlite3
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Finding, Invocation, Plan
from orchestrator.plan.planner import Planner
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.trials import trial_words
from orchestrator.records import FinalStatus, Manifest
from orchestrator.run.adaptive.pruning import recall_verdicts
from orchestrator.run.adaptive.steering import Steering
from orchestrator.run.archived import archive_notices
from orchestrator.run.cancellation import Cancellation
from orchestrator.run.cluster.client import Cluster
from orchestrator.run.driver import Driver
from orchestrator.run.explanations import explanations
from orchestrator.run.keys.graph import Graph, Node, RerunScope
from orchestrator.run.recording.header import segment_header, sweep_header
from orchestrator.run.recording.outcome import final_status
from orchestrator.run.recording.recorder import Observer, Recorder
from orchestrator.run.slurm.clusters import RequestedCluster
from orchestrator.run.slurm.pausing import PausingRecorder
from orchestrator.run.slurm.submitting import JobRequest
from orchestrator.run.slurm.tenancy import Tenancy
from orchestrator.store.coordination import Lock, read_note
from orchestrator.store.database import ensure_database
from orchestrator.store.documents import replace_text
from orchestrator.store.history import History, Segment
from orchestrator.store.housekeeping import wait_for_removals
from orchestrator.store.layout import Root
from orchestrator.store.links import mend_links_after_a_move
from orchestrator.store.ranking import best_trial, ranked_trials
from orchestrator.store.submissions import Submission, job_words, live_job, open_submission, tunnel_words
from orchestrator.store.whole_sweep import with_carried_trials

_MOST_FINDINGS = 8
Ending = Literal[FinalStatus, "submitted", "requeued"]
"""With the last two, a Slurm job goes on with the sweep."""


@dataclass(frozen=True)
class LaunchResult:
    manifest: Manifest
    status: Ending
    """Of what was asked for, which under `rerun --trial` is less than the whole sweep."""


class Launch(contextlib.AbstractContextManager["Launch"]):
    """A context that keeps the sweep's lock and its Ray, once taken, until it exits."""

    def __init__(self, invocation: Invocation, root: Root | None = None, *, while_queued: bool = False) -> None:
        """With `while_queued`, it only changes what a waiting Slurm job is going to do."""
        planner = Planner(invocation)
        self.root = root or Root.at(planner.root)
        self.sweep = self.root.sweep(planner.settings.name)
        self.tenancy = None if while_queued or not planner.slurm else Tenancy.of_this_process(planner.slurm, self.sweep)
        self.cluster = Cluster(planner.cluster, self.sweep)
        if self.tenancy:
            self.cluster = self.tenancy.cluster(planner.cluster)
        elif planner.slurm:
            self.cluster = RequestedCluster(planner.cluster, self.sweep, planner.slurm)
        self.steering = Steering(planner, self.root, self.sweep, self.cluster)
        self._lock: Lock | None = None
        self._held = contextlib.ExitStack()

    def __exit__(self, *_: object) -> None:
        with self._held:
            self.cluster.close()
            if self.tenancy:
                self.tenancy.leave()

    def plan(self, *, suggest: bool = True) -> Plan:
        """Without `suggest`, a search keeps to the trials that it has."""
        return self.steering.plan(suggest=suggest)

    def has_work(self, graph: Graph) -> bool:
        return bool(graph.to_run()) or self.steering.is_searching

    def lock(self) -> None:
        name = self.sweep.name
        advice = f"Watch it with `status {name} --watch`, or stop it with `cancel {name}`."
        if (lock := Lock.acquire(self.sweep.lock, patience=1)) is None:
            holder = read_note(self.sweep.lock) or {}
            where = f"pid {holder.get('pid')} on {holder.get('host')}"
            if submission := open_submission(self.sweep):
                where += f", Slurm job {submission.job}"
            raise UsageError(f"The sweep {name} is already running ({where}). {advice}")
        self.adopt(self._held.enter_context(lock))
        is_ours = self.tenancy and self.tenancy.has_record
        if not is_ours and (live := live_job(self.sweep)):
            raise UsageError(f"The sweep {name} has a job already. {job_words(live[0].job, live[1])} {advice}")

    def adopt(self, lock: Lock) -> None:
        """The sweep's lock, which the caller holds and releases."""
        self._lock = lock
        self._write_lock_note(starting=True)
        wait_for_removals(self.root)
        mend_links_after_a_move(self.root)

    def graph(self, plan: Plan, rerun: RerunScope | None = None) -> Graph:
        graph = Graph(plan, History.load(self.root, self.sweep.name), rerun)
        search, halving = self.steering.search, self.steering.halving
        self.steering.replay_rounds(graph)
        recall_verdicts(graph, rerun)
        notices = [*plan.notices, *(halving.verdicts() if halving else ()), *graph.history.damage]
        notices += archive_notices(graph)
        if duplicates := graph.duplicate_trials():
            both = " and ".join(duplicates)
            notices.append(f"Trials {both} have the same stages: what differs between them changes no key.")
        if graph.pruned:
            notices.append(f"Pruned trials stay pruned ({len(graph.pruned)}). To resume them, add sweep.prune=null.")
        if search and not rerun and (warning := search.outdated_history(graph)):
            notices.append(warning)
        settled = all(
            node.finished or graph.is_pruned(node) for node in graph.own_nodes() if node.spec.scope == "trial"
        )
        if graph.sweep_nodes and settled and not self.steering.is_searching:
            header = with_carried_trials(sweep_header(graph))
            trials = ranked_trials(header, map(graph.entry, graph.nodes.values()))
            if best := best_trial(header, trials):
                graph.bind_sweep_stages(best["id"], trials)
        graph.plan = replace(graph.plan, notices=[*notices, *explanations(graph)])
        return graph

    def submits(self, graph: Graph) -> bool:
        return isinstance(self.cluster, RequestedCluster) and self.has_work(graph)

    def job_request(self, graph: Graph) -> JobRequest:
        assert isinstance(self.cluster, RequestedCluster)
        return JobRequest(self.cluster, graph, foreseen(graph))

    def submit(self, graph: Graph, command_line: list[str], observer: Observer) -> tuple[Submission, Manifest]:
        """The lock is then the job's to take."""
        self._admit(graph, observer)
        request = self.job_request(graph)
        request.refuse_impossible()
        for text in request.notices():
            observer.notice(text)
        with request.submitted() as submission:
            manifest = self._queue(graph, command_line, observer)
        self._held.close()
        return submission, manifest

    def extend_queued(self, graph: Graph, command_line: list[str], observer: Observer, submission: Submission) -> None:
        """The job that waits will go on from this graph."""
        self._admit(graph, observer)
        if submission.script:
            self.job_request(graph).refuse_impossible(least_cpus=submission.cpus)
        self._queue(graph, command_line, observer)

    def run(
        self, graph: Graph, command_line: list[str], observer: Observer, when_started: Callable[[], None]
    ) -> LaunchResult:
        """`when_started` is called once nothing can be refused any more, and the manifest exists."""
        self._admit(graph, observer)
        if self.has_work(graph):
            for text in self.tenancy.notices() if self.tenancy else ():
                observer.notice(text)
            self.cluster.connect()
            self.cluster.refuse_impossible(foreseen(graph))
        self._open_segment(graph, command_line)
        if not (self.tenancy and self.tenancy.has_record):
            self.sweep.submission.unlink(missing_ok=True)
        recorder: Recorder
        cancellation: Cancellation
        if self.tenancy:
            recorder, cancellation = self.tenancy.open(graph, self.cluster, observer)
        else:
            recorder = Recorder(graph, observer)
            recorder.open()
            cancellation = Cancellation(recorder.segment.paths, recorder.tell)
        driver = Driver(graph, self.cluster, recorder, self.steering, cancellation)
        left_out = graph.by_trial.keys() - graph.selected
        if self.tenancy and self.tenancy.record.script:  # Those that ended in the job's earlier runs count.
            left_out = set(self.tenancy.record.left_out)
        with cancellation.handling_signals():
            driver.announce_cluster()
            if self.tenancy and self.cluster.dashboard:
                recorder.tell(
                    tunnel_words(self.cluster.dashboard, platform.node(), os.environ.get("SLURM_SUBMIT_HOST"))
                )
            if self.has_work(graph) and (manifest := driver.refresh(now=True)):
                recorder.update_catalog(manifest)
            self._write_lock_note(starting=False)
            when_started()
            self._write_lock_note(starting=False)  # Detaching changes the process id.
            driver.run()
            self.cluster.close()
            status = partial(
                final_status, graph.history, cancelled=cancellation.whole_sweep, searching=self.steering.is_searching
            )
            whole, asked_for = status(), status(only=graph.by_trial.keys() - left_out)
            if self.tenancy:
                return LaunchResult(*self.tenancy.close(whole, asked_for, is_searching=self.steering.is_searching))
            return LaunchResult(recorder.close(whole), asked_for)

    def _admit(self, graph: Graph, observer: Observer) -> None:
        for text in graph.plan.notices:
            observer.notice(text)
        graph.binder.digests.save()
        if self.has_work(graph):
            if refusals := finding_lines(graph, "refusal"):
                raise UsageError("\n".join(refusals))
            for text in notices_of_checks(graph):
                observer.notice(text)
            for text in finding_lines(graph, "warning"):
                observer.notice(f"Warning: {text}")

    def _queue(self, graph: Graph, command_line: list[str], observer: Observer) -> Manifest:
        self._open_segment(graph, command_line)
        recorder = PausingRecorder(graph, observer)
        recorder.open()
        return recorder.leave_queued()

    def _write_lock_note(self, *, starting: bool) -> None:
        assert self._lock is not None
        self._lock.write_note({"pid": os.getpid(), "host": platform.node(), "starting": starting})

    def _open_segment(self, graph: Graph, command_line: list[str]) -> None:
        with contextlib.suppress(sqlite3.Error):  # The recorder says so if it cannot write to it.
            ensure_database(self.root)
        numbers = [segment.paths.number for segment in graph.history.segments]
        paths = self.sweep.segment(max(numbers, default=0) + 1)
        while any(paths.attempts.glob("*")):  # In a bundle, these are logs of another root's sweep of this name.
            paths = self.sweep.segment(paths.number + 1)
        for folder in (paths.attempts, paths.stop_requests, paths.cancel_requests):
            folder.mkdir(parents=True, exist_ok=True)
        replace_text(paths.config, graph.plan.config_yaml)
        halving = self.steering.halving.progress() if self.steering.halving else None
        graph.history.segments.append(Segment(paths, segment_header(graph, command_line, halving)))


def foreseen(graph: Graph) -> list[StageSpec]:
    """The stages to run, and those that a search may add."""
    return [*(node.spec for node in graph.to_run()), *(s for trial in graph.plan.probes for s in trial.stages.values())]


def findings_of(graph: Graph, node: Node) -> list[Finding]:
    return graph.plan.findings.get((_first_trial(graph, node), node.spec.name), [])


def notices_of_checks(graph: Graph) -> list[str]:
    found = (finding for node in graph.to_run() for finding in findings_of(graph, node))
    return list(dict.fromkeys(finding.text for finding in found if finding.kind == "notice"))[:_MOST_FINDINGS]


def finding_lines(graph: Graph, kind: str) -> list[str]:
    """What the checks found in the stages to run, or that a search may add. Each text once, with its first stage."""
    stages = [(_first_trial(graph, node), node.spec.name) for node in graph.to_run()]
    stages += [(trial.id, name) for trial in graph.plan.probes for name in trial.stages]
    places: dict[str, str] = {}
    for trial, name in stages:
        for finding in graph.plan.findings.get((trial, name), ()):
            if finding.kind == kind:
                places.setdefault(finding.text, f"stages.{name}{trial_words(trial)}")
    lines = [f"{place}: {text}" for text, place in places.items()]
    return lines if len(lines) <= _MOST_FINDINGS else [*lines[:_MOST_FINDINGS], "`plan --full` shows more, by stage."]


def _first_trial(graph: Graph, node: Node) -> str:
    """A shared stage has this trial's settings."""
    return node.trials[0] if node.trials else graph.plan.trials[0].id
