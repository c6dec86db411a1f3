"""Prepares a stage's folder before its command, and records it afterwards."""

import os
import shutil
from pathlib import Path

from orchestrator.run.guard.command import Command
from orchestrator.run.guard.diagnosis import Diagnosis
from orchestrator.store.digests import Digests, matching_files, stamp_of
from orchestrator.store.layout import ResultId
from orchestrator.store.metrics import read_result_file
from orchestrator.store.receipts import Attempt, Receipt, first_changed, record_files


def prepare_folder(command: Command) -> None:
    folder = command.root.result_folder(command.result)
    if command.resume_from and not folder.exists():
        # A copy, because the lost attempt may still have files of the old folder open.
        source, partial = command.root.result_folder(command.resume_from), folder.with_name(f".{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        shutil.copytree(source, partial, symlinks=True, copy_function=_copy_if_still_there)
        partial.rename(folder)
        shutil.rmtree(source, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)


def overwritten_need(command: Command) -> Diagnosis | None:
    """Another sweep may have written the same fixed path since the needed stage did."""
    if damage := first_changed(command.cwd, command.needed_outputs, Digests()):
        analysis = "Something else writes a needed stage's outputs. A rerun makes them again."
        return Diagnosis("missing_output", f"{damage} since the stage that made it ended.", analysis)
    return None


def stamp_fixed_paths(command: Command) -> dict[Path, str]:
    """Stamps the outputs outside the folder that exist already: they may be left from a stage with another key."""
    folder = command.root.result_folder(command.result)
    paths = [path for path in (*command.outputs, command.result_file) if not path.is_relative_to(folder)]
    return {path: stamp_of(files) for path in paths if (files := matching_files(str(path), ()))}


def missing_output(command: Command, untouched: list[Path]) -> Diagnosis | None:
    analysis = "It exited 0 without writing what it declares. Check the command, or its `outputs` and `result`."
    if (path := command.result_file) in untouched:
        return Diagnosis("missing_output", f"It did not write {path}, which is an earlier run's.", analysis)
    for path in [*command.outputs, *([command.result_file] if command.result_file_required else [])]:
        if not path.exists():
            return Diagnosis("missing_output", f"It did not write {path}.", analysis)
    if not command.root.result_folder(command.result).is_dir():
        return Diagnosis("missing_output", "Its own folder is gone.", analysis)
    try:
        if command.result_file_required:
            read_result_file(command.result_file)
    except ValueError as error:
        return Diagnosis("missing_output", f"{command.result_file} is not a JSON object: {error}.", analysis)
    return None


def receipt_for(command: Command, attempt: Attempt) -> Receipt:
    """The files are still in the folder of `command.result`, whatever result the attempt names."""
    folder = command.root.result_folder(command.result)
    # Outputs inside the root are named from the folder, so that they move with it.
    inside = [path for path in command.outputs if path.is_relative_to(command.root.folder)]
    try:
        figures = read_result_file(command.result_file)
    except ValueError:
        figures = None
    return Receipt(
        attempt=attempt,
        identity=command.identity,
        files=record_files([Path(), *(Path(os.path.relpath(path, folder)) for path in inside)], folder),
        outputs=record_files([path for path in command.outputs if path not in inside], command.cwd),
        figures=figures,
        figures_source=command.result_file_setting,
    )


def move_folder(command: Command, result: ResultId) -> None:
    if (folder := command.root.result_folder(command.result)).exists():
        folder.rename(command.root.result_folder(result))


def _copy_if_still_there(source: str, target: str) -> None:
    if Path(source).is_file():
        shutil.copy2(source, target)
