"""Imports libraries once, and forks from that each command that the guard sends.

The command's own interpreter runs this file, so it imports nothing of ours. `preloading.py` is its other end.
"""

from __future__ import annotations

import builtins
import ctypes
import gc
import importlib.machinery
import importlib.util
import json
import os
import random
import re
import socket
import sys
import threading
import types
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

# Compiled code reads these as it is loaded, where no one can watch.
_NATIVE_PREFIXES = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "ATEN_", "TORCH_", "PYTORCH_")
_SETS_A_VARIABLE = re.compile(
    r"""^[^#\n]*?(?:environ\[['"](\w+)['"]\] *=[^=]|(?:environ\.setdefault|putenv)\(\s*['"](\w+))""", re.MULTILINE
)
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"  # With it, torch can look for GPUs without initialising CUDA.


class Libraries:
    """What was imported, and all that this depended on."""

    def __init__(self, modules: list[str], varying: list[str]) -> None:
        """`varying` are the variables whose values differ from one command to the next."""
        self.notices: list[str] = []
        self.variables: dict[str, set[str]] = {}
        """Those that each listed package read, in the order of their import."""
        self.importer: dict[str, str] = {}
        """For each package, the listed one that brought it."""
        self.path = list(sys.path)
        given = set(os.environ)
        os.environ.setdefault(_NVML_CHECK, "1")
        for module in modules:
            self._import(module, varying)
        if _NVML_CHECK not in given:
            del os.environ[_NVML_CHECK]
        self.defaults = {name: value for name, value in os.environ.items() if name not in given}
        """The variables that the imports have set."""
        self.output = os.pread(1, 1 << 20, 0)
        notes = [note.split(b" ", 3) for note in Path(os.environ["ORCHESTRATOR_TRACE"]).read_bytes().split(b"\0")]
        notes = [note for note in notes if len(note) == 4 and note[3] != os.fsencode(__file__)]
        self.notes = b"".join(b" ".join(note) + b"\0" for note in notes)
        files = [vars(module).get("__file__") for module in list(sys.modules.values()) if hasattr(module, "__dict__")]
        files += [os.fsdecode(note[3]) for note in notes if note[0] in (b"read", b"code")]
        self._stamps = {file: _stamp(file) for file in files if isinstance(file, str)}

    def heed(self, variable: str, listed: Collection[str]) -> bool:
        """Whether the import of those listed packages depended on it. Some look through all that have their name."""
        if variable.startswith(_NATIVE_PREFIXES) or any(variable in self.variables[each] for each in listed):
            return True
        return self.importer.get(variable.partition("_")[0].lower()) in listed

    def is_stale(self) -> bool:
        return any(_stamp(file) != stamp for file, stamp in self._stamps.items())

    def _import(self, module: str, varying: list[str]) -> None:
        package = module.partition(".")[0]
        if not _is_installed(package):
            self.notices.append(f"{module} is not preloaded, since it is not an installed library.")
            return
        read, plain = self.variables.setdefault(package, set()), type(os.environ)

        class Watched(plain):  # type: ignore[misc, valid-type]
            def __getitem__(self, name: str) -> Any:
                read.add(name)
                return super().__getitem__(name)

            def __iter__(self) -> Iterator[str]:
                return (name for name in super().__iter__() if name not in varying)

        before = set(sys.modules)
        os.environ.__class__ = Watched
        try:
            __import__(module)
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):
                raise
            self.notices.append(f"{module} is not preloaded, since {package} has no such module.")
        finally:
            os.environ.__class__ = plain
        # multiprocessing's name for this very file, which in an installed wheel lies among the libraries.
        for name in set(sys.modules) - before - {"__mp_main__"}:
            if not _is_standard(sys.modules.get(name)):
                self.importer.setdefault(name.partition(".")[0], package)
        self.importer[package] = package


def _stamp(file: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(file)
        return status.st_size, status.st_mtime_ns
    return None


def _is_installed(package: str) -> bool:
    """The user's own modules may do at import what each run must do anew, such as seed a generator."""
    if (spec := importlib.util.find_spec(package)) is None:
        return False
    place = str(next(iter(spec.submodule_search_locations or ()), None) or spec.origin)
    return not place.startswith("/") or "-packages/" in place or place.startswith(f"{Path(os.__file__).parent}/")


def _is_standard(module: object) -> bool:
    return "-packages/" not in str(getattr(module, "__dict__", {}).get("__file__"))


def _why_unforkable() -> str | None:
    if threading.active_count() > 1:
        return "importing it starts a thread, which a fork would lose"
    with suppress(OSError):
        # Only if it is loaded already. The call fails unless CUDA has been initialised.
        if ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD).cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
            return "importing it initialises CUDA, which does not survive a fork"
    return None


def _shadowed(folders: Iterable[str], packages: Iterable[str]) -> str | None:
    """One of the packages for which a folder has a module of its own."""
    suffixes = importlib.machinery.all_suffixes()
    for folder in folders:
        with suppress(OSError):
            for name in {name.partition(".")[0] for name in os.listdir(folder or ".")}.intersection(packages):
                forms = [f"{name}/__init__.py", *(name + suffix for suffix in suffixes)]
                if any(Path(folder, form).is_file() for form in forms):
                    return name
    return None


def serve(control: socket.socket, libraries: Libraries) -> dict[str, Any]:
    """Returns only in a command's process, with its request."""
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 3)
        if not descriptors:
            os._exit(0)
        guard, log, lock = descriptors
        with socket.socket(fileno=guard) as channel, channel.makefile("rb") as lines:
            request: dict[str, Any] = json.loads(lines.readline())
            if libraries.is_stale():
                _answer(channel, stale=True)
                os._exit(0)
            folders = [folder for folder in [request["path"]] if folder is not None and folder not in libraries.path]
            if name := _shadowed(folders, sys.modules.keys() - {"__main__"}):
                _answer(channel, refusal=f"a module of your own hides the library {name}")
            elif name := _variable_set_by(request, libraries):
                _answer(channel, refusal=f"it sets {name}, which a library reads on import. Set that in `env`")
            elif _fork_to_the_guard():
                control.close()
                os.setsid()
                for standard in (1, 2):
                    os.dup2(log, standard)
                os.close(log)
                os.set_inheritable(lock, True)
                _become(request, libraries)
                _answer(channel, pid=os.getpid())
                return request
        os.close(log)
        os.close(lock)


def _answer(channel: socket.socket, **answer: object) -> None:
    channel.sendall(f"{json.dumps(answer)}\n".encode())


def _fork_to_the_guard() -> bool:
    """True in the new process. The guard adopts orphans, so it can then wait for it as for any other command."""
    gone, alive = os.pipe()
    if middle := os.fork():
        os.close(gone)
        os.waitpid(middle, 0)
        os.close(alive)
        return False
    os.close(alive)
    if os.fork():
        os._exit(0)
    os.read(gone, 1)
    os.close(gone)
    return True


def _become(request: dict[str, Any], libraries: Libraries) -> None:
    """Takes on all that a process which was started with the request's command would have of its own."""
    os.chdir(request["cwd"])
    _show_as(request["argv"], request["environment"]["ORCHESTRATOR_ATTEMPT"])
    for name in request["varying"]:
        if name in request["environment"]:
            os.environ[name] = request["environment"][name]
        else:
            os.environ.pop(name, None)
    with open(os.environ["ORCHESTRATOR_TRACE"], "ab") as trace:
        trace.write(libraries.notes)
    os.write(1, libraries.output)
    random.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    if generator := getattr(sys.modules.get("torch"), "default_generator", None):
        generator.seed()
    if "tempfile" in sys.modules:
        vars(sys.modules["tempfile"])["tempdir"] = None  # It follows TMPDIR again.
    sys.path[:0] = [] if request["path"] is None else [request["path"]]
    importlib.invalidate_caches()
    vars(sys)["orig_argv"] = request["argv"]
    sys.audit("orchestrator.forked")
    gc.enable()


def _show_as(argv: list[str], marker: str) -> None:
    """Rewrites what /proc shows: the command line for `ps`, and the marker by which a lost command is found."""
    first, last, variables, end = map(int, Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[45:49])
    label = b"\0ORCHESTRATOR_ATTEMPT="
    at = ctypes.string_at(variables - 1, end - variables + 1).index(label) + len(label) - 1
    ctypes.memmove(variables + at, marker.encode(), len(marker))
    # A last byte that is not NUL tells the kernel that the text ends at its first NUL.
    title = os.fsencode(" ".join(argv))[: last - first - 2].ljust(last - first - 1, b"\0") + b" "
    ctypes.memmove(first, title, len(title))


def _watch_imports(request: dict[str, Any], libraries: Libraries) -> None:
    """A script may prepare the ground for a library that it has yet to import. That would now be too late."""
    plain, pending = builtins.__import__, list(libraries.variables)
    for name in libraries.defaults:  # Until then, the script's own `setdefault` must take effect.
        del os.environ[name]
    environment, known = dict(os.environ), set(sys.path)
    modules = {package: sys.modules.get(package) for package in libraries.importer}

    def watched(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        if not level and (importer := libraries.importer.get(package := name.partition(".")[0])) in pending:
            reached = pending[: pending.index(importer) + 1]
            for variable, _ in environment.items() ^ os.environ.items():
                if libraries.heed(variable, reached):
                    _ask_for_a_fresh_start(request, f"it sets {variable} before it imports {package}")
            last = max((n for n, folder in enumerate(sys.path) if folder in known), default=0)
            replaced = next((each for each, module in modules.items() if sys.modules.get(each) is not module), None)
            if other := replaced or _shadowed((f for f in sys.path[:last] if f not in known), modules):
                _ask_for_a_fresh_start(request, f"it replaces {other} before it imports {package}")
            for variable, value in libraries.defaults.items():
                if variable not in environment:
                    environment[variable] = os.environ.setdefault(variable, value)
            if package == importer:
                del pending[: len(reached)]
            if not pending and builtins.__import__ is watched:
                builtins.__import__ = plain
        return plain(name, globals, locals, fromlist, level)

    if pending:
        builtins.__import__ = watched


def _ask_for_a_fresh_start(request: dict[str, Any], why: str) -> NoReturn:
    """Of the guard, which first ends all of the command's processes. This may be any of them."""
    Path(request["fresh_start"]).write_text(why)
    os._exit(1)


def _variable_set_by(request: dict[str, Any], libraries: Libraries) -> str | None:
    """One that the libraries heed, and that the script's text plainly sets. Then nothing need run twice."""
    source = request["target"]
    with suppress(OSError):
        source = Path(source).read_text(errors="replace") if request["kind"] == "script" else source
    named = ("".join(groups) for groups in _SETS_A_VARIABLE.findall(source))
    return next((name for name in named if libraries.heed(name, libraries.variables)), None)


def _main_module(request: dict[str, Any]) -> tuple[types.CodeType, types.ModuleType]:
    """As the interpreter would make it. `runpy` would take `__main__` and `sys.argv` back before the exit handlers."""
    main, kind, target = types.ModuleType("__main__"), request["kind"], request["target"]
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = [target if kind == "script" else kind, *request["arguments"]]
    sys.modules.update({name: main for name in ("__main__", "__mp_main__") if name in sys.modules})
    if kind == "-c":
        return compile(target, "<string>", "exec", dont_inherit=True), main
    if kind == "script":
        path = os.path.join(os.getcwd(), target)
        vars(main).update(__file__=path, __cached__=None)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        return compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), main
    spec: Any = importlib.util.find_spec(target)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{target}.__main__")
    if spec is None:
        os.execvpe(request["argv"][0], request["argv"], request["environment"])  # For the interpreter's own error.
    vars(main).update(__file__=spec.origin, __cached__=spec.cached, __loader__=spec.loader)
    vars(main).update(__package__=spec.parent, __spec__=spec)
    sys.argv[0] = spec.origin
    return spec.loader.get_code(spec.name), main


def _run(request: dict[str, Any]) -> None:
    """The interpreter then ends as it always does, with its threads, exit handlers and exit code."""
    try:
        code, main = _main_module(request)
        exec(code, vars(main))
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


def main() -> None:
    control, setup = socket.socket(fileno=int(sys.argv[1])), json.loads(sys.argv[2])
    control.set_inheritable(False)
    if sys.path[0] == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    gc.disable()  # What imports make stays, and a collection in a fork would copy its every page.
    try:
        libraries = Libraries(setup["modules"], setup["varying"])
        refusal = _why_unforkable()
    except Exception as error:
        refusal = f"importing it fails with {type(error).__name__}"
    if refusal:
        _answer(control, refusal=refusal)
        os._exit(0)
    gc.freeze()
    _answer(control, notices=libraries.notices, read=sorted(set().union(*libraries.variables.values())))
    request = serve(control, libraries)
    _watch_imports(request, libraries)
    _run(request)


if __name__ == "__main__":
    main()
