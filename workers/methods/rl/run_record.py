"""run.json: an RL run's settings and status, under the names that hosted training services use."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

from workers.methods.rl.options import EnvironmentOptions, Sampling
from workers.methods.rl.settings import RlSettings
from workers.stage.errors import StageError
from workers.stage.files import FORMAT_VERSION, write_json
from workers.training.metrics_log import run_id

_ONLY_WHEN_HOSTED = ("user_id", "team_id", "cluster_id", "kind", "runs_ahead", "queue_reason", "notice")


class RunRecord:
    def __init__(self, settings: RlSettings) -> None:
        self._settings, self._path = settings, settings.output_dir / "run.json"
        self._created_at = _now()
        self._run: dict[str, Any] = {}

    def start(self, known: dict[str, Any]) -> None:
        """Training begins. `known` is what only the loaded model tells."""
        self._open()
        self._write(known | {"status": "RUNNING", "started_at": self._run["started_at"] or _now()})

    def amend(self, changes: dict[str, Any]) -> None:
        if self._run:
            self._write(changes)

    def end(self, status: str, error: BaseException | None = None) -> None:
        if not self._run:
            # An attempt that never began leaves a finished run's record alone, and only the first rank keeps one.
            if (self._settings.output_dir / "result.json").exists() or os.environ.get("RANK", "0") != "0":
                return
            self._open()
        changes: dict[str, Any] = {"status": status, "completed_at": None if status == "STOPPED" else _now()}
        if error:
            changes["error_message"] = str(error) if isinstance(error, StageError) else repr(error)
            changes["failure_analysis"] = _analysis(error)
        self._write(changes)

    def _open(self) -> None:
        self._run = {"id": run_id(self._settings.output_dir), **_described(self._settings)}
        self._run |= dict.fromkeys(("started_at", "completed_at", "error_message", "failure_analysis"))
        self._run["created_at"] = self._created_at
        earlier = json.loads(self._path.read_text(encoding="utf-8"))["run"] if self._path.exists() else {}
        if earlier.get("id") == self._run["id"]:
            self._run |= {name: earlier[name] for name in ("created_at", "started_at")}

    def _write(self, changes: dict[str, Any]) -> None:
        self._run |= changes | {"updated_at": _now()}
        write_json(self._path, {"schema_version": FORMAT_VERSION, "run": self._run})


@contextmanager
def recorded(settings: RlSettings) -> Iterator[RunRecord]:
    record = RunRecord(settings)
    try:
        yield record
    except (SystemExit, KeyboardInterrupt):
        record.end("STOPPED")
        raise
    except Exception as error:
        record.end("FAILED", error)
        raise
    record.end("COMPLETED")


def _described(settings: RlSettings) -> dict[str, Any]:
    evaluation, validation, buffer = settings.eval, settings.validation, settings.buffer
    same_names = (
        *("rollouts_per_example", "batch_size", "learning_rate", "max_inflight_rollouts", "oversampling_factor"),
        *("max_async_level", "wandb_entity", "wandb_project", "wandb_run_name"),
    )
    eval_config = evaluation.model_dump() | {
        "sampling": _sampling(evaluation.sampling),
        "environments": [
            _environment(name, own) | {"sampling": _sampling(own.sampling)}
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
        "environments": [_environment(name, own) for name, own in settings.environments.items()],
        "eval_config": eval_config if evaluation.environments else None,
        "val_config": val_config if validation.interval else None,
        "buffer_config": buffer.model_dump() if has_buffer else None,
        "run_config": settings.keyed_values(),
    }


def _environment(name: str, options: EnvironmentOptions) -> dict[str, Any]:
    return {
        **dict.fromkeys(("id", "version", "version_id", "visibility")),
        "name": name,
        "args": {"split": options.split, **({"where": options.where} if options.where else {}), **options.args},
        **options.model_dump(exclude={"split", "where", "args"}),
    }


def _sampling(sampling: Sampling) -> dict[str, Any]:
    template = {"chat_template_kwargs": sampling.chat_template_kwargs}
    return {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens, "extra_body": template}


def _analysis(error: BaseException) -> str | None:
    if isinstance(error, MemoryError) or "out of memory" in str(error).lower():
        return "Out of memory. Lower rl.micro_batch_tokens, rl.sample_batch_size or rl.vllm_memory, and run it again."
    return None


def _now() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
