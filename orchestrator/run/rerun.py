"""Starts from a sweep's last segment, to finish what failed or never ran."""

import json
import os
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Self

import yaml

from orchestrator.errors import UsageError, near_match
from orchestrator.formatting import counted
from orchestrator.plan.config_files import ConfigFiles
from orchestrator.plan.overrides import Override, is_sweep_wide, parse_override
from orchestrator.plan.plan import UNSUGGESTED, Invocation, Trial
from orchestrator.program import PROGRAM
from orchestrator.records import UNSETTLED, Json, SegmentHeader
from orchestrator.run.keys.graph import Graph, RerunScope
from orchestrator.run.launch import Launch
from orchestrator.store.history import History
from orchestrator.store.layout import Root
from orchestrator.store.ranking import select_trials, stages_by_trial
from orchestrator.store.submissions import Submission

_FIXED_KEYS = ("sweep.name", "sweep.params", "sweep.zip", "sweep.cases", "sweep.without_gpus", "sweep.search")
_PRUNING_KEYS = ("sweep.prune", "sweep.goal")


class RerunRequest:
    def __init__(self, root: Root, name: str, overrides: list[str], trials: list[str], force: list[str]) -> None:
        root.launched_sweep(name)
        self._root = root
        self._last = History.load(root, name).segments[-1]
        self._header = self._last.header
        self.command_line = self._header["command_line"]
        self._invocation = Invocation(**self._header["recipe"])
        self._selected = select_trials(self._header["trials"], trials)
        self._suggests = not trials and bool(self._header.get("search"))
        self._is_narrowed, self._adds = bool(trials), False
        self._force, self._is_continuing = force, False
        os.chdir(launch_folder(self._header, root))
        self._overrides = {text: parse_override(text, ConfigFiles({}).options) for text in overrides}
        for override in self._overrides.values():
            self._refuse_new_trials(override)
        self._amendments = [text for text, override in self._overrides.items() if not is_sweep_wide(override.key)]

    @classmethod
    def continuing(cls, root: Root, name: str, submission: Submission) -> Self:
        """For a run of a Slurm job. It does not try again what has failed or been cancelled in the earlier ones."""
        request = cls(root, name, [], [], [])
        request._is_continuing = True
        over = {*submission.left_out, *submission.cancelled}
        for trial, stages in stages_by_trial(request._last.stages.values()).items():
            states = {stage["state"] for stage in stages.values()}
            if "failed" in states and states.isdisjoint(UNSETTLED):
                over.add(trial)
        request._selected = [trial for trial in request._selected if trial not in over]
        request._is_narrowed = bool(submission.left_out)
        request._suggests &= not request._is_narrowed
        return request

    def launch(self, extended: Invocation | None = None, *, while_queued: bool = False) -> Launch:
        """`extended` is the last launch's invocation with one more addition."""
        self._invocation, self._adds = extended or self._invocation, extended is not None
        wide = [text for text in self._overrides if text not in self._amendments]
        invocation = replace(self._amended(self._selected), overrides=[*self._invocation.overrides, *wide])
        return Launch(invocation, self._root, while_queued=while_queued)

    def graph(self, launch: Launch) -> Graph:
        plan = launch.plan(suggest=self._suggests)
        reviewed = launch.steering.planner.review.of_rerun(plan.trials, list(self._overrides.values()))
        reviewed += launch.steering.review_addition(plan) if self._adds else []
        launched = {trial["id"] for trial in self._header["trials"]}
        self._selected += [trial.id for trial in plan.trials if trial.id not in launched and self._is_asked_for(trial)]
        # Later rounds of halving come back as trials of this rerun, with what it changes.
        changed = {*plan.invocation.amendments, *(self._selected if self._force else ())} & launched
        plan = replace(plan, earlier=[trial for trial in plan.earlier if trial.id not in changed])
        stages = list(dict.fromkeys(name for trial in plan.trials for name in trial.stages))
        for name in self._force:
            if name not in stages:
                raise UsageError(f"--force: there is no stage {name!r}.{near_match(name, stages)}")
        sets_pruning = any(override.key.startswith(_PRUNING_KEYS) for override in self._overrides.values())
        graph = launch.graph(plan, RerunScope(self._selected, self._force, sets_pruning, self._is_continuing))
        reached = {text: self._trials_changed_by(graph, text) for text in self._amendments}
        trials = [trial for trial in self._selected if any(trial in ids for ids in reached.values())]
        inherited = {name: own for name, own in graph.plan.invocation.amendments.items() if name not in launched}
        invocation = replace(graph.plan.invocation, amendments=self._amended(trials).amendments | inherited)
        notices = [*graph.plan.notices, *reviewed, *_kept_notices(graph), *self._permanence_notices(graph, trials)]
        notices += _restart_notices(graph) if self._is_continuing else ()
        for name, node in graph.sweep_nodes.items() if self._is_narrowed else ():
            if node.spec.of_best and name in self._force:
                notices.append(f"{name} has scope: best, so it runs for the best trial, whichever --trial names.")
        if edited := ConfigFiles(self._invocation.files).edited_since_saved():
            what = "the job" if self._is_continuing else "a rerun"
            notices.append(
                f"{', '.join(edited)} has changed, but {what} uses the saved config. "
                f"To use the file as it is now:\n    {self._launch_command()}"
            )
        graph.plan = replace(graph.plan, invocation=invocation, notices=notices)
        return graph

    def _is_asked_for(self, trial: Trial) -> bool:
        """Of a trial that the last launch lacked. Without halving, a round's trial stands for the whole one."""
        if self._adds or not self._is_narrowed:
            return True
        if not (halving := self._header.get("halving")):
            return False
        rounds = (row["params"] for row in self._header["trials"] if row["id"] in self._selected)
        return any(params | {halving["axis"]: None} == trial.params | {halving["axis"]: None} for params in rounds)

    def _amended(self, trials: list[str]) -> Invocation:
        amendments = dict(self._invocation.amendments)
        for trial in [*trials, *[UNSUGGESTED] * self._suggests] if self._amendments else ():
            amendments[trial] = [
                *(t for t in amendments.get(trial, []) if t not in self._amendments),
                *self._amendments,
            ]
        return replace(self._invocation, amendments=amendments)

    def _refuse_new_trials(self, override: Override) -> None:
        added = (key for addition in self._invocation.added for point in addition["points"] for key in point)
        halved = [halving["axis"]] if (halving := self._header.get("halving")) else []
        fixed = (
            *self._invocation.axes,
            *added,
            *halved,
            "sweep",
            *(["sweep.average_over"] if self._header.get("search") else []),
        )
        if override.is_axis or override.key in fixed or override.key.startswith(_FIXED_KEYS):
            raise UsageError(
                f"{override.source} would change the sweep's axes or name, and `rerun` only finishes the trials that "
                f"it has. Launch it instead, which reuses all that it can:\n    {self._launch_command(override.source)}"
            )

    def _trials_changed_by(self, graph: Graph, text: str) -> set[str]:
        """The trials in which the override changes something that is going to run."""
        to_run, reached, finished = set(graph.to_run()), set(), set()
        for trial in graph.plan.trials:
            nodes = {**graph.by_trial[trial.id], **graph.sweep_nodes}
            for stage, overrides in trial.amended.items() if trial.id in graph.selected else ():
                if text in overrides and (stage not in nodes or nodes[stage] in to_run):
                    reached.add(trial.id)
                elif text in overrides:
                    finished.add(stage)
        if finished and not reached:
            raise UsageError(
                f"{text} would change only stages that have finished ({', '.join(sorted(finished))}). To run them "
                f"again, add --force {min(finished)}, or launch the sweep with it:\n    {self._launch_command(text)}"
            )
        return reached

    def _launch_command(self, *extra: str) -> str:
        keys = [text.partition("=")[0] for text in extra]
        kept = [text for text in self._invocation.overrides if text.partition("=")[0] not in keys]
        return f"{PROGRAM} " + shlex.join([f"+sweep={self._invocation.sweep}", *kept, *extra])

    def _permanence_notices(self, graph: Graph, trials: list[str]) -> list[str]:
        if not trials:
            return [f"{' '.join(self._amendments)} changes no stage."] if self._amendments else []
        overrides = [self._overrides[text] for text in self._amendments]
        values = _yaml_line({"+" * o.adds + o.key: None if o.deletes else o.value for o in overrides})
        params = [trial.params for trial in graph.plan.trials]
        chosen = [trial.params for trial in graph.plan.trials if trial.id in trials]
        if len(chosen) == len(params):
            return [f"To make this permanent, set it in the sweep's file: {values}"]
        if not (conditions := _conditions(params, chosen)):
            return [f"To make this permanent, set it for those trials in the sweep's file: {values}"]
        cases = "".join(f"\n    - when: {_yaml_line(when)}\n      set: {values}" for when in conditions)
        return [f"To make this permanent, add to sweep.cases:{cases}"]


def _conditions(everyone: list[Json], chosen: list[Json]) -> list[Json]:
    """`when` mappings that match the chosen trials and no others: one if that is possible, and none if nothing is."""
    shared = [key for key in everyone[0] if all(key in params for params in everyone)]
    when = {key: [v for v in _values(everyone, key) if v in _values(chosen, key)] for key in shared}
    when = {key: values for key, values in when.items() if values != _values(everyone, key)}
    if sum(all(params[key] in values for key, values in when.items()) for params in everyone) == len(chosen):
        return [{key: values[0] if len(values) == 1 else values for key, values in when.items()}]
    # A hand-picked trial that leaves a setting as it is may have the very value that a chosen one names.
    others = [params for params in everyone if params not in chosen]
    return [] if any(own | other == other | own for own in chosen for other in others) else chosen


def _values(trials: list[Json], key: str) -> list[object]:
    return list({json.dumps(params[key]): params[key] for params in trials}.values())


def _yaml_line(mapping: Json) -> str:
    return yaml.safe_dump(mapping, default_flow_style=True, sort_keys=False, width=1 << 20).strip()


def _kept_notices(graph: Graph) -> list[str]:
    stale = {(node.spec.name, node.bound.why): None for node in graph.all_nodes() if node.finished and node.bound.why}
    return [f"Keeping the finished results of {stage}, although {why} since." for stage, why in stale]


def _restart_notices(graph: Graph) -> list[str]:
    """Nobody chose the moment of a job's next run, so an edit may cost work that its author took to be safe."""
    last, root = graph.history.results(last_segment_only=True), graph.history.root
    restarted = Counter(
        node.spec.name
        for node in graph.to_run()
        if node.binding and (before := last.get(node.place)) and before.key != node.bound.result.key
        if root.result_folder(before).exists() and not root.receipt(before).exists()
    )
    return [
        f"Warning: {name} starts afresh in {counted(count, 'unfinished stage')}, because its scripts or inputs have "
        "changed since the job's last run. To go on from what was saved, cancel the sweep, undo the edit and rerun."
        for name, count in restarted.items()
    ]


def launch_folder(header: SegmentHeader, root: Root) -> Path:
    """Where the sweep was launched, unless the whole project has moved and this is its new place."""
    folder, old_root = Path(header["launch_folder"]), Path(header["root"])
    moved_along = old_root != root.folder and os.path.relpath(old_root, folder) == os.path.relpath(root.folder)
    return Path.cwd() if moved_along or not folder.is_dir() else folder
