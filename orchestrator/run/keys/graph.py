"""The distinct stages of a plan: those that are equal, in any number of trials, are one node."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Plan, Trial
from orchestrator.plan.stage import DEFAULT_METRICS, StageSpec
from orchestrator.plan.symbols import filled
from orchestrator.plan.trials import params_text
from orchestrator.records import Json, PruningVerdict, StageEntry, TrialRow
from orchestrator.run.keys.binding import Binder, Binding, Upstream
from orchestrator.store.digests import digest_of
from orchestrator.store.history import History, finished_entry
from orchestrator.store.layout import ResultId
from orchestrator.store.metrics import read_result_file
from orchestrator.store.receipts import Receipt, matches_any


@dataclass(frozen=True)
class RerunScope:
    """The trials that a rerun is for, and the stages that it runs although they have finished."""

    trials: Collection[str]
    force: Collection[str]
    sets_pruning: bool = False
    is_continuing: bool = False
    """A run of a Slurm job, where nobody chose to keep results that are out of date."""


@dataclass(eq=False)
class Node:
    id: str
    spec: StageSpec
    needs: dict[str, "Node"]
    overrides: list[str]
    previous: ResultId | None
    force: bool
    trials: list[str] = field(default_factory=list)
    binding: Binding | None = None
    """None until all that it needs has finished, because their results are in its key."""

    @property
    def finished(self) -> bool:
        return self.binding is not None and self.binding.finished

    @property
    def bound(self) -> Binding:
        assert self.binding is not None
        return self.binding

    @property
    def place(self) -> tuple[str | None, str]:
        """Its first trial and its name, by which the history knows it."""
        return self.trials[0] if self.spec.scope == "trial" else None, self.spec.name

    def folders(self) -> dict[str, Path]:
        """The folders of those of its needs that have finished."""
        return {name: need.bound.folder for name, need in self.needs.items() if need.finished}

    def upstream(self) -> list["Node"]:
        """All that it needs, directly or not."""
        found = list(dict.fromkeys(self.needs.values()))
        for node in found:
            found += [need for need in dict.fromkeys(node.needs.values()) if need not in found]
        return found


class Graph:
    def __init__(self, plan: Plan, history: History, rerun: RerunScope | None = None) -> None:
        self.plan = plan
        self.nodes: dict[str, Node] = {}
        """Trial stages, each after those that it needs."""
        self.by_trial: dict[str, dict[str, Node]] = {}
        self.selected = {trial.id for trial in plan.trials} if rerun is None else set(rerun.trials)
        self.pruned: dict[str, PruningVerdict] = {}
        """The verdict on each trial that has been pruned."""
        self.carried: list[Trial] = []
        """Earlier launches' trials that still count, and are not run."""
        self.outdated: list[str] = []
        """The ids of those that do not, as their results no longer hold."""
        self.history = history
        self.rerun = rerun
        last = history.segments[-1] if history.segments else None
        self._launched = last.header["trials"] if last else []
        unfinished = last.header.get("forced", ()) if last and last.status != "ok" else ()
        self.forced = sorted({*rerun.force, *unfinished}) if rerun else []
        """The stages whose new generation is wanted although an earlier one is whole."""
        self._by_signature: dict[str, Node] = {}
        self._is_planned = False
        self._force = forced = rerun.force if rerun else ()
        self._previous = history.results()
        self._last_finished = history.results(finished=True)
        self._kept = history.results(last_segment_only=True) if rerun else {}
        self._trials_digest = ""
        generations = {(result.stage, result.key): result.generation for result in history.all_results()}
        self.binder = Binder(history.root, plan.settings.name, generations, self.forced if rerun else None)
        # A shared stage takes its unkeyed settings from its first trial, which should be one that is being run.
        for trial in sorted(plan.trials, key=lambda trial: trial.id not in self.selected):
            self._add_trial(trial)
        self._carry(plan.earlier)
        self._is_planned = True
        self.sweep_nodes = {
            name: Node(f"sweep:{name}", spec, {}, [], self._previous.get((None, name)), name in forced)
            for name, spec in plan.trials[0].stages.items()
            if spec.scope == "sweep"
        }

    def all_nodes(self) -> list[Node]:
        return [*self.nodes.values(), *self.sweep_nodes.values()]

    def own_nodes(self) -> list[Node]:
        """Without those that only carried trials have."""
        carried = {trial.id for trial in self.carried}
        return [node for node in self.all_nodes() if node.spec.scope == "sweep" or not carried.issuperset(node.trials)]

    def all_trials(self) -> list[Trial]:
        return [*self.plan.trials, *self.carried]

    def last_receipt(self, node: Node) -> Receipt | None:
        """Of the result that the stage last had in this sweep, or else of one that another sweep made for its key."""
        owners = node.trials if node.spec.scope == "trial" else [None]
        results = [self._last_finished.get((owner, node.spec.name)) for owner in owners]
        if node.binding:
            results += map(node.binding.result.in_generation, range(node.binding.result.generation - 1, 0, -1))
        return next(filter(None, map(self.binder.receipt, filter(None, results))), None)

    def was_made_since_forcing(self, receipt: Receipt) -> bool:
        """Whether this rerun made the result, or one of the unfinished forced reruns that it continues."""
        segments = self.history.segments
        unforced = (s.paths.number for s in reversed(segments) if s.status == "ok" or not s.header.get("forced"))
        return receipt.attempt.sweep == self.history.sweep.name and receipt.attempt.segment > next(unforced, 0)

    def built_on(self, node: Node) -> list[Node]:
        """A sweep stage is told where every completed trial's results are."""
        of_trials = (self.by_trial[trial].values() for trial in node.trials if node.spec.scope == "sweep")
        return list(dict.fromkeys([*node.upstream(), *(other for nodes in of_trials for other in nodes)]))

    def to_run(self) -> list[Node]:
        return [node for node in self.all_nodes() if not node.finished and self.is_selected(node)]

    def is_selected(self, node: Node) -> bool:
        return node.spec.scope == "sweep" or not self.selected.isdisjoint(node.trials)

    def is_pruned(self, node: Node) -> bool:
        return bool(self.pruned) and node.spec.scope == "trial" and all(trial in self.pruned for trial in node.trials)

    def prune(self, verdict: PruningVerdict) -> None:
        self.pruned.update(dict.fromkeys(verdict["trials"], verdict))
        self.selected.difference_update(verdict["trials"])

    def add_trials(self, more: Plan) -> list[Node]:
        """Add trials while the sweep runs. Returns their nodes, new or shared."""
        trials, findings = [*self.plan.trials, *more.trials], self.plan.findings | more.findings
        self.plan = replace(
            self.plan, invocation=more.invocation, settings=more.settings, trials=trials, findings=findings
        )
        ids = {trial.id for trial in more.trials}
        # A round of halving comes back in a rerun, which may be for other trials.
        left_out = {t["id"] for t in self._launched} - set(self.rerun.trials) if self.rerun else set()
        self.selected.update(ids - left_out)
        self.carried = [trial for trial in self.carried if trial.id not in ids]
        self.outdated = [trial for trial in self.outdated if trial not in ids]
        self._index_signatures()
        for trial in more.trials:
            if trial.id not in self.by_trial:
                self._add_trial(trial)
        return list(dict.fromkeys(node for trial in more.trials for node in self.by_trial[trial.id].values()))

    def shared_with(self, trial: Trial) -> dict[str, Node]:
        """The nodes that a trial would join."""
        known: dict[str, Node] = {}
        self._index_signatures()
        for name, spec in trial.stages.items():
            if spec.scope == "trial" and all(need in known for need in spec.needs):
                node = self._by_signature.get(self._signature(spec, {need: known[need] for need in spec.needs}))
                known.update({name: node} if node else {})
        return known

    def duplicate_trials(self) -> tuple[str, str] | None:
        first_with: dict[frozenset[Node], str] = {}
        for trial, nodes in self.by_trial.items():
            if (first := first_with.setdefault(frozenset(nodes.values()), trial)) != trial:
                return first, trial
        return None

    def bind_sweep_stages(self, best: str, trials: list[TrialRow]) -> None:
        """Once the trials have ended, point the sweep stages at the best, and bind those that can be."""
        trial = next(trial for trial in self.all_trials() if trial.id == best)
        completed = [row["id"] for row in trials if row["state"] == "ok"]
        results = [[str(node.bound.result) for node in self.by_trial[trial_id].values()] for trial_id in completed]
        self._trials_digest = digest_of([self.plan.settings.metric, self.plan.settings.goal, best, trials, results])
        known = {**self.by_trial[best], **self.sweep_nodes}
        for name, node in self.sweep_nodes.items():
            node.spec = trial.stages.get(name, node.spec)
            node.needs = {need: known[need] for need in node.spec.needs if need in known}
            node.trials, node.overrides = [best] if node.spec.of_best else completed, trial.amended.get(name, [])
            if all(need.finished for need in node.needs.values()):
                self.bind(node)

    def bind(self, node: Node, kept_if: dict[str, Node] | None = None) -> Binding:
        """Look the node up afresh. `kept_if` holds its trial's stages, for a rerun to compare a result with."""
        needs = Upstream(self._keys(node.needs, node), node.folders())
        kept = None if node.force else self._kept.get(node.place)
        # A sweep's last stages are bound twice, and what the first binding kept must stay kept.
        if node.binding and not (node.finished and node.binding.result == kept):
            kept = None
        others = (kept_if or node.needs) if kept else {}
        # A result from before the stage had `uses` names its needs' results.
        current = {*self._keys(others, node).items(), *self._keys(others, node, by_content=False).items()}
        binding = kept and self.binder.keep(node.spec, needs, kept, current)
        node.binding = binding or self.binder.bind(node.spec, needs, node.previous, force=node.force)
        node.previous, node.force = node.binding.result, False
        return node.binding

    def symbol_path(self, node: Node, kind: str, name: str) -> str:
        """The path that `${out:}`, `${sweep_dir:}` or `${trials:}` stands for."""
        if kind == "out":
            return str(node.needs.get(name, node).bound.folder)
        sweep = self.history.sweep
        return str(sweep.folder if kind == "sweep_dir" else self.history.segments[-1].paths.trials)

    def entry(self, node: Node) -> StageEntry:
        """The node as the journal and the manifest describe it."""
        root, binding = self.history.root, node.binding
        entry: StageEntry = {
            "stage": node.spec.name,
            "scope": node.spec.scope,
            "run_ids": node.trials,
            "state": "pending",
        }
        if not node.finished and self.is_pruned(node):
            entry["state"] = "pruned"
        request = node.spec.resources
        entry["resources"] = {"cpus": request.cpus, "gpus": request.gpus, "memory": request.memory or None}
        if request.gpu_memory:
            entry["resources"]["gpu_memory"] = request.gpu_memory
        if request.nodes > 1:
            entry["resources"]["nodes"] = request.nodes
        if binding is None:
            return entry
        entry |= {"result": str(binding.result), "path": root.relative(binding.folder)}
        if node.spec.metrics != DEFAULT_METRICS:
            entry["metrics"] = root.relative(self._path(node, node.spec.metrics))
        if binding.receipt:
            entry |= finished_entry(root, binding.receipt)
        if binding.finished and (not binding.receipt or binding.receipt.figures_source != filled(node.spec.result)):
            entry |= {"state": "ok", "figures": self._read_result_file(node)}
        return entry

    def _read_result_file(self, node: Node) -> Json | None:
        try:
            return read_result_file(self._path(node, node.spec.result))
        except (OSError, ValueError):
            return None

    def _path(self, node: Node, text: str) -> Path:
        return Path(filled(text, lambda kind, name: self.symbol_path(node, kind, name))).absolute()

    def _keys(self, nodes: dict[str, Node], node: Node, *, by_content: bool = True) -> dict[str, str]:
        keyed = (name for name, need in nodes.items() if need.finished and name not in node.spec.unkeyed_needs)
        keys = {name: str(nodes[name].bound.result) for name in keyed}
        for name, globs in node.spec.uses.items() if by_content else ():
            if name in keys and (receipt := nodes[name].bound.receipt):
                used = {file: record[2] for file, record in receipt.files.items() if matches_any(file, globs)}
                # Globs that match nothing must not make all results of the need look alike.
                keys[name] = f"files:{digest_of(used)}" if used else keys[name]
        reads_trials = node.spec.scope == "sweep" and not node.spec.of_best
        return {**keys, "the trials": self._trials_digest} if reads_trials else keys

    def _carry(self, earlier: list[Trial]) -> None:
        """Keeps the earlier trials whose results hold, with their unfinished seeds, so that no group seems whole."""
        averaged = self.plan.settings.average_over

        def group(trial: Trial) -> str:
            return params_text({name: value for name, value in trial.params.items() if name not in averaged})

        known = {frozenset(nodes.values()) for nodes in self.by_trial.values()} if earlier else set()
        for trial in earlier:
            try:
                self._add_trial(trial)
            except UsageError:
                self._remove_trial(trial)
                continue
            if (nodes := frozenset(self.by_trial[trial.id].values())) in known:
                self._remove_trial(trial)
            else:
                known.add(nodes)
                self.carried.append(trial)
        unfinished = {t.id for t in self.carried if not all(node.finished for node in self.by_trial[t.id].values())}
        groups = {group(trial) for trial in self.all_trials() if trial.id not in unfinished} if unfinished else set()
        for trial in self.carried:
            if trial.id in unfinished and not (averaged and group(trial) in groups and self._is_as_it_was(trial)):
                self.outdated.append(trial.id)
                self._remove_trial(trial)
        self.carried = [trial for trial in self.carried if trial.id in self.by_trial]

    def _is_as_it_was(self, trial: Trial) -> bool:
        bound = {name: node.binding.result for name, node in self.by_trial[trial.id].items() if node.binding}
        return all(self._previous.get((trial.id, name), result) == result for name, result in bound.items())

    def _remove_trial(self, trial: Trial) -> None:
        for node in self.by_trial.pop(trial.id).values():
            node.trials.remove(trial.id)
            if not node.trials:
                del self.nodes[node.id]

    def _add_trial(self, trial: Trial) -> None:
        self.by_trial[trial.id] = {}
        for spec in trial.stages.values():
            if spec.scope == "trial":
                self._add(trial, spec)

    def _index_signatures(self) -> None:
        """Indexes the nodes by signature. That is needed only to add trials, which most sweeps never do."""
        for node in () if self._by_signature else self.nodes.values():
            self._by_signature.setdefault(self._signature(node.spec, node.needs, node.binding), node)

    def _signature(self, spec: StageSpec, needs: dict[str, Node], binding: Binding | None = None) -> str:
        """Equal for equal stages, as a key is, but known before their needs have finished."""
        contents = [item.digest for item in (binding.inputs if binding else self.binder.contents(spec))]
        return digest_of([spec.identity(), contents, {name: needs[name].id for name in spec.keyed_needs()}])

    def _add(self, trial: Trial, spec: StageSpec) -> None:
        ours = self.by_trial[trial.id]
        needs = {name: ours[name] for name in spec.needs}
        # A node's id depends on how far the sweep had come when it was added, so a later trial finds it by signature.
        signature = self._signature(spec, needs) if self._is_planned else ""
        if shared := self._by_signature.get(signature):
            ours[spec.name] = shared
            shared.trials = [*shared.trials, trial.id]
            return
        force = spec.name in self._force and self.rerun is not None and trial.id in self.rerun.trials
        previous = self._previous.get((trial.id, spec.name))
        node = Node("", spec, needs, trial.amended.get(spec.name, []), previous, force, [trial.id])
        if all(need.finished for need in needs.values()):
            node.id = str(self.bind(node, kept_if=ours).result)
        else:
            node.id = f"{spec.name}:{signature or self._signature(spec, needs)}{':forced' * force}"
        ours[spec.name] = self.nodes.setdefault(node.id, replace(node, trials=[]))
        ours[spec.name].trials.append(trial.id)
        if signature:
            self._by_signature.setdefault(signature, ours[spec.name])
