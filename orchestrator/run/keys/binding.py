"""Gives a stage whose needs have finished its key and its generation, and finds its result if it has one."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.errors import UsageError
from orchestrator.plan.stage import StageSpec
from orchestrator.records import Json
from orchestrator.run.keys.inputs import KeyedInput
from orchestrator.store.digests import Digests, digest_of
from orchestrator.store.layout import ResultId, Root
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


class Binder:
    """Reads the root, and never writes to it."""

    def __init__(self, root: Root, sweep: str, generations: Mapping[tuple[str, str], int]) -> None:
        """`generations` are those that this sweep has used, by stage and key."""
        self.root = root
        self.digests = Digests(root.digest_cache)
        self._sweep = sweep
        self._generations = generations
        self._inputs: dict[tuple[str, tuple[str, ...]], KeyedInput] = {}
        self._intact: dict[ResultId, Receipt] = {}

    def bind(
        self, spec: StageSpec, needs: dict[str, str], previous: ResultId | None, *, force: bool = False
    ) -> Binding:
        """`previous` is the result that this trial's stage was last bound to."""
        binding = self._keyed(spec, needs)
        key = binding.result.key
        if spec.from_folder:
            return replace(binding, folder=Path(spec.from_folder).absolute())
        if force:
            fresh = binding.result.in_generation(self._count_generations(binding.result) + 1)
            return replace(self._moved(binding, fresh), why="forced")
        pinned = previous.generation if previous and previous.key == key else self._generations.get((spec.name, key))
        binding = self._first_usable(binding, pinned or self._newest_finished(binding.result))
        return binding if binding.finished or binding.why else replace(binding, why=self._why(binding, previous))

    def keep(
        self, spec: StageSpec, needs: dict[str, str], previous: ResultId, current: dict[str, str]
    ) -> Binding | None:
        """For a rerun: the previous result even if its key is stale, if it is intact and its needs are `current`."""
        receipt = self._intact_receipt(previous)
        if spec.from_folder or receipt is None:
            return None
        if any(current.get(name) != result for name, result in receipt.identity["needs"].items()):
            return None
        binding = self._keyed(spec, needs)
        why = "" if binding.result.key == previous.key else _changes(receipt, binding.identity)
        return replace(self._moved(binding, previous), receipt=receipt, why=why)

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

    def _first_usable(self, binding: Binding, first: int) -> Binding:
        """From this generation on, the first that is intact or that can still be run."""
        for generation in itertools.count(first):
            result = binding.result.in_generation(generation)
            if result in self._intact:
                return replace(self._moved(binding, result), receipt=self._intact[result], why="", resume_from=None)
            verdict = read_verdict(self.root, result)
            if verdict is None:
                break
            if verdict == "fenced":
                resume_from = result if self.root.result_folder(result).exists() else binding.resume_from
                binding = replace(binding, resume_from=resume_from, why="its last attempt was lost")
            elif damage := self._damage(verdict if isinstance(verdict, Receipt) else None):
                binding = replace(binding, resume_from=None, why=damage)
            else:
                return self._first_usable(binding, generation)
        return self._moved(binding, result)

    def _newest_finished(self, result: ResultId) -> int:
        count = self._count_generations(result)
        finished = (n for n in range(count, 0, -1) if self._intact_receipt(result.in_generation(n)))
        return next(finished, max(count - 1, 1))

    def _count_generations(self, result: ResultId) -> int:
        def exists(generation: ResultId) -> bool:
            return any(at(generation).exists() for at in (self.root.result_lock, self.root.receipt))

        return next(n for n in itertools.count() if not exists(result.in_generation(n + 1)))

    def _intact_receipt(self, result: ResultId) -> Receipt | None:
        if result not in self._intact and isinstance(verdict := read_verdict(self.root, result), Receipt):
            self._damage(verdict)
        return self._intact.get(result)

    def _damage(self, receipt: Receipt | None) -> str | None:
        if receipt is None:
            return "its receipt is unreadable"
        damage = first_damage(self.root, receipt, self.digests)
        if damage is None:
            self._intact[receipt.result] = receipt
        return damage

    def _moved(self, binding: Binding, result: ResultId) -> Binding:
        return replace(binding, result=result, folder=self.root.result_folder(result))

    def _why(self, binding: Binding, previous: ResultId | None) -> str:
        if binding.folder.exists():
            return "it has not finished"
        if previous and isinstance(receipt := read_verdict(self.root, previous), Receipt):
            return _changes(receipt, binding.identity)
        return "it has not run"


def _changes(receipt: Receipt, identity: Json) -> str:
    changed = list(receipt.attempt.edited)
    for part, now in identity.items():
        before = receipt.identity.get(part)
        if isinstance(now, dict) and isinstance(before, dict):
            template = {"contents": "{}", "needs": "the result of {}"}.get(part, f"{part}.{{}}")
            changed += [template.format(name) for name in {**before, **now} if before.get(name) != now.get(name)]
        elif now != before:
            changed.append(part)
    return f"{', '.join(dict.fromkeys(changed))} changed" if changed else "it has not run"
