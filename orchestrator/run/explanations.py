"""What a launch says of its results: why finished work runs again, and what it keeps in spite of a change."""

import functools
import time
from collections import defaultdict
from collections.abc import Iterator

from orchestrator.formatting import OUT_OF_DATE, counted, duration
from orchestrator.program import PROGRAM
from orchestrator.run.keys.binding import identity_changes
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.keys.growing import Chains, has_begun, result_to_grow, shorter_results, what_it_lacks, why_afresh
from orchestrator.store.layout import ResultId
from orchestrator.store.libraries import changed_versions
from orchestrator.store.ranking import stages_by_trial, trial_state
from orchestrator.store.receipts import Receipt

_MOST_LIBRARIES = 8
_KNOCK_ON = "runs again if what it follows does"


def explanations(graph: Graph) -> list[str]:
    chains = Chains(graph)
    lines = [
        *_other_trials(graph),
        *_repeated(graph),
        *_not_growing(graph, chains),
        *_unfinished_successors(graph),
        *_accepted(graph),
        *_upgraded(graph),
    ]
    return list(dict.fromkeys(lines))


def why_again(graph: Graph, node: Node, earlier: Receipt) -> str:
    """Why a bound stage does not use the result that it had."""
    binding = node.bound
    if binding.why == "forced":
        return "forced"
    reasons = [identity_changes(earlier, binding.identity)] if earlier.result.key != binding.result.key else []
    reasons += [graph.binder.why_unusable(node.spec, earlier, node.folders())]
    return "; ".join(filter(None, reasons)) or binding.why


def growth_words(graph: Graph, chains: Chains, node: Node) -> str | None:
    """What an unfinished stage grows from, or why it does not although there is something shorter."""
    if origin := _origin(graph, chains, node):
        return f"grows from {origin}."
    why = _why_not_growing(graph, chains, node)
    return why and f"trains afresh: {why}"


def _origin(graph: Graph, chains: Chains, node: Node) -> str | None:
    if not node.spec.grows or has_begun(node):
        return None
    nearest = next((other for other in chains.before(node) if other.finished or graph.is_selected(other)), None)
    if nearest and not nearest.finished:
        return f"{nearest.spec.name}{_whose([nearest])}"
    return str(receipt.result) if (receipt := result_to_grow(graph, node)) else None


def _why_not_growing(graph: Graph, chains: Chains, node: Node) -> str | None:
    if not node.spec.grows or has_begun(node):
        return None
    results = shorter_results(graph, node)
    reasons = [why_afresh(node.spec, length) for _, length in (*results, *chains.shorter(node))]
    reasons += [f"in the shorter {r.result}, {lack}." for r, _ in results if (lack := what_it_lacks(graph, r))]
    return next(filter(None, reasons), None)


def _not_growing(graph: Graph, chains: Chains) -> Iterator[str]:
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in graph.to_run():
        if (why := _why_not_growing(graph, chains, node)) and not _origin(graph, chains, node):
            groups[node.spec.name, why].append(node)
    for (stage, why), nodes in groups.items():
        yield f"{stage}{_whose(nodes)} trains afresh: {why}"


def overtaken_by_edits(graph: Graph) -> Iterator[str]:
    """For when the trials have ended: the results whose files have been edited since they were made or reused."""
    is_edited = functools.cache(lambda item: item.if_unchanged() is None)
    groups: dict[tuple[str, str], list[Node]] = defaultdict(list)
    for node in graph.nodes.values():
        if not (node.finished and (receipt := node.bound.receipt)):
            continue
        if graph.rerun and node.bound.why:
            # What a rerun's overrides change is meant to differ, and the summary says where.
            if graph.rerun.is_continuing or not graph.plan.invocation.amendments or _read_older(graph, node, receipt):
                groups[node.spec.name, node.bound.why].append(node)
        else:
            changes = [f"{item.pattern} has changed" for item in node.bound.inputs if is_edited(item)]
            changes += filter(None, [receipt.reads.changes(node.folders(), graph.binder.digests)])
            if changes:
                groups[node.spec.name, ", ".join(changes)].append(node)
    for (stage, why), nodes in groups.items():
        yield (
            f"Warning: {stage}{_whose(nodes)} {OUT_OF_DATE}: {why}. The ranking has it all the same, so "
            "it may compare the old with the new. Launch again to make it anew."
        )


def _read_older(graph: Graph, node: Node, receipt: Receipt) -> bool:
    """Whether a result that a rerun keeps was made from a file that has changed since."""
    then, now = (identity.get("contents", {}) for identity in (receipt.identity, node.bound.identity))
    is_edited = any(then[name] != now[name] for name in then.keys() & now.keys())
    return is_edited or bool(receipt.reads.changes(node.folders(), graph.binder.digests))


def _other_trials(graph: Graph) -> Iterator[str]:
    if graph.carried:
        yield f"The ranking also has {counted(len(graph.carried), 'trial')} of earlier launches."
    if graph.rerun or not graph.history.segments:
        return
    last = graph.history.segments[-1]
    completed = {
        trial for trial, stages in stages_by_trial(last.stages.values()).items() if trial_state(stages) == "ok"
    }
    if outdated := [trial for trial in graph.outdated if trial in completed]:
        more = f" and {len(outdated) - 1} more" if outdated[1:] else ""
        yield (
            f"Earlier results of {outdated[0]}{more} do not hold under the present config and files, so the ranking "
            "leaves them out. They are kept."
        )


def _repeats(graph: Graph) -> dict[tuple[str, str], list[tuple[Node, Receipt]]]:
    """The stages to run that had a result, each with it, by their name and why."""
    groups: dict[tuple[str, str], list[tuple[Node, Receipt]]] = defaultdict(list)
    for node in graph.to_run():
        if earlier := graph.last_receipt(node):
            if (shorter := result_to_grow(graph, node)) and shorter.result == earlier.result:
                continue
            why = f"runs again: {why_again(graph, node, earlier)}" if node.binding else _follows(node)
            groups[node.spec.name, why].append((node, earlier))
    return groups


def _repeat_sentence(stage: str, why: str, members: list[tuple[Node, Receipt]]) -> str:
    times = {receipt.result: receipt.attempt.elapsed_seconds or 0 for _, receipt in members}
    took = duration(sum(times.values())) + " in all" * (len(times) > 1)
    return f"{stage}{_whose([node for node, _ in members])} {why}. Last time it took {took}."


def knock_on_notices(graph: Graph) -> list[str]:
    groups = _repeats(graph).items()
    return [_repeat_sentence(stage, why, members) for (stage, why), members in groups if why.startswith(_KNOCK_ON)]


def _repeated(graph: Graph) -> Iterator[str]:
    groups = _repeats(graph)
    yield from (_repeat_sentence(*group, members) for group, members in groups.items())
    if keepable := [name for (name, _), members in groups.items() if could_be_accepted(*members[0])]:
        sweep = graph.history.sweep.name
        yield f"To keep a result as it is, stop the launch and run: {PROGRAM} accept {sweep} {keepable[0]}"


def could_be_accepted(node: Node, earlier: Receipt) -> bool:
    if node.binding is None or node.spec.scope == "sweep" or node.bound.why in ("forced", "its folder is gone"):
        return False
    return not identity_changes(earlier, node.bound.identity, settings_only=True)


def _follows(node: Node) -> str:
    waiting = [name for name, need in node.needs.items() if not need.finished]
    if waiting and set(waiting) <= node.spec.uses.keys():
        return f"runs again only if what it uses of {', '.join(waiting)} comes out different"
    return f"{_KNOCK_ON}: {', '.join(waiting) or 'the trials'}"


def _whose(nodes: list[Node]) -> str:
    trials = list({trial: None for node in nodes if node.spec.scope == "trial" for trial in node.trials})
    return "" if trials in ([], ["default"]) else f" [{trials[0]}{f' +{len(trials) - 1}' * (len(trials) > 1)}]"


def _unfinished_successors(graph: Graph) -> Iterator[str]:
    last_bound = graph.history.results()
    for node in graph.own_nodes():
        if not node.finished or not (later := last_bound.get(node.place)):
            continue
        is_accepted = node.bound.receipt and node.bound.receipt.accepted
        if _supersedes(later, node.bound.result) and not (is_accepted or graph.binder.receipt(later)):
            name = node.spec.name
            yield (
                f"A new run of {name} did not finish, so its earlier result stands. "
                f"To replace it: {PROGRAM} rerun {graph.history.sweep.name} --force {name}"
            )


def _supersedes(later: ResultId, result: ResultId) -> bool:
    return later.key == result.key and later.generation > result.generation


def _accepted(graph: Graph) -> Iterator[str]:
    for node in graph.own_nodes():
        for record in node.bound.receipt.accepted if node.finished and node.bound.receipt else ():
            day = time.strftime("%Y-%m-%d", time.localtime(record["at"]))
            yield f"Keeping {node.spec.name} as it was accepted on {day}, although {record['why']}."


def _upgraded(graph: Graph) -> Iterator[str]:
    receipts = (node.bound.receipt for node in graph.all_nodes() if node.finished)
    if changed := changed_versions(receipt.reads.libraries for receipt in receipts if receipt):
        named = [f"{name} {old} (now {new})" for name, old, new in changed[:_MOST_LIBRARIES]]
        named += [counted(len(changed) - _MOST_LIBRARIES, "other")] * (len(changed) > _MOST_LIBRARIES)
        yield f"Reused results were made with {', '.join(named)}. That reruns nothing; `rerun --force STAGE` does."
