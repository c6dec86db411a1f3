"""Names a sweep's damaged records for those who would otherwise read only its manifest."""

from orchestrator.errors import UsageError
from orchestrator.records import Manifest
from orchestrator.store.history import History
from orchestrator.store.layout import ResultId, Root, SweepPaths


def damage_since(root: Root, sweep: SweepPaths, manifest: Manifest) -> list[str]:
    """A long history is slow to read, so it is read only if a record has been touched since the manifest."""
    records = [path for segment in sweep.segments() for path in (segment.header, segment.journal)]
    for stage in manifest["stages"]:
        if stage["state"] == "ok" and stage["key"]:
            records.append(root.receipt(ResultId(stage["stage"], stage["key"], stage["generation"] or 1)))
    try:
        written = sweep.manifest.stat().st_mtime_ns
        if all(path.stat().st_ctime_ns < written for path in records):
            return []
    except FileNotFoundError:
        pass
    try:
        return History.load(root, sweep.name).damage
    except UsageError as error:
        return [str(error)]
