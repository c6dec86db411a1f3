"""Tells a launch that what it is about to make lies in a bundle."""

import shlex

from orchestrator.errors import UsageError
from orchestrator.run.keys.graph import Graph
from orchestrator.store.layout import ResultId


def archive_notices(graph: Graph) -> list[str]:
    root, name = graph.history.root, graph.history.sweep.name
    try:
        records = root.read_archives()
    except UsageError as error:
        return [str(error)]
    to_run = graph.to_run()
    wanted = {node.bound.result.in_generation(1) for node in to_run if node.binding and node.bound.why != "forced"}
    is_new, notices = not graph.history.segments, []
    for record in reversed(records):
        bundle = root.folder / record["bundle"]
        held = wanted & {ResultId.parse(result).in_generation(1) for result in record["results"]}
        if is_new and name in record["sweeps"]:
            is_new, fact = False, f"The sweep {name} was archived in {bundle}."
        elif held:
            fact = f"Results of {', '.join(sorted({result.stage for result in held}))} were archived in {bundle}."
        else:
            continue
        wanted -= held
        advice = f" What left this root is made again. To reuse it, launch with --root {shlex.quote(str(bundle))}"
        notices.append(fact + advice * bool(to_run))
    return notices
