"""`report`: one HTML page on sweeps and on other runs' files."""

import argparse
from pathlib import Path

from orchestrator.cli.terminal import Place, Terminal
from orchestrator.errors import UsageError
from orchestrator.records import Manifest
from orchestrator.report import write_report
from orchestrator.store.layout import Root, SweepPaths
from orchestrator.store.manifest import current_manifest

_NAME = "report.html"


def report(arguments: argparse.Namespace) -> int:
    root = Root.at(arguments.root)
    found = list(dict.fromkeys(_find(root, word) for word in arguments.sources))
    output = found[0].report if isinstance(found[0], SweepPaths) and not found[1:] else root.folder / _NAME
    if arguments.output:
        output = Path(arguments.output).expanduser().resolve()
        if output.is_dir() or arguments.output.endswith("/"):
            output /= _NAME
        elif output.exists() and output.suffix.lower() not in (".html", ".htm"):
            raise UsageError(f"--output: {arguments.output} exists and is not an .html file. Choose another name.")
    subjects: list[Manifest | Path] = [
        each if isinstance(each, Path) else current_manifest(Root(each.folder.parents[1]), each) for each in found
    ]
    try:
        write_report(subjects, output)
    except (PermissionError, NotADirectoryError, FileExistsError) as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}. Choose another place with --output.") from None
    Terminal().line(f"Report: {Place(root.folder).path(output)}")
    return 0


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
