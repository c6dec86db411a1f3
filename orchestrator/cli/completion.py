"""Shell completion, by argcomplete. On each Tab the shell runs the program, with the line in its environment."""

import argparse
import contextlib
import itertools
import os
import sys
from collections.abc import Iterable

import argcomplete
from argcomplete.completers import BaseCompleter, DirectoriesCompleter, FilesCompleter

from orchestrator.cli.main import VERBS, build_parser
from orchestrator.errors import UsageError
from orchestrator.plan import search_path
from orchestrator.program import PROGRAM, SCRIPT
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest

_UNINSTALL = {"bash": f"complete -r {SCRIPT}", "zsh": f"compdef -d {SCRIPT}", "fish": f"complete -e -c {SCRIPT}"}


def shell_completion(arguments: argparse.Namespace) -> int:
    match [word.split("=") for word in arguments.overrides]:
        case [["install", shell]] if shell in _UNINSTALL:
            print(argcomplete.shellcode([SCRIPT], shell=shell))
        case [["uninstall", shell]] if shell in _UNINSTALL:
            print(_UNINSTALL[shell])
        case _:
            raise UsageError(
                f"--shell-completion takes install=SHELL or uninstall=SHELL, for {', '.join(_UNINSTALL)}. "
                f'For example: eval "$({PROGRAM} -sc install=bash)"'
            )
    return 0


def complete() -> None:
    """Answers the shell, and exits."""
    typed = argcomplete.split_line(os.environ["COMP_LINE"], int(os.environ["COMP_POINT"]))[3]
    words = typed[int(os.environ["_ARGCOMPLETE"]) :]
    verb = words[0] if words and words[0] in VERBS else "run"
    parser = build_parser(verb)
    if verb != "run":
        parser, own = argparse.ArgumentParser(), parser
        parser.add_subparsers().add_parser(verb, parents=[own], add_help=False)
    _Finder()(parser, always_complete_options=False, exit_method=sys.exit, default_completer=_Completer(verb, words))


class _Finder(argcomplete.CompletionFinder):
    """Overrides may follow a flag, where argparse takes their list for ended."""

    def collect_completions(
        self, active_parsers: list[argparse.ArgumentParser], parsed_args: argparse.Namespace, cword_prefix: str
    ) -> list[str]:
        found = super().collect_completions(active_parsers, parsed_args, cword_prefix)
        completer = self.default_completer
        assert isinstance(completer, _Completer)
        if found or completer.was_asked or cword_prefix.startswith("-") or not hasattr(parsed_args, "overrides"):
            return found
        offered = completer.offer("overrides", cword_prefix, getattr(parsed_args, "name", None))
        return [word for word in offered if word.startswith(cword_prefix)]


class _Completer(BaseCompleter):
    """For every argument that has no fixed choices. It reads, and never writes or starts anything."""

    def __init__(self, verb: str, words: list[str]) -> None:
        self._verb, self._words = verb, words
        self.was_asked = False
        roots = [word.partition("=")[2] for word in words if word.startswith(("root=", "--root="))]
        roots += [folder for flag, folder in itertools.pairwise(words) if flag == "--root"]
        self._root = Root.at(roots[-1] if roots else "outputs")

    def __call__(
        self, *, prefix: str, action: argparse.Action, parser: argparse.ArgumentParser, parsed_args: argparse.Namespace
    ) -> list[str]:
        self.was_asked = True
        return self.offer(action.dest, prefix, getattr(parsed_args, "name", None))

    def offer(self, argument: str, prefix: str, name: str | None) -> list[str]:
        # A broken config or root is the command's to explain.
        with contextlib.suppress(UsageError, OSError):
            match argument:
                case "overrides" if self._verb in ("run", "plan") or name:
                    return self._overrides(prefix, name)
                case "name" if self._verb == "init":
                    return []
                case "name" | "names":
                    return [sweep.name for sweep in self._root.sweeps()]
                case "sources":
                    return [*(sweep.name for sweep in self._root.sweeps()), *FilesCompleter()(prefix)]
                case "stage" | "force" if name:
                    manifest = current_manifest(self._root, self._root.launched_sweep(name))
                    return [stage["stage"] for stage in manifest["stages"]]
                case "trial" | "first" | "second" if name:
                    manifest = current_manifest(self._root, self._root.launched_sweep(name))
                    return [trial["id"] for trial in manifest["trials"]]
                case "package":
                    return _next_parts(self._keys(None), prefix)
                case "root" | "to":
                    return list(DirectoriesCompleter()(prefix))
                case "file" | "output":
                    return list(FilesCompleter()(prefix))
        return []

    def _overrides(self, prefix: str, launched: str | None) -> list[str]:
        if {"-sc", "--shell-completion"}.intersection(self._words):
            return [f"{what}={shell}" for what in ("install", "uninstall") for shell in _UNINSTALL]
        key, equals, value = prefix.partition("=")
        if equals:
            earlier = value.split(",")[:-1]
            options = [option for option in search_path.options(key.lstrip("+~")) if option not in earlier]
            return [f"{key}={','.join([*earlier, option])}" for option in options]
        if not launched and not self._chosen_sweep():
            return ["+sweep=", *(() if self._words else VERBS)]
        marks = prefix[: len(prefix) - len(prefix.lstrip("+~"))]
        keys = [*search_path.choices(), *self._keys(launched)]
        return _next_parts((f"{marks}{key}=" for key in keys), prefix)

    def _chosen_sweep(self) -> str | None:
        names = (word.partition("=")[2] for word in self._words if word.lstrip("+").startswith("sweep="))
        return next(names, None)

    def _keys(self, launched: str | None) -> list[str]:
        from orchestrator.plan.inspection import setting_keys
        from orchestrator.store.history import launch_headers

        if launched:
            recipe = launch_headers(self._root, self._root.launched_sweep(launched))[-1]["recipe"]
            return setting_keys(recipe["sweep"], recipe["overrides"], recipe["files"])
        given = [word for word in self._words if "=" in word and not word.lstrip("+").startswith(("-", "sweep="))]
        return setting_keys(sweep, given, {}) if (sweep := self._chosen_sweep()) else []


def _next_parts(keys: Iterable[str], prefix: str) -> list[str]:
    """Up to the next dot. A lone section is opened, since the shell would put a space after it."""
    keys = [key for key in keys if key.startswith(prefix)]
    parts = sorted({prefix + "".join(key.removeprefix(prefix).partition(".")[:2]) for key in keys})
    return _next_parts(keys, parts[0]) if len(parts) == 1 and parts[0] not in keys else parts
