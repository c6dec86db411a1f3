"""Gives a stage whose needs have finished its key and its generation, and finds its result if it has one."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.plan.stage import StageSpec
from orchestrator.records import Json
from orchestrator.run.keys.inputs import KeyedInput
from orchestrator.store.acceptances import accepted_for
from orchestrator.store.digests import Digests, digest_of
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.reads import read_unfinished
from orchestrator.store.receipts import Receipt, first_damage, read_verdict


@dataclass(frozen=True)
class Binding:
    """A stage's place in the root, and its result if it has one."""

    result: ResultId
    folder: Path
    identity: Json
    inputs: tuple[KeyedInput, ...]
    receipt: Receipt | None = None
    why: str = ""
    """Why it must run or, for a result that a rerun keeps, what has changed since."""
    resume_from: ResultId | None = None
    """A fenced generation, whose files the next attempt starts from."""

    @property
    def finished(self) -> bool:
        return self.receipt is not None or "from" in self.identity


@dataclass(frozen=True)
class Upstream:
    """What a stage's finished needs give it."""

    keys: dict[str, str]
    """Each one's result, or the digest of the files that the stage `uses` of it."""
    folders: dict[str, Path]


class Binder:
    """Reads the root, and never writes to it."""

    def __init__(
        self, root: Root, sweep: str, generations: Mapping[tuple[str, str], int], forced: Collection[str] | None = None
    ) -> None:
        """`generations` are those that this sweep has used, by stage and key. Only a rerun has `forced`."""
        self.root = root
        self.digests = Digests(root.digest_cache)
        self._sweep = sweep
        self._generations = generations
        self._forced = forced
        self._inputs: dict[tuple[str, tuple[str, ...]], KeyedInput] = {}
        self._receipts: dict[ResultId, Receipt] = {}
        self._intact: set[tuple[ResultId, tuple[str, ...]]] = set()

    def bind(self, spec: StageSpec, needs: Upstream, previous: ResultId | None, *, force: bool = False) -> Binding:
        """`previous` is the result that this trial's stage was last bound to."""
        binding = self._keyed(spec, needs.keys)
        key = binding.result.key
        if spec.from_folder:
            return replace(binding, folder=Path(spec.from_folder).absolute())
        if force:
            fresh = binding.result.in_generation(self._count_generations(binding.result) + 1)
            return replace(self._moved(binding, fresh), why="forced")
        pinned = previous.generation if previous and previous.key == key else self._generations.get((spec.name, key))
        first = pinned or self._newest_usable(spec, binding.result, needs.folders)
        # A generation that was to go on from a lost attempt may never have started.
        while first > 1 and spec.name not in (self._forced or ()) and self._awaits_copy(binding.result, first):
            first -= 1
        binding = self._first_usable(spec, binding, first, needs.folders)
        if binding.finished:
            return binding
        if spec.name not in (self._forced or ()) and (standing := self._standing(spec, binding.result, needs.folders)):
            return self._finished(binding, standing)
        return binding if binding.why else replace(binding, why=self._why(binding, previous))

    def keep(
        self, spec: StageSpec, needs: Upstream, previous: ResultId, current: Collection[tuple[str, str]]
    ) -> Binding | None:
        """For a rerun: the previous result even if it is stale, if it is intact and its needs are among `current`."""
        receipt = self.receipt(previous)
        if spec.from_folder or receipt is None or self._damage(spec, receipt):
            return None
        binding = self._keyed(spec, needs.keys)
        is_accepted = accepted_for(self.root, binding.result) == previous
        if not is_accepted and any(need not in current for need in receipt.identity["needs"].items()):
            return None
        is_current = is_accepted or binding.result.key == previous.key
        changes = [None if is_current else identity_changes(receipt, binding.identity)]
        changes += [receipt.reads.changes(needs.folders, self.digests)]
        return replace(self._finished(binding, receipt), why=", ".join(filter(None, changes)))

    def receipt(self, result: ResultId) -> Receipt | None:
        if result not in self._receipts and isinstance(verdict := read_verdict(self.root, result), Receipt):
            self._receipts[result] = verdict
        return self._receipts.get(result)

    def why_unusable(self, spec: StageSpec, receipt: Receipt, folders: Mapping[str, Path]) -> str | None:
        return self._damage(spec, receipt) or receipt.reads.changes(folders, self.digests)

    def forget_contents(self) -> None:
        self._inputs.clear()

    def contents(self, spec: StageSpec) -> tuple[KeyedInput, ...]:
        return tuple(self._read(path, spec) for path in sorted(set(spec.read_paths())))

    def _keyed(self, spec: StageSpec, needs: dict[str, str]) -> Binding:
        inputs = self.contents(spec)
        identity = {**spec.identity(), "needs": needs}
        if {("sweep_dir", ""), ("trials", "")} & spec.symbols():
            identity["sweep"] = self._sweep
        result = ResultId(spec.name, digest_of({**identity, "contents": [item.digest for item in inputs]}))
        identity["contents"] = {item.pattern: item.digest for item in inputs}
        return Binding(result, self.root.result_folder(result), identity, inputs)

    def _read(self, path: str, spec: StageSpec) -> KeyedInput:
        if (path, spec.written_by_stages) not in self._inputs:
            excluded = {Path(output).resolve() for output in spec.written_by_stages}
            # An input may be a folder inside the root, but one around the root does not include it.
            if not Path(path).resolve().is_relative_to(self.root.folder):
                excluded.add(self.root.folder)
            try:
                self._inputs[path, spec.written_by_stages] = KeyedInput.read(path, frozenset(excluded), self.digests)
            except OSError as error:
                raise UsageError(f"stages.{spec.name}: cannot read {error.filename}: {error.strerror}.") from None
        return self._inputs[path, spec.written_by_stages]

    def _first_usable(self, spec: StageSpec, binding: Binding, first: int, folders: Mapping[str, Path]) -> Binding:
        """From this generation on, the first that is up to date or that can still be run."""
        for generation in itertools.count(first):
            result = binding.result.in_generation(generation)
            verdict = self._receipts.get(result) or read_verdict(self.root, result)
            if isinstance(verdict, Receipt):
                if not (why := self.why_unusable(spec, self._receipts.setdefault(result, verdict), folders)):
                    return self._finished(binding, verdict)
                binding = replace(binding, resume_from=None, why=why)
            elif verdict == "unreadable":
                binding = replace(binding, resume_from=None, why="its receipt is unreadable")
            elif changes := self._changed_since_its_attempts(result, folders):
                binding = replace(binding, resume_from=None, why=f"{changes}, so it starts afresh")
            elif verdict == "fenced":
                resume_from = result if self.root.result_folder(result).exists() else binding.resume_from
                binding = replace(binding, resume_from=resume_from, why="its last attempt was lost")
            else:
                break
        return self._moved(binding, result)

    def _awaits_copy(self, key: ResultId, generation: int) -> bool:
        own, before = key.in_generation(generation), key.in_generation(generation - 1)
        if self.root.result_folder(own).exists() or isinstance(read_verdict(self.root, own), Receipt):
            return False
        return read_verdict(self.root, before) == "fenced"

    def _changed_since_its_attempts(self, result: ResultId, folders: Mapping[str, Path]) -> str | None:
        """A launch does not resume from what was made of other files. A rerun does, to get past a bug."""
        if self._forced is not None or not self.root.result_folder(result).exists():
            return None
        return read_unfinished(self.root, result).changes(folders, self.digests)

    def _standing(self, spec: StageSpec, key: ResultId, folders: Mapping[str, Path]) -> Receipt | None:
        """The newest result of the present files, which no finished one has replaced, or else an accepted one."""
        receipts = (self.receipt(key.in_generation(n)) for n in range(self._count_generations(key), 0, -1))
        newest = next((r for r in receipts if r and not r.reads.changes(folders, self.digests)), None)
        accepted = self.receipt(other) if (other := accepted_for(self.root, key)) else None
        return next((r for r in (newest, accepted) if r and not self.why_unusable(spec, r, folders)), None)

    def _newest_usable(self, spec: StageSpec, result: ResultId, folders: Mapping[str, Path]) -> int:
        count = self._count_generations(result)
        receipts = (self.receipt(result.in_generation(n)) for n in range(count, 0, -1))
        usable = (r.result.generation for r in receipts if r and not self.why_unusable(spec, r, folders))
        return next(usable, max(count - 1, 1))

    def _count_generations(self, result: ResultId) -> int:
        def exists(generation: ResultId) -> bool:
            return any(at(generation).exists() for at in (self.root.result_lock, self.root.receipt))

        return next(n for n in itertools.count() if not exists(result.in_generation(n + 1)))

    def _damage(self, spec: StageSpec, receipt: Receipt) -> str | None:
        if (receipt.result, spec.disposable) in self._intact:
            return None
        damage = first_damage(self.root, receipt, self.digests, spec.disposable)
        if damage is None:
            self._intact.add((receipt.result, spec.disposable))
        return damage

    def _finished(self, binding: Binding, receipt: Receipt) -> Binding:
        return replace(self._moved(binding, receipt.result), receipt=receipt, why="", resume_from=None)

    def _moved(self, binding: Binding, result: ResultId) -> Binding:
        return replace(binding, result=result, folder=self.root.result_folder(result))

    def _why(self, binding: Binding, previous: ResultId | None) -> str:
        if binding.folder.exists():
            return "it has not finished"
        receipt = self.receipt(previous) if previous else None
        return (receipt and identity_changes(receipt, binding.identity)) or "it has not run"


def identity_changes(receipt: Receipt, identity: Json, *, settings_only: bool = False) -> str | None:
    """`settings_only` leaves out what the stage reads: its scripts, its inputs and its needs."""
    changed = [] if settings_only else list(receipt.attempt.edited)
    for part, now in identity.items():
        before = receipt.identity.get(part)
        if settings_only and part in ("contents", "needs"):
            continue
        if isinstance(now, dict) and isinstance(before, dict):
            template = {"contents": "{}", "needs": "the result of {}"}.get(part, f"{part}.{{}}")
            changed += [template.format(name) for name in {**before, **now} if before.get(name) != now.get(name)]
        elif now != before:
            changed.append(part)
    return f"{', '.join(dict.fromkeys(changed))} changed" if changed else None
