"""Makes sure that the results which a command builds on are whole before it runs, and the same afterwards."""

from fnmatch import fnmatchcase
from pathlib import Path

from orchestrator.run.guard.command import Command
from orchestrator.run.guard.diagnosis import Diagnosis
from orchestrator.store.digests import Digests, files_under
from orchestrator.store.receipts import Receipt, first_changed, folder_damage, glob_forms, note_strays

# Libraries leave these beside what they only read. Datasets writes a `map`'s cache under a temporary name first.
_CACHE_NAMES = ("__pycache__", ".cache", "*.lock", "cache-*.arrow", "tmp" + "[a-z0-9_]" * 8, ".nfs*", ".*.sw?")
_BEFORE = "Something else has changed a needed stage's files. A rerun makes them again, unless you `accept` them."
_AFTER = (
    "A stage may not change what it needs, since other trials use it too. Let the command write to its own ${out:}. "
    "If you made the change yourself, `accept` that stage and rerun."
)


def protection_of_results(command: Command) -> dict[str, str]:
    """The variables by which the tracer refuses a Python process's write before it happens."""
    root = command.root
    forms = {(receipt.result.stage, form) for receipt, globs in command.upstream for form in glob_forms(globs)}
    # The tracer ends each name with a slash, so that `checkpoints/*` also covers the folder.
    disposable = (f"{stage}-*/{form}{end}" for stage, form in sorted(forms) for end in ("", "/*"))
    return {
        "ORCHESTRATOR_RESULTS": f"{root.results_folder.resolve()}\n{root.receipts_folder}\n{command.result}",
        "ORCHESTRATOR_DISPOSABLE": "\n".join(disposable),
        "ORCHESTRATOR_CACHE_NAMES": "\n".join(_CACHE_NAMES),
    }


class UpstreamWatch:
    def __init__(self, command: Command, digests: Digests) -> None:
        self._command = command
        self._digests = digests
        self._unrecorded = [self._unrecorded_files(receipt) for receipt, _ in command.upstream]

    def before(self) -> Diagnosis | None:
        damage = self._damage()
        return Diagnosis("missing_output", f"{damage} since the stage that made it ended.", _BEFORE) if damage else None

    def after(self) -> Diagnosis | None:
        for (receipt, _), before in zip(self._command.upstream, self._unrecorded, strict=True):
            if strays := [name for name, at in self._unrecorded_files(receipt).items() if before.get(name) != at]:
                note_strays(self._command.root, receipt.result, strays)
        damage = self._damage()
        return Diagnosis("missing_output", f"While it ran, {damage}.", _AFTER) if damage else None

    def _damage(self) -> str | None:
        command = self._command
        for receipt, disposable in command.upstream:
            if damage := folder_damage(command.root, receipt, self._digests, disposable):
                return f"in {receipt.result}, {damage}"
        return first_changed(command.cwd, command.needed_outputs, self._digests)

    def _unrecorded_files(self, receipt: Receipt) -> dict[str, int]:
        folder, found = self._folder(receipt), {}
        try:
            for file in files_under(folder):
                name = file.relative_to(folder)
                if str(name) not in receipt.files and not _is_cache(name):
                    found[str(name)] = file.stat().st_mtime_ns
        except FileNotFoundError:  # Another command's temporary file.
            return self._unrecorded_files(receipt)
        return found

    def _folder(self, receipt: Receipt) -> Path:
        return self._command.root.result_folder(receipt.result)


def _is_cache(name: Path) -> bool:
    return any(fnmatchcase(part, cache) for part in name.parts for cache in _CACHE_NAMES)
