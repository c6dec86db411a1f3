"""`report`: one HTML page on sweeps and on other runs' files."""

import argparse
import contextlib
from pathlib import Path

from orchestrator.cli.terminal import Place, Terminal
from orchestrator.errors import UsageError
from orchestrator.records import Manifest
from orchestrator.report import write_report
from orchestrator.report.server import LiveReport, ReportServer
from orchestrator.store.layout import Root, SweepPaths
from orchestrator.store.manifest import current_manifest, is_starting, started_sweep

_NAME = "report.html"


def report(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    if arguments.follow:
        return _follow(root, arguments)
    if arguments.port is not None:
        raise UsageError("--port is for the page of --follow. Add --follow, or leave --port out to write a file.")
    found = _find_all(root, arguments.sources)
    output = found[0].report if isinstance(found[0], SweepPaths) and not found[1:] else root.folder / _NAME
    if arguments.output:
        output = Path(arguments.output).expanduser().resolve()
        if output.is_dir() or arguments.output.endswith("/"):
            output /= _NAME
        elif output.exists() and output.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--output: {arguments.output} exists and is not an .html file. Choose another name.")
    subjects = _subjects(found)
    try:
        write_report(subjects, output)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}. Choose another place with --output.") from None
    Terminal().line(f"Report: {Place(root.folder).path(output)}")
    return 0


def _follow(root: Root, arguments: argparse.Namespace) -> int:
    """Until Ctrl-C, since the sweep may be rerun or added to, and the page reloaded."""
    if arguments.output:
        raise UsageError("--follow serves a page and writes no file. Leave out --output or --follow.")
    if not 0 <= (port := arguments.port or 0) < 1 << 16:
        raise UsageError(f"--port: {port} is no port. Choose one from 1024 to 65535, or leave it out for a free one.")
    for word in arguments.sources:
        if "/" not in word and is_starting(root.sweep(word)):
            started_sweep(root, word, wait=True)
    live = LiveReport(lambda: _subjects(_find_all(root, arguments.sources)))
    try:
        server = ReportServer(live, port)
    except OSError as error:
        raise UsageError(f"--port {port}: {error.strerror}. Choose another, or leave it out for a free one.") from None
    with server, contextlib.suppress(KeyboardInterrupt):
        Terminal().line(f"Report: {server.url} (Ctrl-C ends this, and not the sweep)")
        server.serve_forever()
    return 0


def _subjects(found: list[SweepPaths | Path]) -> list[Manifest | Path]:
    return [each if isinstance(each, Path) else current_manifest(Root(each.folder.parents[1]), each) for each in found]


def _find_all(root: Root, words: list[str]) -> list[SweepPaths | Path]:
    return list(dict.fromkeys(_find(root, word) for word in words))


def _find(root: Root, word: str) -> SweepPaths | Path:
    """A sweep's name, a sweep's folder in any root, or a file."""
    path = Path(word).expanduser()
    if "/" not in word and root.sweep(word).segments():
        return root.sweep(word)
    if (sweep := SweepPaths(path.resolve())).segments():
        return sweep
    if path.exists() and not path.is_dir():
        return path.absolute()
    if "/" in word or path.suffix in (".json", ".jsonl"):
        raise UsageError(f"{word} is a folder, and not a sweep's." if path.is_dir() else f"There is no file {word}.")
    return root.launched_sweep(word)
