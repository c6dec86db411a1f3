"""`accept`: keeps the results that a launch would make again because they, or what they read, have changed."""

import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from orchestrator.errors import UsageError, near_match
from orchestrator.formatting import stage_name
from orchestrator.plan.plan import Invocation
from orchestrator.plan.symbols import filled
from orchestrator.run.explanations import could_be_accepted, why_again
from orchestrator.run.keys.binding import identity_changes
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.launch import Launch
from orchestrator.run.rerun import launch_folder
from orchestrator.store.acceptances import accept
from orchestrator.store.history import History
from orchestrator.store.layout import Root
from orchestrator.store.metrics import read_result_file
from orchestrator.store.ranking import matching_ids
from orchestrator.store.receipts import Receipt, matches_any, record_files
from orchestrator.store.trainer_state import SeveralTrainers


def accept_results(root: Root, sweep: str, stage: str, patterns: list[str]) -> Iterator[tuple[bool | None, str]]:
    """For each result that is not up to date, whether it is now kept (None if passed over), and words for it."""
    header = History.load(root, root.launched_sweep(sweep).name).segments[-1].header
    os.chdir(launch_folder(header, root))
    # The files as they are now, as the same launch command would read them.
    with Launch(Invocation(header["recipe"]["sweep"], header["recipe"]["overrides"]), root) as launch:
        if launch.sweep.name != sweep:
            raise UsageError(f"The sweep's file now names it {launch.sweep.name}. Add sweep.name: {sweep} to it.")
        plan = launch.plan(suggest=False)
        launch.lock()
        graph = launch.graph(replace(plan, trials=[*plan.trials, *plan.earlier], earlier=[]))
        names = dict.fromkeys(node.spec.name for node in graph.all_nodes())
        if stage not in names:
            raise UsageError(f"{sweep} has no stage {stage!r}.{near_match(stage, names)}")
        trials = set(matching_ids(list(graph.by_trial), patterns))
        standing = {trial["id"] for trial in (*header["trials"], *header.get("carried", ()))}
        launched = {trial.id for trial in plan.trials}
        for node in graph.all_nodes():
            is_chosen = node.spec.scope == "sweep" or trials.intersection(node.trials)
            if node.spec.name == stage and is_chosen and not node.finished and (earlier := graph.last_receipt(node)):
                name = stage_name(graph.entry(node))
                # It may be older than the change that is being accepted.
                if not patterns and node.spec.scope == "trial" and (launched | standing).isdisjoint(node.trials):
                    if could_be_accepted(node, earlier):
                        yield None, f"{name} is not of the last launch. To keep it too, name it with --trial."
                    continue
                try:
                    yield True, f"Keeping {name}, although {_accept(graph, node, earlier)}."
                except UsageError as error:
                    yield False, f"{name} cannot be kept: {error}"


def _accept(graph: Graph, node: Node, earlier: Receipt) -> str:
    root = graph.history.root
    folder = root.result_folder(earlier.result)
    if node.binding is None:
        waiting = [name for name, need in node.needs.items() if not need.finished] or ["the trials"]
        raise UsageError(f"it follows {', '.join(waiting)}. Accept or run that first.")
    if not folder.is_dir():
        raise UsageError(f"{folder} is gone.")
    if changes := identity_changes(earlier, node.bound.identity, settings_only=True):
        raise UsageError(f"{changes}, so it is another experiment. To use it all the same: from={folder}")

    def fill(kind: str, name: str) -> str:
        return str(folder) if kind == "out" and name not in node.needs else graph.symbol_path(node, kind, name)

    result_file = Path(filled(node.spec.result, fill)).absolute()
    try:
        figures = earlier.figures if (read := read_result_file(result_file)) is None else read
    except SeveralTrainers:
        figures = earlier.figures
    except ValueError as error:
        raise UsageError(f"{result_file} is not a JSON object: {error}.") from None
    why = why_again(graph, node, earlier)
    # Freed files stay on record, or a longer run would grow from a result that has lost its checkpoint.
    disposable = {name: record for name, record in earlier.files.items() if matches_any(name, node.spec.disposable)}
    outside = (Path(name) for name in earlier.files if name.startswith("../"))
    as_now = replace(
        earlier,
        files=disposable | record_files([Path(), *outside], folder),
        outputs=record_files(list(map(Path, earlier.outputs)), Path.cwd()),
        figures=figures,
        figures_source=filled(node.spec.result),
        reads=earlier.reads.as_now(node.folders(), graph.binder.digests),
    )
    accept(root, as_now, why, node.bound.result)
    return why
