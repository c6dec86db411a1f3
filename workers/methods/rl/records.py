"""The two records of an RL run: run.json while it goes on, and report.json at its end."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from statistics import fmean
from typing import TYPE_CHECKING

from workers.envs.registry import Resources
from workers.envs.settings import EnvSettings
from workers.envs.verifiers.process import bridge_to
from workers.envs.verifiers.settings import VerifiersOptions
from workers.methods.rl.options import EnvironmentOptions, Sampling
from workers.methods.rl.settings import RlSettings
from workers.stage.errors import StageError
from workers.stage.files import FORMAT_VERSION, JsonObject, read_jsonl, write_json
from workers.training.launch import is_main_process
from workers.training.metrics_log import run_id

if TYPE_CHECKING:
    from workers.models.policy import Policy

_REPORTED_SETTINGS = (
    *("method", "temperature", "rft_accept_exact_only", "rft_diversity_boost", "rft_diversity_threshold"),
    "rft_force_diverse_rollouts",
)
_ONLY_WHEN_HOSTED = ("user_id", "team_id", "cluster_id", "kind", "runs_ahead", "queue_reason", "notice")


class RunRecord(AbstractContextManager["RunRecord"]):
    """run.json: the run's settings and status, under the names that hosted training services use."""

    def __init__(self, settings: RlSettings) -> None:
        self._settings, self._path = settings, settings.output_dir / "run.json"
        self._created_at = _now()
        self._run: JsonObject = {}

    def start(self, policy: "Policy", total_steps: int, teacher: str | None, sampler: str) -> None:
        self._open(started=True)
        lora = policy.adapter and policy.adapter.peft_config["default"]
        known = {"base_model": policy.source.id, "lora_alpha": getattr(lora, "lora_alpha", None)}
        known |= {"max_steps": total_steps, "seq_len": policy.max_length, "teacher": teacher, "sampler": sampler}
        self._write(known | {"status": "RUNNING", "started_at": self._run["started_at"] or _now()})

    def amend(self, changes: JsonObject) -> None:
        if self._run:
            self._write(changes)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._run:
            if not is_main_process():
                return
            # An attempt that never began leaves a finished run's status alone.
            if (self._settings.output_dir / "result.json").exists():
                if error is None:
                    self._record_finished()
                return
            self._open()
        if error is None:
            self._write({"status": "COMPLETED", "completed_at": _now()})
        elif isinstance(error, SystemExit | KeyboardInterrupt):
            self._write({"status": "STOPPED", "completed_at": None})
        elif isinstance(error, Exception):
            self._write({"status": "FAILED", "completed_at": _now()} | _failure(error))

    def _record_finished(self) -> None:
        """The result may be that of a run with a lower limit, or of an attempt that was killed just after it."""
        self._run, described = self._stored(), _described(self._settings)
        if self._run and self._run["run_config"] != described["run_config"]:
            self._write({name: described[name] for name in ("name", "run_config")})
        if self._run and self._run["status"] != "COMPLETED":
            self._write({"status": "COMPLETED", "completed_at": _now()})

    def _stored(self) -> JsonObject:
        return json.loads(self._path.read_text(encoding="utf-8"))["run"] if self._path.exists() else {}

    def _open(self, started: bool = False) -> None:
        self._run = {"id": run_id(self._settings.output_dir), **_described(self._settings, started)}
        self._run |= dict.fromkeys(("started_at", "completed_at", "error_message", "failure_analysis"))
        self._run["created_at"] = self._created_at
        earlier = self._stored()
        if earlier.get("id") == self._run["id"]:
            self._run |= {name: earlier[name] for name in ("created_at", "started_at")}

    def _write(self, changes: JsonObject) -> None:
        self._run |= changes | {"updated_at": _now()}
        write_json(self._path, {"schema_version": FORMAT_VERSION, "run": self._run})


def _described(settings: RlSettings, started: bool = False) -> JsonObject:
    """Only a run that has `started` asks its environments for their versions: they may be why it has not."""
    evaluation, validation, buffer = settings.eval, settings.validation, settings.buffer
    same_names = (
        *("rollouts_per_example", "batch_size", "learning_rate", "max_inflight_rollouts", "oversampling_factor"),
        *("max_async_level", "wandb_entity", "wandb_project", "wandb_run_name"),
    )
    eval_config = evaluation.model_dump() | {
        "sampling": _sampling(evaluation.sampling),
        "environments": [
            _environment(name, own, settings.env, started) | {"sampling": _sampling(own.sampling)}
            for name, own in evaluation.environments.items()
        ],
    }
    val_config = validation.model_dump() | {"sampling": _sampling(validation.sampling)}
    has_buffer = buffer.easy_threshold is not None or buffer.hard_threshold is not None
    return {
        "name": settings.wandb_run_name or settings.output_dir.resolve().name,
        "status": None,
        **dict.fromkeys((*_ONLY_WHEN_HOSTED, "base_model", "teacher", "lora_alpha", "sampler")),
        **{name: getattr(settings, name) for name in same_names},
        "seq_len": settings.max_length,
        "max_steps": min(settings.max_steps, settings.step_cap or settings.max_steps),
        "max_tokens": settings.reply_tokens,
        "loss": "rl" if settings.reward_weight else "distillation",
        "environments": [_environment(name, own, settings.env, started) for name, own in settings.environments.items()],
        "eval_config": eval_config if evaluation.environments else None,
        "val_config": val_config if validation.interval else None,
        "buffer_config": buffer.model_dump() if has_buffer else None,
        "run_config": settings.keyed_values(),
    }


def _environment(name: str, options: EnvironmentOptions, task: EnvSettings, started: bool) -> JsonObject:
    entry = {
        **dict.fromkeys(("id", "version", "version_id", "visibility")),
        "name": name,
        "args": {"split": options.split, **({"where": options.where} if options.where else {}), **options.args},
        **options.model_dump(exclude={"split", "where", "args"}),
    }
    if not isinstance(outside := options.scoring(task).environment, VerifiersOptions):
        return entry
    version = bridge_to(outside).description()["version"] if started else outside.version
    # `args` are the environment's own, so that they can be given to it again. Ours move beside them.
    ours = {"split": None if options.has_own_problems else options.split, "where": options.where}
    return entry | ours | {"id": outside.verifiers, "version": version, "args": outside.args}


def _sampling(sampling: Sampling) -> JsonObject:
    template = {"chat_template_kwargs": sampling.chat_template_kwargs}
    return {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens, "extra_body": template}


def _failure(error: Exception) -> JsonObject:
    out_of_memory = isinstance(error, MemoryError) or "out of memory" in str(error).lower()
    advice = "Out of memory. Lower rl.micro_batch_tokens, rl.sample_batch_size or rl.vllm_memory, and run it again."
    message = str(error) if isinstance(error, StageError) else repr(error)
    return {"error_message": message, "failure_analysis": advice if out_of_memory else None}


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")


def write_report(
    settings: RlSettings, resources: Resources, epochs: float, gpu: str | None, stop_reason: str | None
) -> None:
    """report.json: the run's settings, its metrics for each epoch, and why it ended. `epochs` were planned."""
    logged = (row for row in read_jsonl(settings.output_dir / "metrics.jsonl") if row["step"])
    used = ("epoch", "peak_memory_gb", "reward/all/mean", "loss", "grad_norm", "accuracy/all")  # The file may be huge.
    rows = [{name: row[name] for name in used if name in row} for row in logged]
    plugin, peak = settings.env.plugin, max((row["peak_memory_gb"] for row in rows), default=None)
    config = {
        "group_size": settings.rollouts_per_example,
        "lr": settings.learning_rate,
        "epochs": int(epochs) if float(epochs).is_integer() else epochs,
        "max_steps_per_traj": plugin.max_turns if plugin else None,
        "temp_start": settings.temp_start or settings.temperature,
        "temp_end": settings.temp_end or settings.temperature,
        "clip_grad": settings.max_grad_norm,
        "question_batch": settings.groups_in_a_batch,
    }
    begun = sorted({row["epoch"] for row in rows if "epoch" in row} | resources.epochs())
    report = {
        "schema_version": FORMAT_VERSION,
        "config": config | {name: getattr(settings, name) for name in _REPORTED_SETTINGS},
        "rewards": plugin.reward_weights if plugin else settings.env.weights(),
        "epochs": [_epoch(epoch, [row for row in rows if row.get("epoch") == epoch], resources) for epoch in begun],
        **resources.report(),
        "peak_vram_gb": f"{peak:.1f}" if gpu and peak is not None else None,
        "gpu": gpu,
        "version": f"v{FORMAT_VERSION}",
        "stopped_early": stop_reason is not None,
        "stop_reason": stop_reason,
    }
    write_json(settings.output_dir / "report.json", report)


def _epoch(epoch: int, rows: Sequence[JsonObject], resources: Resources) -> JsonObject:
    def mean(key: str, of: Sequence[JsonObject] = rows, times: float = 1) -> float | None:
        values = [row[key] for row in of if row[key] is not None]
        return times * fmean(values) if values else None

    return {
        "epoch": epoch,
        "avg_reward": mean("reward/all/mean"),
        "avg_loss": mean("loss", [row for row in rows if row["grad_norm"]]),
        "accuracy": mean("accuracy/all", times=100),
        **resources.report(epoch),
    }
