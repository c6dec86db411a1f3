"""Sweeps from Python. Whatever reads a config runs in a child process, so this never imports Hydra or Ray."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator.child import call
from orchestrator.errors import UsageError
from orchestrator.formatting import counted, stage_name
from orchestrator.records import Goal, Json, Manifest, StageRow, SweepStatus, TrialState
from orchestrator.redaction import redacted
from orchestrator.store.layout import Root
from orchestrator.store.manifest import current_manifest, started_sweep
from orchestrator.store.ranking import deciding_gates_of
from orchestrator.store.whole_sweep import whole_sweep

if TYPE_CHECKING:
    from orchestrator.run.preview_records import Preview


@dataclass(frozen=True, repr=False)
class Status:
    """A sweep at one moment."""

    ok: bool
    """Whether it has ended well. After `run` or `rerun`, whether the command line would have exited 0."""
    manifest: Manifest
    """As in `status.json`."""

    @property
    def name(self) -> str:
        return self.manifest["sweep"]

    @property
    def state(self) -> SweepStatus:
        return self.manifest["status"]

    @property
    def folder(self) -> Path:
        """The sweep's own, with `trials/`, `report.html` and any `best/`."""
        return Root(Path(self.manifest["root"])).sweep(self.name).folder

    @property
    def best(self) -> str | None:
        """The id of the best trial so far."""
        return whole_sweep(self.manifest)["best_run_id"]

    @property
    def trials(self) -> dict[str, TrialState]:
        """The state of each trial of the last launch, by its id."""
        return {trial["id"]: trial["state"] for trial in self.manifest["trials"]}

    @property
    def failures(self) -> list[str]:
        """A line for each stage that has failed, and for each required gate that does not hold."""
        lines = [f"{stage_name(stage)}: {stage['error_message']}" for stage in self._failed_stages()]
        for name, holds in deciding_gates_of(whole_sweep(self.manifest)).items():
            if holds is False or (holds is None and self.state == "failed"):
                lines.append(f"gate {name}: {'failed' if holds is False else 'nothing measured it'}")
        return lines

    def _failed_stages(self) -> list[StageRow]:
        return [stage for stage in self.manifest["stages"] if stage["state"] == "failed"]

    def __repr__(self) -> str:
        done = f"{len(self.manifest['completed_run_ids'])} of {counted(len(self.trials), 'trial')} done"
        failed = f", {counted(len(stages), 'stage')} failed" if (stages := self._failed_stages()) else ""
        return f"<Status of {self.name}: {self.state}, {done}{failed}" + (f", best {self.best}>" if self.best else ">")


class Sweep:
    """`sweeps/NAME.yaml` in the folder `cwd`, or a shipped sweep, with overrides as on the command line.

    Making one reads nothing. Each method reads the files as they are then, and raises `UsageError` for a bad config.
    `root` is where the results go, from `cwd`. By default the config says, and it says `outputs` unless told otherwise.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        overrides: Iterable[str] = (),
        root: str | os.PathLike[str] | None = None,
        cwd: str | os.PathLike[str] = ".",
    ) -> None:
        self.name = os.fspath(name).removeprefix("sweeps/").removesuffix(".yaml").removesuffix(".yml")
        self.overrides = _texts("overrides", overrides, "lr=0.1,0.3")
        self.cwd = Path(cwd).expanduser().resolve()
        self.root = None if root is None else (self.cwd / Path(root).expanduser()).resolve()
        self._launched: tuple[Root, str] | None = None
        if chosen := [text for text in self.overrides if text.lstrip("+").startswith("sweep=")]:
            raise UsageError(f"{chosen[0]}: the sweep is {self.name} already. Take it out of the overrides.")

    def __repr__(self) -> str:
        root = f", root={str(self.root)!r}" if self.root else ""
        overrides = [re.sub(r"(?s)(sweep\.notify[.\d]*=).*", r"\1***", redacted(text)) for text in self.overrides]
        return f"Sweep({self.name!r}, {overrides!r}{root}, cwd={str(self.cwd)!r})"

    def plan(self) -> "Preview":
        """What a launch would run or reuse, and how long it would take. Nothing runs."""
        preview: Preview = call("plan", self, cwd=self.cwd)
        return preview

    def run(self, *, quiet: bool = False) -> Status:
        """Runs whatever is not up to date, and prints a line for each event unless `quiet`.

        A failed stage raises nothing: see `ok`. `KeyboardInterrupt` is raised once every command has stopped.
        """
        words = [f"+sweep={self.name}", *self.overrides, *(["--root", str(self.root)] if self.root else [])]
        return self._ended(*call("run", self, words, cwd=self.cwd, quiet=quiet))

    def rerun(
        self,
        overrides: Iterable[str] = (),
        *,
        trials: Iterable[str] = (),
        force: Iterable[str] = (),
        quiet: bool = False,
    ) -> Status:
        """Runs what failed or never ran, from the last launch's saved config.

        `overrides` apply to the stages that it runs, `trials` are globs of ids, and the stages in `force` run anew.
        """
        overrides = _texts("overrides", overrides, "batch_size=2")
        trials, force = _texts("trials", trials, "lr-0.1*"), _texts("force", force, "train")
        root, name = self._locate()
        flags = [*(f"--trial={glob}" for glob in trials), *(f"--force={stage}" for stage in force)]
        words = ["rerun", name, *overrides, *flags, "--root", str(root.folder)]
        return self._ended(*call("rerun", root, name, overrides, trials, force, words, cwd=self.cwd, quiet=quiet))

    def cancel(self) -> Status:
        """Stops it if it is running, in any thread or process, and waits until its commands have ended."""
        root, name = self._locate()
        call("cancel", root, name, cwd=self.cwd, quiet=True)
        return _status(root, name)

    def status(self) -> Status:
        """How it stands now, running or not."""
        return _status(*self._locate())

    def results(self, metrics: Iterable[str] = (), goal: Goal | None = None) -> list[Json]:
        """The rows of `results --format json`, best first. `metrics` and `goal` are its `--metric` and `--goal`."""
        from orchestrator.store.results import result_rows

        if goal not in (None, "max", "min"):
            raise UsageError(f"goal: expected 'max' or 'min', not {goal!r}.")
        metrics = _texts("metrics", metrics, "train.loss")
        root, name = self._locate()
        return result_rows(root, [name], metrics, goal)

    def _locate(self) -> tuple[Root, str]:
        """Its root and its name there, both of which the config may set."""
        return self._launched or call("locate", self, cwd=self.cwd)

    def _ended(self, outcome: str, manifest: Manifest) -> Status:
        self._launched = Root(Path(manifest["root"])), manifest["sweep"]
        return Status(outcome == "ok", manifest)


def _status(root: Root, name: str) -> Status:
    manifest = current_manifest(root, started_sweep(root, name, wait=True))
    return Status(manifest["status"] == "ok", manifest)


def _texts(name: str, given: Iterable[str], example: str) -> tuple[str, ...]:
    """One string would be taken letter by letter, and a mapping would lose its values."""
    if isinstance(given, Iterable) and not isinstance(given, str) and not hasattr(given, "keys"):
        texts = tuple(given)
        if all(isinstance(text, str) for text in texts):
            return texts
    raise UsageError(f"{name}: expected a list of strings, such as [{example!r}].")
