"""Finds out which files and libraries a command used, from its arguments and from the tracer's notes."""

import contextlib
import functools
import os
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from orchestrator.run.guard.command import Command
from orchestrator.store.digests import Digests, matching_files
from orchestrator.store.libraries import versions_of
from orchestrator.store.parts import other_parts_traces, traces_folder
from orchestrator.store.reads import EDITED, Reads, in_need, read_unfinished, write_unfinished

_TRACER = str(Path(__file__).with_name("tracer"))
_CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TORCHINDUCTOR_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "XDG_CACHE_HOME",
    "PYTHONPYCACHEPREFIX",
    "TMPDIR",
)
_NOT_THE_PROJECTS = ("__pycache__", ".git", ".cache", ".triton", "site-packages", "dist-packages")
_MARKS_OF_OTHERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
_MOST_READ_BACK = 20
_Stamp = tuple[int, int]


class Trace:
    """Of all parts of all attempts in one folder, since a later one builds on what an earlier one read."""

    def __init__(self, command: Command) -> None:
        self._command = command
        self._file = command.trace
        self._named: dict[Path, _Stamp] = {}
        self._left_out: set[Path] = set()
        self._unkeyed = set(self._paths(command.unkeyed_paths))
        self._links = _links_out_of(command.cwd)
        self._folder_name = functools.cache(self._name_folder)

    def inherit(self) -> None:
        """Call it before the command's folder is made."""
        command, root = self._command, self._command.root
        if command.folder.exists():
            return
        self.forget()
        if command.resume_from:
            for kind in ("trace", "reads.json"):
                with contextlib.suppress(FileNotFoundError):
                    shutil.copyfile(root.note(command.resume_from, kind), root.note(command.result, kind))
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(traces_folder(root, command.resume_from), traces_folder(root, command.result))
        elif command.grows_from:
            write_unfinished(root, command.result, command.grows_from.reads)

    def begin(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Returns the variables that make the command's Python processes take notes."""
        command = self._command
        self._file.parent.mkdir(parents=True, exist_ok=True)
        self._named = {path: stamp for path in self._paths(command.named_paths) if (stamp := _stamp(path))}
        with self._file.open("ab", buffering=0) as file:
            # By the clock of the files, which on a network is not this machine's.
            os.utime(file.fileno())
            file.write(f"\0start 0 {os.fstat(file.fileno()).st_mtime_ns} /\0".encode())
            for path, (size, changed_at) in self._named.items() if command.service else ():
                file.write(os.fsencode(f"named {size} {changed_at} {path}\0"))
        self._leave_out(environment)
        return {
            "PYTHONPATH": os.pathsep.join(filter(None, [_TRACER, environment.get("PYTHONPATH")])),
            "ORCHESTRATOR_TRACER": _TRACER,
            "ORCHESTRATOR_TRACE": str(self._file),
            "ORCHESTRATOR_WATCHED": "\n".join(map(str, [command.cwd, *self._links, *command.used_folders.values()])),
        }

    def end(self, digests: Digests) -> Reads:
        """All that has been read."""
        command = self._command
        parts = [read_unfinished(command.root, command.result), self._so_far(digests)]
        for service in (used.command for used in command.services if used.is_keyed):
            parts.append(Trace(service)._of_a_service(digests, command.launch_env | service.stage_env))
        return Reads(
            {name: digest for part in parts for name, digest in part.files.items()},
            {name: version for part in parts for name, version in part.libraries.items()},
        )

    def read_back(self) -> list[str]:
        """By their times, since a compiled library's writes, such as those of `torch.save`, are not noted."""
        notes = self._notes()
        started = notes["start"].get(Path("/"), (0, 0))[1]
        changed = (path for path, (_, changed_at) in notes["read"].items() if changed_at >= started)
        fresh = {*changed, *(notes["read"].keys() & notes["written"].keys())}
        names = (self._name(path, is_code=False) for path in fresh if path.suffix != ".lock")
        return sorted(filter(None, names))[:_MOST_READ_BACK]

    def leave_for_the_next_attempt(self, reads: Reads) -> None:
        with contextlib.suppress(OSError):
            write_unfinished(self._command.root, self._command.result, reads)
            for file in self._files():
                file.unlink()

    def _of_a_service(self, digests: Digests, environment: Mapping[str, str]) -> Reads:
        """Its answers depend on what it has read, so its users' results do."""
        self._leave_out(environment)
        self._named = self._notes()["named"]
        return self._so_far(digests)

    def _leave_out(self, environment: Mapping[str, str]) -> None:
        command = self._command
        caches = self._paths([*filter(None, map(environment.get, _CACHE_VARIABLES)), *command.cache_paths])
        own = self._paths([*command.outputs, command.metrics, command.result_file, *command.needed_outputs])
        self._left_out = {command.root.folder, *own, *caches}
        self._left_out -= {command.cwd, *command.cwd.parents} - {command.root.folder}

    def _so_far(self, digests: Digests) -> Reads:
        command, notes, files = self._command, self._notes(), {}
        keyed = {file for item in command.inputs for _, file in matching_files(item.pattern, item.excluded)}
        for path, stamp in self._read(notes).items():
            if path not in keyed and (name := self._name(path, path in notes["code"])) and (now := _stamp(path)):
                with contextlib.suppress(OSError):
                    digest = digests.of_file(path)
                    files[name] = digest if stamp == now == _stamp(path) else EDITED
        return Reads(files, versions_of(notes["library"]))

    def forget(self) -> None:
        for kind in ("trace", "reads.json"):
            self._command.root.note(self._command.result, kind).unlink(missing_ok=True)
        shutil.rmtree(traces_folder(self._command.root, self._command.result), ignore_errors=True)

    def _files(self) -> list[Path]:
        command = self._command
        return [self._file, *(() if command.service else other_parts_traces(command.root, command.result))]

    def _notes(self) -> dict[str, dict[Path, _Stamp]]:
        """By kind, each file as it was first seen. Between nodes, that is as it was when it was oldest."""
        notes: dict[str, dict[Path, _Stamp]] = defaultdict(dict)
        for file in self._files():
            for (kind, path), stamp in _first_notes(file).items():
                notes[kind][path] = min(notes[kind].get(path, stamp), stamp, key=lambda seen: seen[1])
        return notes

    def _read(self, notes: dict[str, dict[Path, _Stamp]]) -> dict[Path, _Stamp]:
        """Only Python notes its writes, so a file that changed before it was seen to be read counts as written.

        One that an argument names, and that was there before, is more likely a config that its owner has saved.
        """
        started = notes["start"].get(Path("/"), (0, 0))[1]
        last_noted = max(file.stat().st_mtime_ns for file in self._files())
        named = {path: stamp for path, stamp in self._named.items() if stamp == _stamp(path)}
        opened = {
            path: stamp
            for path, stamp in notes["read"].items()
            if path in self._named or not started <= stamp[1] <= last_noted
        }
        return {path: stamp for path, stamp in (named | opened | notes["code"]).items() if path not in notes["written"]}

    def _name(self, path: Path, is_code: bool) -> str | None:
        """How the receipt names the file. None for one that it leaves out."""
        for need, used in self._command.used_folders.items():
            if path.is_relative_to(used):
                return in_need(need, path.relative_to(used))
        if (folder := self._folder_name(path.parent)) is None or path in self._left_out:
            return None
        name = folder / path.name
        return None if self._is_versioned(name, is_code) or (path in self._unkeyed and not is_code) else str(name)

    def _name_folder(self, folder: Path) -> Path | None:
        cwd = self._command.cwd
        if self._is_left_out(folder):
            return None
        if not folder.is_relative_to(cwd):
            if not (target := next((above for above in (folder, *folder.parents) if above in self._links), None)):
                return None if _is_others(folder, Path("/")) else folder
            folder = self._links[target] / folder.relative_to(target)
        return None if self._is_left_out(folder) or _is_others(folder, cwd) else folder.relative_to(cwd)

    def _is_left_out(self, folder: Path) -> bool:
        """Another sweep's trials are in the root, but their links lead elsewhere once they are trained again."""
        sweeps = self._command.root.sweeps_folder
        if folder.is_relative_to(sweeps) and folder.relative_to(sweeps).parts[1:2] in (("trials",), ("best",)):
            return folder.is_relative_to(sweeps / self._command.attempt.sweep)
        if folder.is_relative_to(self._command.cwd / "mlruns") and "artifacts" not in folder.parts:
            return True  # MLflow's file store reads the records of other runs, which keep changing.
        return not self._left_out.isdisjoint((folder, *folder.parents))

    def _is_versioned(self, name: Path, is_code: bool) -> bool:
        if (covered := self._command.version_covers) is None:
            return False
        if covered:
            return name.parts[0] in covered
        return is_code or name.suffix == ".py" or str(name) in self._command.scripts

    def _paths(self, names: Iterable[Path | str]) -> Iterator[Path]:
        return (Path(os.path.normpath(self._command.cwd / os.path.expanduser(name))) for name in names)  # noqa: PTH111


def _first_notes(trace: Path) -> dict[tuple[str, Path], _Stamp]:
    notes: dict[tuple[str, Path], _Stamp] = {}
    for note in os.fsdecode(trace.read_bytes()).split("\0"):
        with contextlib.suppress(ValueError):  # Torn by a crash.
            kind, size, changed_at, path = note.split(" ", 3)
            notes.setdefault((kind, Path(path)), (int(size), int(changed_at)))
    return notes


def _links_out_of(folder: Path) -> dict[Path, Path]:
    """Its links to folders elsewhere, by their targets. Scripts resolve them, and Python does so for a script's own."""
    with os.scandir(folder) as entries:
        links = {Path(os.path.realpath(entry)): Path(entry) for entry in entries if entry.is_symlink()}
    return {target: link for target, link in links.items() if not folder.is_relative_to(target)}


def _stamp(path: Path) -> _Stamp | None:
    """None unless it is an ordinary file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return None
    is_ordinary = stat.S_ISREG(status.st_mode) and not str(path).startswith(("/proc/", "/sys/", "/dev/std", "/dev/fd/"))
    return (status.st_size, status.st_mtime_ns) if is_ordinary else None


def _is_others(folder: Path, within: Path) -> bool:
    """Whether it lies in a virtual environment or a cache."""
    return any(_holds_others(above) for above in (folder, *folder.parents) if within in above.parents)


def _holds_others(folder: Path) -> bool:
    is_named_so = folder.name in _NOT_THE_PROJECTS or folder.suffix in (".egg-info", ".dist-info")
    return is_named_so or any(os.path.lexists(folder / mark) for mark in _MARKS_OF_OTHERS)
