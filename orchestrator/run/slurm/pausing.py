"""Records a sweep that stops only until its job's next run."""

from typing import Unpack

from orchestrator.records import Manifest, StageEntry
from orchestrator.run.keys.graph import Graph, Node
from orchestrator.run.recording.recorder import Observer, Recorder, Transition


class PausingRecorder(Recorder):
    """While `is_pausing`, a stage that the driver cancels is pending again."""

    def __init__(self, graph: Graph, observer: Observer) -> None:
        super().__init__(graph, observer)
        self.paused: list[Node] = []
        self.is_pausing = False

    def update(self, node: Node, transition: Transition | None = None, **entry: Unpack[StageEntry]) -> None:
        if self.is_pausing and entry.get("state") == "cancelled":
            self.paused.append(node)
            entry["state"] = "pending"
            transition = "stopped" if self.segment.stages[node.id].get("log") else None
        super().update(node, transition, **entry)

    def cancel_after_all(self) -> None:
        self.is_pausing = False
        while self.paused:
            self.update(self.paused.pop(), state="cancelled")

    def leave_queued(self) -> Manifest:
        """The segment stays unfinished, and nobody is told that the sweep has ended."""
        self.segment.status = "queued"
        manifest = self.refresh(dict, now=True)
        assert manifest is not None
        self.update_catalog(manifest)
        return manifest
