"""Judges what the user wrote against the trials that it gave: secrets, nulls, spellings, and settings nothing reads."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from orchestrator.errors import UsageError
from orchestrator.plan.apps.review import Apps
from orchestrator.plan.composer import Composer
from orchestrator.plan.modes import review_modes
from orchestrator.plan.overrides import Override
from orchestrator.plan.plan import Trial
from orchestrator.plan.rewritten import file_spellings, refuse_nulls, refuse_respelt_arguments, review_spellings
from orchestrator.plan.secrets import refuse_secrets
from orchestrator.plan.slurm import SlurmSettings, refuse_conflicts
from orchestrator.plan.spellings import NAME, Spelling
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.trials import Case
from orchestrator.plan.unread import Readers
from orchestrator.records import Json


@dataclass(frozen=True)
class Review:
    """Its methods raise for what must be refused, and return notices."""

    composer: Composer
    apps: Apps
    cases: list[Case]
    axes: list[Override]
    labels: Collection[str]
    """The settings that the manifest reads."""

    def of_launch(self, trials: list[Trial], command_line: list[Override], spellings: Iterable[Spelling]) -> list[str]:
        files = self.composer.files
        for name in files.used:
            refuse_secrets(f"{files.describe(name)}: ", files.loaded[name][0].items())
            refuse_respelt_arguments(f"{files.describe(name)}: ", files.loaded[name][0])
        specs = (spec for trial in trials for stage in trial.stages.values() for spec in (stage, *stage.services))
        passed = {repr(own): own for own in map(_passed_values, specs)}
        refuse_secrets("", passed.values())
        refuse_nulls(trials, files)
        readers, from_cases = self._readers(trials), [override for case in self.cases for override in case.overrides]
        return [
            *review_spellings(trials, self._placed(spellings), files),
            *self.apps.review(trials, [*command_line, *self.axes, *from_cases], self.composer.routing),
            *readers.review_overrides([*command_line, *self.axes]),
            *readers.review_files(from_cases),
            *review_modes(trials, files),
        ]

    def of_rerun(self, trials: list[Trial], overrides: list[Override]) -> list[str]:
        """A rerun finishes a launch that was accepted, so only its own overrides are judged."""
        refuse_secrets_in(overrides)
        refuse_nulls(trials, self.composer.files, only={override.key for override in overrides})
        spellings = self._placed(spelling for override in overrides for spelling in override.spellings)
        notices = review_spellings(trials, spellings, self.composer.files)
        notices += self.apps.review(trials, overrides, self.composer.routing)
        return [*notices, *self._readers(trials).review_overrides(overrides)]

    def _placed(self, spellings: Iterable[Spelling]) -> list[Spelling]:
        """A value for a Hydra app is judged where the stage has it."""
        return [s if s.key == NAME else replace(s, key=self.composer.routing.place(s.key)) for s in spellings]

    def _readers(self, trials: list[Trial]) -> Readers:
        conditions = [key for case in self.cases for key in case.when]
        return Readers(self.composer, trials, conditions, self.labels, [axis.key for axis in self.axes])


def review_slurm(composer: Composer, given: list[Override], slurm: SlurmSettings | None, gpus: int | None) -> list[str]:
    """A sweep that was meant for Slurm must not run on the login node unnoticed. `gpus` is `cluster.gpus`."""
    wide = composer.sweep_wide(given)
    config = composer.with_overrides(wide)
    if slurm:
        refuse_conflicts(slurm, gpus, file_spellings(composer.files, config))
        return []
    if composer.composition(wide).choices.get("cluster") == "slurm":
        if not any(override.key == "cluster.address" for override in given):
            raise UsageError(
                f"cluster=slurm, but cluster.address is {config['cluster'].get('address')}. Take that out."
            )
    elif any(override.key in ("cluster", "cluster.address") for override in given):
        return []
    elif first := next((override for override in given if override.key.startswith("cluster.slurm")), None):
        raise UsageError(f"{first.source} has no effect without cluster=slurm. Add that.")
    return ["cluster.slurm applies only with cluster=slurm."] * bool(config["cluster"].get("slurm"))


def refuse_secrets_in(overrides: list[Override]) -> None:
    refuse_secrets("", [(override.key, value) for override in overrides for value in override.values])


def _passed_values(stage: StageSpec) -> tuple[str, Json]:
    return stage.place, {"cmd": list(stage.cmd), "args": stage.args, "env": stage.env}
