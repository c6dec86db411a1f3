"""One attempt, from taking the result's lock to writing its receipt."""

import contextlib
import errno
import os
import socket
from dataclasses import asdict, replace
from pathlib import Path

from orchestrator.records import LockNote
from orchestrator.run.guard.command import Command, Outcome
from orchestrator.run.guard.diagnosis import DISK_FULL, Diagnosis
from orchestrator.run.guard.execution import Execution
from orchestrator.run.guard.folder import forget_growth, has_shorter_result, prepare_folder, result_changed_at
from orchestrator.run.guard.heartbeat import heartbeat
from orchestrator.run.guard.parts import FirstPart, OtherPart
from orchestrator.run.guard.service import lost_service, run_service
from orchestrator.run.guard.supervision import WORKER_LOST, Supervisor
from orchestrator.run.guard.tracing import Trace
from orchestrator.run.guard.trainer import keep_trainer_state, trainer_notices
from orchestrator.run.guard.upstream import UpstreamWatch, protection_of_results
from orchestrator.run.keys.inputs import EditWatch
from orchestrator.store.coordination import Lock, read_note
from orchestrator.store.digests import Digests, digest_of, matching_files, stamp_of
from orchestrator.store.documents import replace_document
from orchestrator.store.layout import ResultId
from orchestrator.store.links import make_links_relative
from orchestrator.store.metrics import read_result_file, result_file
from orchestrator.store.parts import other_parts_locks
from orchestrator.store.reads import Reads
from orchestrator.store.receipts import Attempt, Receipt, record_files, write_receipt
from orchestrator.store.trainer_state import STATE_FILE, SeveralTrainers

_UNGROWN = (
    "Its folder began as a copy of that shorter result, and it exited 0 without writing its own. "
    "Let the command go on from there and write its result anew, or take `grows` away and rerun with --force."
)
# It is no failure: the earlier attempt may have done all the work.
_EARLIER_RESULT = (
    "Warning: {stage} exited 0 without writing a result, so it keeps that of an attempt which failed or was stopped. "
    "If that is of unfinished work, rerun with --force {stage}."
)


def make_attempt(
    command: Command, node: str, node_address: str, assigned_gpus: list[str], supervisor: Supervisor
) -> Outcome:
    gpus, host = assigned_gpus if command.gpus is None else command.gpus, socket.gethostname()
    record, receipt = replace(command.attempt, host=host, gpus=gpus), None
    note: LockNote = {"sweep": record.sweep, "marker": command.marker, "node": node, "host": host, "gpus": gpus}
    if command.rank:
        return OtherPart(command, supervisor, record, node_address).follow(note)
    first_part = FirstPart(command, supervisor, record, node_address) if command.nodes > 1 else None
    execution = first_part or Execution(command, supervisor, record)
    with contextlib.ExitStack() as held:
        if first_part:
            held.callback(first_part.stop_all)
        try:
            os.chdir(command.cwd)
            if (lock := Lock.acquire(command.lock, patience=0.1)) is None:
                return "withdrawn"
            held.enter_context(lock)
            # A note on a free lock is that of a guard that died. The driver must fence its attempt first.
            locks = [command.lock, *other_parts_locks(command.root, command.result)]
            is_settled = any(map(read_note, locks)) or command.root.receipt(command.result).exists()
            if (is_settled and not command.service) or supervisor.stop_wanted(command):
                return "withdrawn"
            watch = EditWatch(command.inputs)
            if watch.check():
                return "edited"
            held.enter_context(heartbeat(lock, note))
            if first_part and (why_not := first_part.gather()):
                return why_not
            for path in command.gpu_locks:
                if gpu_lock := Lock.acquire(path, shared=True, patience=1):
                    held.enter_context(gpu_lock)
            if command.service:
                run_service(execution, lock, note, node_address)
            else:
                receipt = _run_stage(execution, lock, watch)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT) or os.strerror(errno.ENOSPC) in str(error)
            analysis = DISK_FULL if full else "The node could not use the stage's files. Check its mounts and rights."
            execution.fail(Diagnosis("exit", f"The stage's files could not be written or read: {error}", analysis))
        # The driver also hears the outcome through Ray, so this copy may be lost to a full disk.
        with contextlib.suppress(OSError):
            replace_document(command.segment.attempt(command.attempt.id), asdict(execution.record))
    return receipt or execution.record


def _run_stage(execution: Execution, lock: Lock, watch: EditWatch) -> Receipt | None:
    command = execution.command
    digests, trace = Digests(command.root.digest_cache), Trace(command)
    upstream = UpstreamWatch(command, digests)
    if damage := upstream.before():
        execution.fail(damage)
        return None
    trace.inherit()
    growth = prepare_folder(command, digests)
    grew_from, saved = (growth.grew_from, growth.saved_seconds) if growth else (None, None)
    execution.record = replace(execution.record, grew_from=grew_from, saved_seconds=saved)
    before, earlier_result = _stamp_fixed_paths(command), result_changed_at(command.result_file)
    failure = execution.run(lock, trace, protection_of_results(command), watch.check_when_due)
    was_stopped = failure is not None and failure.reason in ("cancelled", "pruned")
    is_misled = False
    is_lost = failure is not None and failure.failure_analysis == WORKER_LOST.failure_analysis
    if not was_stopped and not is_lost and (lost := lost_service(command, execution.stop_wanted)):
        # To have finished without its service, it must have made up the answers. A resume would build on those.
        is_misled = failure is None and any(used.is_keyed for used in command.services)
        failure = lost
    after = _stamp_fixed_paths(command) if before else {}
    untouched = [path for path in before if before[path] == after.get(path)]
    execution.record = replace(execution.record, untouched=[str(path) for path in untouched])
    if not failure and (missing := _missing_output(command, untouched)):
        analysis = "It exited 0 without writing what it declares. Check the command, or its `outputs` and `result`."
        failure = Diagnosis("missing_output", missing, analysis)
    is_ungrown = not failure and growth is not None and has_shorter_result(command, growth)
    # A stage that has neither written nor promised a result only goes without one.
    if is_ungrown and (command.result_file_required or command.result_file.exists()):
        name = result_file(command.result_file).name
        failure = Diagnosis("missing_output", f"Its {name} is still that of {grew_from}.", _UNGROWN)
    if not failure:
        keep_trainer_state(command)
        notices = [*execution.record.notices, *trainer_notices(command, is_ungrown)]
        if not is_ungrown and earlier_result is not None and earlier_result == result_changed_at(command.result_file):
            notices.append(_EARLIER_RESULT.format(stage=command.result.stage))
        execution.record = replace(execution.record, notices=notices)
    if (damage := upstream.after()) and not was_stopped:
        failure = damage
    reads = trace.end(digests)
    execution.record = replace(execution.record, read_back=trace.read_back())
    with contextlib.suppress(OSError):
        digests.save()
    result = command.result
    edited = list(dict.fromkeys(watch.check()))
    if is_set_aside := bool(edited) or is_misled:
        # Nobody can say what it was made from. Its work is kept under a key that no config will ever have.
        result = ResultId(result.stage, digest_of([result.key, command.marker]))
        execution.record = replace(execution.record, result=str(result), edited=edited)
    if is_misled:
        kept = command.root.result_folder(result)
        notice = f"{result.stage} exited 0 although its service had died, so it starts afresh. Its files are in {kept}."
        execution.record = replace(execution.record, notices=[*execution.record.notices, notice])
    receipt = None if failure else _receipt_for(command, execution.record, reads, has_figures=not is_ungrown)
    if is_set_aside and command.folder.exists():
        command.folder.rename(command.root.result_folder(result))
    if receipt and write_receipt(command.root, receipt):
        trace.forget()
        forget_growth(command)
        execution.record = receipt.attempt
        return receipt
    trace.leave_for_the_next_attempt(reads)
    execution.fail(failure or WORKER_LOST)
    return None


def _stamp_fixed_paths(command: Command) -> dict[Path, str]:
    """Stamps the outputs outside the folder that exist already: they may be left from a stage with another key."""
    paths = [path for path in (*command.outputs, command.result_file) if not path.is_relative_to(command.folder)]
    sources = {path: result_file(path) if path == command.result_file else path for path in paths}
    return {path: stamp_of(files) for path, source in sources.items() if (files := matching_files(str(source), ()))}


def _missing_output(command: Command, untouched: list[Path]) -> str | None:
    if command.result_file in untouched:
        return f"It did not write {command.result_file}, which is an earlier run's."
    for path in command.outputs:
        if not path.exists():
            return f"It did not write {path}."
    if not command.folder.is_dir():
        return "Its own folder is gone."
    try:
        if command.result_file_required and read_result_file(command.result_file) is None:
            if command.result_file.name == STATE_FILE or command.result_file.is_dir():
                return f"It left no {STATE_FILE} at {command.result_file}. Check its output_dir and save_strategy."
            return f"It did not write {command.result_file}."
    except SeveralTrainers as error:
        return f"Its result is {command.result_file}, but {error}."
    except ValueError as error:
        return f"{command.result_file} is not a JSON object: {error}."
    return None


def _receipt_for(command: Command, attempt: Attempt, reads: Reads, *, has_figures: bool) -> Receipt:
    """The files are still in the folder of `command.result`, whatever result the attempt names."""
    folder = command.folder
    make_links_relative(command.root, folder)
    # Outputs inside the root are named from the folder, so that they move with it.
    inside = [path for path in command.outputs if path.is_relative_to(command.root.folder)]
    try:
        figures = read_result_file(command.result_file, command.secrets) if has_figures else None
    except ValueError:
        figures = None
    if figures and figures.get("started_afresh") is True:  # It could not use the copy, so nothing was saved.
        attempt = replace(attempt, grew_from=None, saved_seconds=None)
    return Receipt(
        attempt=attempt,
        identity=command.identity,
        files=record_files([Path(), *(Path(os.path.relpath(path, folder)) for path in inside)], folder),
        outputs=record_files([path for path in command.outputs if path not in inside], command.cwd),
        figures=figures,
        figures_source=command.result_file_setting,
        reads=reads,
        disposable=list(command.disposable),
    )
