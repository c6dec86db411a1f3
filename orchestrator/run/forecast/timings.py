"""The times that the root's results took, filed by what decides them."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from orchestrator.errors import UsageError
from orchestrator.plan.stage import StageSpec
from orchestrator.run.forecast.likeness import Traits, lineage, traits_of
from orchestrator.run.forecast.work import WorkFile, read_work
from orchestrator.run.keys.binding import Binder
from orchestrator.store.digests import digest_of
from orchestrator.store.layout import ResultId
from orchestrator.store.receipts import Receipt, matches_any

_MOST_RESULTS = 500
"""Of each stage, the newest."""


@dataclass(frozen=True)
class Timing:
    receipt: Receipt
    work: WorkFile | None
    traits: Traits
    had_too_little: bool
    """A budget had shortened what it worked on."""


class Timings:
    def __init__(self, binder: Binder, specs: Mapping[str, StageSpec]) -> None:
        """`specs` has a stage of each name, by which the results of that name are read."""
        self.complaints: dict[str, str] = {}
        """By stage, of a work file that cannot be used."""
        self._binder, self._specs = binder, specs
        self._paths: dict[str, list[Path]] = defaultdict(list)
        for path in binder.root.receipts_folder.glob(f"*-{'[0-9a-f]' * 16}*.json"):
            self._paths[path.name.rpartition("-")[0]].append(path)
        self._newest: dict[str, list[Receipt]] = {}
        self._work: dict[ResultId, WorkFile | None] = {}
        self._caps: dict[str, frozenset[str]] = {}
        self._timings: dict[ResultId, Timing] = {}
        self._filed: dict[str, dict[str, list[Timing]]] = {}
        self._makers: dict[tuple[str, tuple[str, ...]], dict[str, Receipt]] = {}

    def has_any(self, stage: str) -> bool:
        return stage in self._paths

    def like(self, spec: StageSpec, traits: Traits) -> list[Timing]:
        """The newest first."""
        if spec.name not in self._filed:
            self._filed[spec.name] = defaultdict(list)
            for timing in map(self._timing, self._receipts(spec.name)):
                self._filed[spec.name][digest_of(self.on_hardware(timing))].append(timing)
        return self._filed[spec.name].get(digest_of(with_gpus(traits, spec.resources.gpus, spec.resources.nodes)), [])

    def newest(self, stage: str) -> Timing | None:
        return next(map(self._timing, self._receipts(stage)), None)

    def on_hardware(self, timing: Timing) -> Traits:
        attempt = timing.receipt.attempt
        return with_gpus(timing.traits, attempt.gpu_share or len(attempt.gpus), attempt.nodes)

    def caps(self, stage: str) -> frozenset[str]:
        """The settings that, by the stage's own word, only cut it short."""
        if stage not in self._caps:
            files = filter(None, map(self._work_of, self._receipts(stage)))
            self._caps[stage] = frozenset(name for file in files for name in file.caps)
        return self._caps[stage]

    def _receipts(self, stage: str) -> list[Receipt]:
        if stage not in self._newest:
            paths = sorted(self._paths.get(stage, ()), key=_changed_at, reverse=True)[:_MOST_RESULTS]
            found = filter(None, (self._receipt(path.stem) for path in paths))
            self._newest[stage] = [receipt for receipt in found if receipt.attempt.elapsed_seconds is not None]
        return self._newest[stage]

    def _receipt(self, name: str) -> Receipt | None:
        """A result that cannot be read is no reason to refuse a plan that does not need it."""
        with contextlib.suppress(ValueError, OSError, UsageError):
            return self._binder.receipt(ResultId.parse(name))
        return None

    def _work_of(self, receipt: Receipt) -> WorkFile | None:
        if (result := receipt.result) not in self._work:
            self._work[result] = None
            try:
                self._work[result] = read_work(self._binder.root, result)
            except (ValueError, OSError, UsageError) as error:
                path = self._binder.root.note(result, "work.json")
                self.complaints.setdefault(result.stage, f"{path} is not used: {_in_short(error)}.")
        return self._work[result]

    def _timing(self, receipt: Receipt) -> Timing:
        if (result := receipt.result) not in self._timings:
            spec, needs, had_too_little = self._specs[result.stage], {}, False
            for name, key in receipt.identity.get("needs", {}).items():
                if name in self._specs and (maker := self._maker(spec, name, key)):
                    need = self._timing(maker)
                    needs[name] = lineage(self._specs[name], need.traits)
                    had_too_little |= bool(need.work and need.work.shortened)
                elif name != "the trials":
                    needs[name] = key
            traits = traits_of(spec, receipt.identity, self.caps(spec.name), needs)
            self._timings[result] = Timing(receipt, self._work_of(receipt), traits, had_too_little)
        return self._timings[result]

    def _maker(self, spec: StageSpec, need: str, key: str) -> Receipt | None:
        """A stage with `uses` recorded only the digest of those files."""
        if not key.startswith("files:"):
            return self._receipt(key)
        if (need, globs := spec.uses.get(need, ())) not in self._makers:
            makers = self._makers[need, globs] = {}
            for receipt in self._receipts(need):
                used = {file: record[2] for file, record in receipt.files.items() if matches_any(file, globs)}
                makers.setdefault(f"files:{digest_of(used)}", receipt)
        return self._makers[need, globs].get(key)


def with_gpus(traits: Traits, gpus: float, nodes: int) -> Traits:
    return traits | {"the number of GPUs": math.ceil(gpus), "the number of nodes": nodes}


def _changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


def _in_short(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error).rstrip(".")
    first = error.errors()[0]
    return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
