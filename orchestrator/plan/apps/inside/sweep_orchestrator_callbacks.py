"""Hydra callbacks that run inside a user's app.

The app's own interpreter imports this file, from a folder on PYTHONPATH, so it imports nothing of ours.
"""

from __future__ import annotations

import dataclasses
import importlib.util
import json
import math
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra import compose
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf


class Result(Callback):
    """Writes what the app returns to result.json in its run folder."""

    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._file = Path(config.hydra.run.dir, "result.json").absolute()
        self._before = _changed_at(self._file)

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if job_return.status != JobStatus.COMPLETED or os.environ.get("LOCAL_RANK", "0") != "0":
            return
        if job_return.return_value is None:  # Its own file, or a Trainer's state, may be the result.
            return
        try:
            # A file from before the job is an earlier attempt's, or a shorter run's.
            own = json.loads(self._file.read_bytes()) if _changed_at(self._file) not in (None, self._before) else {}
            partial = self._file.with_name(f".result-{os.getpid()}.partial")
            partial.write_text(json.dumps({**own, **_result_of(job_return.return_value)}))
            partial.replace(self._file)
        except Exception as error:  # Hydra would only warn of it, and exit 0.
            sys.exit(f"What the app returned cannot be put in {self._file}: {error}")


def _changed_at(file: Path) -> int | None:
    return file.stat().st_mtime_ns if file.exists() else None


def _result_of(returned: object) -> dict[str, Any]:
    said: dict[str, list[str]] = {"alerts": [], "warnings": []}

    def plain(value: Any, name: str) -> Any:
        if dataclasses.is_dataclass(value):
            value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        elif hasattr(value, "_asdict"):
            value = value._asdict()
        elif hasattr(value, "tolist"):  # A tensor, an array or one of NumPy's numbers.
            value = value.tolist()
        if isinstance(value, Mapping):
            return {str(key): plain(item, f"{name}.{key}".lstrip(".")) for key, item in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, (str, bytes)):
            return [plain(item, name) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            said["alerts"].append(f"The app returned {value} as {name or 'value'}.")
        elif value is None or isinstance(value, (str, int, float)):
            return value
        elif isinstance(value, os.PathLike):
            return str(value)
        else:
            said["warnings"].append(
                f"The app returned a {type(value).__name__} as {name or 'value'}, which is no number."
            )
        return None

    value = plain(returned, "")
    result = value if isinstance(value, dict) else {"value": value}
    if isinstance(value, list):  # As for a search with several objectives.
        result |= {f"value_{number}": item for number, item in enumerate(value[:16])}
    for kind, sentences in said.items():
        if sentences and isinstance(own := result.get(kind, []), list):
            result[kind] = [*own, *dict.fromkeys(sentences)]
    return result


class Probe(Callback):
    """Describes the app's config, composes it under each list of overrides, and ends the process.

    It does so as it is made, which is before any callback of the app's own is called.
    """

    def __init__(self, folder: str, config_name: str | None) -> None:
        composed = compose(config_name, _request(folder)["needed"], return_hydra_config=True)
        config: Any = OmegaConf.to_container(composed)
        hydra = config.pop("hydra")
        sources = [source for source in hydra["runtime"]["config_sources"] if source["provider"] != "hydra"]
        trials = [_composed(config_name, overrides) for overrides in _request(folder)["trials"]]
        answer = {
            "config": config,
            "groups": _groups(""),
            "choices": hydra["runtime"]["choices"],
            "sweeper": hydra["sweeper"],
            "folders": [path for source in sources for path in _folders(source["schema"], source["path"])],
            "script": getattr(sys.modules["__main__"], "__file__", None),
            "errors": [trial if isinstance(trial, str) else None for trial in trials],
            "trials": [trial for trial in trials if not isinstance(trial, str)],
        }
        partial = Path(folder, str(os.getpid()))
        partial.write_text(json.dumps(answer, default=lambda value: getattr(value, "name", str(value))))
        partial.replace(Path(folder, "answer.json"))
        os._exit(0)


def _request(folder: str) -> Any:
    return json.loads(Path(folder, "request.json").read_bytes())


def _groups(parent: str) -> dict[str, list[str]]:
    loader = GlobalHydra.instance().config_loader()
    found: dict[str, list[str]] = {}
    # With config_path=".", every folder of the project is a group, and its data may lie deep.
    for name in loader.get_group_options(parent, ObjectType.GROUP) if parent.count("/") < 2 else ():
        group = f"{parent}/{name}".lstrip("/")
        if group not in ("hydra", "outputs", "multirun") and not name.startswith("."):
            found |= {group: loader.get_group_options(group), **_groups(group)}
    return {group: options for group, options in found.items() if options}


def _folders(scheme: str, path: str) -> list[str]:
    if scheme != "pkg":
        return [path] if scheme == "file" else []
    try:
        spec = importlib.util.find_spec(path.replace("/", ".").strip("."))
    except (ImportError, ValueError):
        return []
    return list(spec.submodule_search_locations or ()) if spec else []


def _composed(config_name: str | None, overrides: list[str]) -> object:
    """The config, or Hydra's error."""
    try:
        return OmegaConf.to_container(compose(config_name, overrides))
    except Exception as error:
        return "\n".join(str(part) for part in (error, error.__cause__) if part and str(part))
