"""What the guard does for a script that has left a `trainer_state.json` in place of a result or metrics of its own."""

import contextlib
import shutil

from orchestrator.run.guard.command import Command
from orchestrator.store.metrics import METRICS_FILE, RESULT_FILE, metrics_state
from orchestrator.store.trainer_state import KEPT_STATE_FILE, SeveralTrainers, find_state


def trainer_notices(command: Command, is_ungrown: bool) -> list[str]:
    stage, notices = command.result.stage, []
    if is_ungrown:
        notices.append(
            f"{stage} has no result, since its trainer_state.json is still that of the shorter run. "
            "Let it save a checkpoint at its last step."
        )
    for path, default_name in ((command.result_file, RESULT_FILE), (command.metrics, METRICS_FILE)):
        try:
            state = find_state(path, default_name)
        except SeveralTrainers as error:
            return [*notices, f"{stage} has no {default_name}, and {error}."]
        if state and default_name == RESULT_FILE and not is_ungrown:
            notices += [f"{stage}: {text}" for text in state.result().get("warnings", ())]
    return notices


def keep_trainer_state(command: Command) -> None:
    """So that the curves outlive checkpoints that are `disposable`."""
    state = metrics_state(command.metrics) if command.disposable else None
    if state and state.file.parent != state.output_dir and state.output_dir.is_relative_to(command.folder):
        with contextlib.suppress(OSError):
            shutil.copy2(state.file, state.output_dir / KEPT_STATE_FILE)
