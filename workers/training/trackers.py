"""The services that get a copy of a stage's metrics."""

import fcntl
import importlib
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol
from urllib.parse import unquote

from workers.stage.files import JsonObject

if TYPE_CHECKING:  # The GPU check trains where pydantic is not installed.
    from workers.training.settings import TrainingSettings

_PATIENCE_SECONDS = 30
_MLFLOW_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # With MLflow's own limits, a server that hangs would hold up training for a quarter of an hour.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": str(_PATIENCE_SECONDS),
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
}


class Tracker(Protocol):
    def log(self, step: int, numbers: dict[str, float]) -> None: ...

    def close(self, error: BaseException | None) -> None: ...


class Wandb:
    """In a sweep, the run's group, job type and default name come from W&B's own variables."""

    def __init__(self, settings: "TrainingSettings", run_id: str, config: JsonObject) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        self._client = wandb = importlib.import_module("wandb")
        waits = dict.fromkeys(("init_timeout", "login_timeout", "finish_timeout"), _PATIENCE_SECONDS)
        self._run = wandb.init(
            entity=settings.wandb_entity,
            project=settings.wandb_project,
            name=settings.wandb_run_name,
            id=run_id,
            resume="allow",
            dir=settings.output_dir,
            config=config | ({"trial": trial} if (trial := _trial_settings()) else {}),
            # The stage's folder may be moved or copied, which links would not survive.
            settings=wandb.Settings(console="off", symlink=False, **waits),
        )
        # W&B's own step cannot go back, as a run does when it resumes from an earlier checkpoint.
        self._run.define_metric("*", step_metric="step")

    def log(self, step: int, numbers: dict[str, float]) -> None:
        self._run.log({"step": step, **numbers})

    def close(self, error: BaseException | None) -> None:
        self._run.finish(exit_code=1 if error else 0)
        self._client.teardown()


class Mlflow:
    def __init__(self, settings: "TrainingSettings", run_id: str, config: JsonObject) -> None:
        for variable, value in _MLFLOW_DEFAULTS.items():
            os.environ.setdefault(variable, value)
        mlflow = importlib.import_module("mlflow")
        self._entities = importlib.import_module("mlflow.entities")
        with _one_at_a_time(mlflow.get_tracking_uri()):
            self._client = client = mlflow.MlflowClient()
        experiment = self._experiment_id(settings.mlflow_experiment or "")
        labels = {name: os.environ.get(f"ORCHESTRATOR_{name.upper()}") for name in ("sweep", "stage")}
        tags = {name: value for name, value in labels.items() if value} | {"stage_run_id": run_id}
        name = os.environ.get("ORCHESTRATOR_RUN_NAME") or settings.output_dir.resolve().name
        # MLflow chooses its own ids, so an earlier attempt's run is found by ours.
        earlier = client.search_runs([experiment], f"tags.stage_run_id = '{run_id}'", max_results=1)
        run = earlier[0] if earlier else client.create_run(experiment, tags=tags, run_name=name)
        self._id = run.info.run_id
        client.update_run(self._id, status="RUNNING")
        values = config | {f"trial.{axis}": value for axis, value in _trial_settings().items()}
        texts = {_mlflow_name(k): v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}
        new = [self._entities.Param(name, text) for name, text in texts.items() if name not in run.data.params]
        client.log_batch(self._id, params=new, synchronous=True)

    def log(self, step: int, numbers: dict[str, float]) -> None:
        now = round(time.time() * 1000)
        metrics = [self._entities.Metric(_mlflow_name(name), float(n), now, step) for name, n in numbers.items()]
        self._client.log_batch(self._id, metrics=metrics)

    def close(self, error: BaseException | None) -> None:
        status = "FINISHED" if error is None else "FAILED" if isinstance(error, Exception) else "KILLED"
        self._client.set_terminated(self._id, status)

    def _experiment_id(self, name: str) -> str:
        if not (experiment := self._client.get_experiment_by_name(name)):
            try:
                return str(self._client.create_experiment(name))
            except Exception:  # Another trial may have made it meanwhile.
                if not (experiment := self._client.get_experiment_by_name(name)):
                    raise
        return str(experiment.experiment_id)


class TensorBoard:
    def __init__(self, output_dir: Path, first_step: int) -> None:
        writer = importlib.import_module("torch.utils.tensorboard").SummaryWriter
        self._writer = writer(str(output_dir / "tensorboard"), purge_step=first_step)
        if trial := _trial_settings():
            self._writer.add_text("trial", f"    {json.dumps(trial)}", first_step)  # Indented, it is not Markdown.

    def log(self, step: int, numbers: dict[str, float]) -> None:
        for name, value in numbers.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()

    def close(self, error: BaseException | None) -> None:
        self._writer.close()


def drop_wandb_links(output_dir: Path) -> None:
    """W&B links to a log in its cache, which other runs write too. Each line there would change this stage's result."""
    for link in output_dir.glob("wandb/*/logs/*"):
        if link.is_symlink():
            link.unlink()


@contextmanager
def _one_at_a_time(uri: str) -> Iterator[None]:
    """MLflow takes no lock while it makes the tables of a SQLite store, so trials that start together would fail."""
    if not uri.startswith("sqlite:///"):
        yield
        return
    lock = Path(f"{unquote(uri.removeprefix('sqlite:///').partition('?')[0])}.lock")
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def _trial_settings() -> JsonObject:
    """The values of the sweep's axes. Empty for a command that was run by hand."""
    return dict(json.loads(os.environ.get("ORCHESTRATOR_PARAMS") or "{}"))


def _mlflow_name(name: str) -> str:
    """MLflow refuses other characters, such as that of `avg@1`."""
    return re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_"))
