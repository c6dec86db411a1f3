"""Copies metrics to Weights & Biases and TensorBoard. metrics.jsonl is the record, so no failure here ends training."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings


_WANDB_PATIENCE_SECONDS = 30


class _Wandb:
    def __init__(self, settings: "TrainingSettings", run_id: str, first_step: int, config: dict[str, Any]) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._client = wandb = importlib.import_module("wandb")
        waits = dict.fromkeys(("init_timeout", "login_timeout", "finish_timeout"), _WANDB_PATIENCE_SECONDS)
        self._run = wandb.init(
            entity=settings.wandb_entity,
            project=settings.wandb_project,
            name=settings.wandb_run_name,
            id=run_id,
            resume="allow",
            dir=settings.output_dir,
            config=config,
            # The stage's folder may be moved or copied, which links would not survive.
            settings=wandb.Settings(console="off", symlink=False, **waits),
        )
        # W&B's own step cannot go back, as a run does when it resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def close(self, succeeded: bool) -> None:
        self._run.finish(exit_code=0 if succeeded else 1)
        self._client.teardown()


class _TensorBoard:
    def __init__(self, settings: "TrainingSettings", run_id: str, first_step: int, config: dict[str, Any]) -> None:
        writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = writer(str(settings.output_dir / "tensorboard"), purge_step=first_step)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, succeeded: bool) -> None:
        self._writer.close()


class Trackers:
    def __init__(self, settings: "TrainingSettings", run_id: str, first_step: int, config: dict[str, Any]) -> None:
        self._open: dict[str, _Wandb | _TensorBoard] = {}
        self._failed: set[str] = set()
        if settings.wandb_project:
            with self._forgiving("Weights & Biases"):
                self._open["Weights & Biases"] = _Wandb(settings, run_id, first_step, config)
        if settings.tensorboard:
            with self._forgiving("TensorBoard"):
                self._open["TensorBoard"] = _TensorBoard(settings, run_id, first_step, config)

    def log(self, row: dict[str, Any]) -> None:
        numbers = {name: value for name, value in row.items() if isinstance(value, int | float) and name != "step"}
        for name, tracker in self._open.items():
            if name not in self._failed:
                with self._forgiving(name):
                    tracker.log(row["step"], numbers)

    def close(self, succeeded: bool) -> None:
        for name, tracker in self._open.items():
            with self._forgiving(name):
                tracker.close(succeeded)

    @contextmanager
    def _forgiving(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self._failed:
                print(f"Going on without {name}, which failed: {type(error).__name__}: {error}", flush=True)
            self._failed.add(name)
