"""Finds what a stage with `grows` goes on from: a result in the root, or a shorter stage of its own sweep."""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable
from dataclasses import dataclass

from orchestrator.plan.stage import StageSpec
from orchestrator.records import Json
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.store.digests import digest_of
from orchestrator.store.layout import ResultId
from orchestrator.store.receipts import Receipt, first_changed


@dataclass(frozen=True)
class Length:
    """How far a stage goes, by each name in `grows`."""

    words: dict[str, list[str] | None]

    def value(self, name: str) -> float:
        """Null is the largest. Many scripts take 0 or -1 for "no limit", so those compare with nothing."""
        if (words := self.words[name]) is None:
            return math.inf
        try:
            number = float(words[-1].rpartition("=")[2])
        except ValueError:
            return math.nan
        return number if number > 0 else math.nan

    def rank(self) -> list[float]:
        return [0 if math.isnan(value) else value for value in map(self.value, self.words)]

    def raised_from(self, other: "Length") -> list[str]:
        """The names that are larger here. Empty unless all the rest are equal."""
        names = [name for name in self.words if self.words[name] != other.words[name]]
        return names if all(other.value(name) < self.value(name) for name in names) else []


def split_length(spec: StageSpec, identity: Json, names: Collection[str]) -> tuple[Length, Json]:
    """Of a stage like `spec`: how far it goes by these names, and the rest of its identity."""
    args = identity.get("args", {})
    if isinstance(args, list):  # Positional values are stored without their names.
        keyed = [name for name, value in spec.args.items() if name not in spec.unkeyed and value is not None]
        args = dict(zip(keyed if len(keyed) == len(args) else map(str, range(len(args))), args, strict=True))
    rest = {name: words for name, words in args.items() if name not in names}
    return Length({name: args.get(name) for name in names}), {**identity, "args": rest}


def length_of(spec: StageSpec) -> Length:
    return split_length(spec, spec.identity(), spec.grows)[0]


def why_afresh(spec: StageSpec, shorter: Length) -> str | None:
    """What the stage's check has against growing from that length."""
    return next(filter(None, map(spec.cannot_grow.get, length_of(spec).raised_from(shorter))), None)


class Chains:
    """The stages of a graph that are equal but for how far they go."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._seen = 0
        self._lengths: dict[Node, Length] = {}
        self._families: dict[Node, list[Node]] = {}
        self._by_rest: dict[Hashable, list[Node]] = defaultdict(list)

    def shorter(self, node: Node) -> list[tuple[Node, Length]]:
        """The nearest first, with those that its check does not let it grow from."""
        others = [(other, self._lengths[other]) for other in self._family(node)]
        found = [(other, length) for other, length in others if self._lengths[node].raised_from(length)]
        return sorted(found, key=lambda item: item[1].rank(), reverse=True)

    def before(self, node: Node) -> list[Node]:
        """Those that it can grow from, the nearest first."""
        return [other for other, _ in self.shorter(node) if self._grows_from(node, other)]

    def after(self, node: Node) -> list[Node]:
        return [other for other in self._family(node) if self._grows_from(other, node)]

    def first(self, node: Node) -> Node:
        """The shortest of its chain, which may be itself."""
        return [node, *self.before(node)][-1]

    def _grows_from(self, node: Node, other: Node) -> bool:
        raised = self._lengths[node].raised_from(self._lengths[other])
        return bool(raised) and node.spec.cannot_grow.keys().isdisjoint(raised)

    def _family(self, node: Node) -> list[Node]:
        if node.spec.grows and self._seen != len(self._graph.nodes):
            self._seen = len(self._graph.nodes)
            for new in self._graph.nodes.values():
                if new.spec.grows and not new.spec.from_folder and new not in self._families:
                    self._enter(new)
        return self._families.get(node, [])

    def _enter(self, node: Node) -> None:
        spec = node.spec
        self._lengths[node], rest = split_length(spec, spec.identity(), spec.grows)
        needs = tuple(node.needs[name] for name in spec.keyed_needs())
        self._families[node] = self._by_rest[digest_of([rest, sorted(spec.read_paths())]), spec.grows, needs]
        self._families[node].append(node)


def shorter_results(graph: Graph, node: Node) -> list[tuple[Receipt, Length]]:
    """The up-to-date results that are equal but for a smaller length, the nearest first."""
    spec, binder = node.spec, graph.binder
    if not spec.grows or node.binding is None:
        return []
    ours, rest = split_length(spec, node.binding.identity, spec.grows)
    paths = binder.root.receipts_folder.glob(f"{spec.name}-{'[0-9a-f]' * 16}*.json")
    found = []
    for receipt in filter(None, (binder.receipt(ResultId.parse(path.stem)) for path in paths)):
        length, others = split_length(spec, receipt.identity, spec.grows)
        if others == rest and ours.raised_from(length) and not receipt.attempt.edited:
            found.append((receipt, length))
    found.sort(key=lambda item: (item[1].rank(), item[0].result.generation), reverse=True)
    return [(receipt, length) for receipt, length in found if not binder.why_unusable(spec, receipt, node.folders())]


def what_it_lacks(graph: Graph, receipt: Receipt) -> str | None:
    """A result stands without its disposable files, but they are what a longer run goes on from."""
    return first_changed(graph.history.root.result_folder(receipt.result), receipt.files, graph.binder.digests)


def has_begun(node: Node) -> bool:
    """An earlier attempt has left it a folder to resume from."""
    return node.binding is not None and bool(node.binding.resume_from or node.binding.folder.exists())


def result_to_grow(graph: Graph, node: Node) -> Receipt | None:
    """The result of which the node's folder starts as a copy. A forced stage takes only what was forced with it."""
    if not node.spec.grows or has_begun(node):
        return None
    for receipt, length in shorter_results(graph, node):
        is_wanted = node.spec.name not in graph.forced or graph.was_made_since_forcing(receipt)
        if is_wanted and not why_afresh(node.spec, length) and not what_it_lacks(graph, receipt):
            return receipt
    return None
