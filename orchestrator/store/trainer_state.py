"""Reads the `trainer_state.json` of a Transformers or TRL script as a stage's metrics and result."""

import contextlib
import functools
import itertools
import os
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from orchestrator.records import Json
from orchestrator.store import finite_json

STATE_FILE = "trainer_state.json"
KEPT_STATE_FILE = "trainer_state.kept.json"
"""Our copy of the last checkpoint's, for when the checkpoints have been freed."""
_CHECKPOINT = re.compile(r"checkpoint-(\d+)", re.ASCII)
# Any stage without a metrics.jsonl is searched, many times a second while it runs.
_DEEPEST = 3
_MOST_ENTRIES = 10_000
_UNFINISHED = (
    "Its figures are those of its last checkpoint, which is older than the end of training. Save at the last step, "
    "or call trainer.save_state() after train()."
)
_EARLIER_EVALUATION = (
    "Its last evaluation is older than the model that it kept. Choose an eval_steps that divides the number of steps, "
    "or call trainer.evaluate() and then trainer.save_state()."
)
_BEST_ASSUMED = (
    "Its figures are those of its best checkpoint. There is no training_args.bin to say that this was the model kept."
)
_OTHER_RUN = (
    "Its output_dir also holds a checkpoint of another run, of an earlier attempt or a second Trainer. The figures "
    "are those of the run that saved last."
)


class SeveralTrainers(ValueError):
    """Nothing says which of them the stage's figures are."""


@dataclass(frozen=True)
class TrainerState:
    file: Path
    changed_at: int
    values: Json
    beside_another_run: bool = False

    @property
    def step(self) -> int:
        step: int = self.values["global_step"]
        return step

    @property
    def history(self) -> list[Json]:
        rows: list[Json] = self.values["log_history"]
        return rows

    @property
    def output_dir(self) -> Path:
        return self.file.parent.parent if _CHECKPOINT.fullmatch(self.file.parent.name) else self.file.parent

    def continues(self, other: "TrainerState") -> bool:
        is_as_long = self.values.get("max_steps") == other.values.get("max_steps")
        return is_as_long and self.step >= other.step and self.history[: len(other.history)] == other.history

    def rows(self) -> list[Json]:
        """One for each step. Training and evaluation log theirs apart."""
        during, after = self._split_history()
        rows: dict[float, Json] = {}
        for row in during:
            rows.setdefault(row["step"], {}).update(row)
        # What was measured after training may be of the best model, and so not of the last step's.
        afterwards = after[:1] if self._best_step() is not None else after
        rows[self.step] = {name: value for row in afterwards for name, value in row.items()} | rows.get(self.step, {})
        total = {"total_steps": self.values["max_steps"]} if self.values.get("max_steps") else {}
        return [{**rows[step], "step": step, **total} for step in sorted(rows)]

    def result(self) -> Json:
        """The last value of each figure, for the model that the Trainer ended with."""
        during, after = self._split_history()
        best = self._best_step()
        loads_best = False if best is None else _loads_best_model(self)
        kept = self.step if best is None or loads_best is False else best
        rows = [*(row for row in during if row["step"] <= kept), *({**row, "step": kept} for row in after)]
        figures = {name: value for row in rows for name, value in row.items() if name != "step"}
        evaluated = max((row["step"] for row in rows if any(name.startswith("eval_") for name in row)), default=kept)
        doubts = {
            _UNFINISHED: loads_best is False and not after and not self._has_ended(),
            _EARLIER_EVALUATION: evaluated < kept,
            _BEST_ASSUMED: loads_best is None,
            _OTHER_RUN: self.beside_another_run,
        }
        own = {name: value for name in ("global_step", "best_metric") if (value := self.values.get(name)) is not None}
        warnings = [text for text, applies in doubts.items() if applies]
        return figures | own | {"kept_step": kept} | ({"warnings": warnings} if warnings else {})

    def _split_history(self) -> tuple[list[Json], list[Json]]:
        """The rows of training, and those from the summary that `train()` logs at its end."""
        rows, summary = self.history, {"train_loss", "train_runtime"}
        ends = (n for n, row in enumerate(rows) if row["step"] == self.step and summary <= row.keys())
        end = next(ends, len(rows))
        return rows[:end], rows[end:]

    def _best_step(self) -> int | None:
        found = _CHECKPOINT.search(str(self.values.get("best_model_checkpoint")).rpartition("/")[2])
        return int(found[1]) if found else None

    def _has_ended(self) -> bool:
        with contextlib.suppress(KeyError, TypeError):
            if self.values["stateful_callbacks"]["TrainerControl"]["args"]["should_training_stop"]:
                return True
        total = self.values.get("max_steps")
        return isinstance(total, int) and self.step >= total


def find_state(path: Path, default_name: str) -> TrainerState | None:
    """The state that a stage's `metrics` or `result` stands for, if any. Raises SeveralTrainers.

    That is if `path` is a trainer_state.json or a folder, or is the default file, which the stage has not written.
    """
    if path.name == default_name:
        if os.path.lexists(path):
            return None
        # A fixed path may be among other runs' folders.
        found = list(_output_dirs(path.parent, _DEEPEST if path.parent.parent.name == "stages" else 0))
    elif path.name == STATE_FILE or os.path.isdir(path):  # noqa: PTH112 - it never raises
        folder = path.parent if path.name == STATE_FILE else path
        found = list(_output_dirs(folder, 0)) or list(_output_dirs(folder, 0 if path.name == STATE_FILE else _DEEPEST))
    else:
        return None
    states = [state for files in found if (state := _latest(files))]
    if states[1:]:
        top = path.parent if path.name == default_name else path
        names = ", ".join(sorted(os.path.relpath(state.output_dir, top) for state in states)[:5])
        raise SeveralTrainers(
            f"several Trainers have saved there ({names}). Set the stage's `metrics` and `result` to the output_dir "
            "that counts, such as ${out:}/FOLDER"
        )
    return states[0] if states else None


def missing_figure_hint(figures: Json, name: str) -> str:
    """A sentence to append, for a stage whose result or metrics lack the figure."""
    if not figures:
        return (
            " A script writes result.json and metrics.jsonl in ${out:}. A Transformers or TRL script needs only "
            "output_dir: ${out:}, and a save_strategy other than no."
        )
    if name.startswith("eval_") and "epoch" in figures and not any(other.startswith("eval_") for other in figures):
        return (
            " A Trainer logs it only with an eval_dataset, and with eval_strategy set to steps or epoch. For an "
            "evaluation after training that save_metrics() wrote, set the stage's `result: ${out:}/all_results.json`."
        )
    return ""


def _output_dirs(top: Path, deepest: int) -> Iterator[list[Path]]:
    """For each folder that a Trainer may have saved in, its own states, then its checkpoints', highest first."""
    folders, room = deque([(top, 0)]), _MOST_ENTRIES
    while folders and room > 0:
        folder, depth = folders.popleft()
        own, checkpoints = [], []
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in itertools.islice(entries, _MOST_ENTRIES):
                room -= 1
                if entry.name in (STATE_FILE, KEPT_STATE_FILE):
                    own.append(Path(entry))
                elif found := _CHECKPOINT.fullmatch(entry.name):
                    checkpoints.append((int(found[1]), Path(entry, STATE_FILE)))
                elif depth < deepest and not entry.name.startswith(".") and entry.is_dir(follow_symlinks=False):
                    folders.append((Path(entry), depth + 1))
        if own or checkpoints:
            yield [*own, *(file for _, file in sorted(checkpoints, reverse=True))]


def _latest(files: list[Path]) -> TrainerState | None:
    """The one saved last, since a higher step may be an earlier attempt's. One that is half written is passed over."""
    stamps = {}
    for file in files:
        with contextlib.suppress(OSError):  # It is yet to be written, or has been rotated away.
            status = file.stat()
            stamps[file] = status.st_mtime_ns, status.st_size

    def first_whole(among: list[Path]) -> TrainerState | None:
        return next(filter(None, (_read(file, *stamps[file]) for file in among)), None)

    if (latest := first_whole(sorted(stamps, key=lambda file: -stamps[file][0]))) is None:
        return None
    highest = first_whole([file for file in stamps if _CHECKPOINT.fullmatch(file.parent.name)])
    # Copying a folder may reorder its files' times.
    for other in (highest, first_whole(list(stamps))):
        if other and other.values != latest.values and other.continues(latest):
            latest = other
    return replace(latest, beside_another_run=True) if highest and highest.step > latest.step else latest


@functools.lru_cache(maxsize=64)
def _read(file: Path, changed_at: int, size: int) -> TrainerState | None:
    try:
        values = finite_json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    if not isinstance(values, dict) or type(values.get("global_step")) is not int:
        return None
    if not isinstance(history := values.get("log_history"), list):
        return None
    rows = [row for row in history if isinstance(row, dict) and type(row.get("step")) in (int, float)]
    return TrainerState(file, changed_at, values | {"log_history": rows})


def _loads_best_model(state: TrainerState) -> bool | None:
    """`load_best_model_at_end`, which only the pickled arguments record. Their opcodes are read, and never run."""
    import pickletools  # Here, so that `status` starts without them.
    import zipfile

    for folder in (state.file.parent, state.output_dir / f"checkpoint-{state.step}", *state.output_dir.glob("*/")):
        with (
            contextlib.suppress(OSError, ValueError, StopIteration, zipfile.BadZipFile),
            zipfile.ZipFile(folder / "training_args.bin") as archive,
        ):
            pickled = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
            codes = itertools.dropwhile(lambda code: code[1] != "load_best_model_at_end", pickletools.genops(pickled))
            return next(code.name for code, _, _ in codes if code.name in ("NEWTRUE", "NEWFALSE")) == "NEWTRUE"
    return None
