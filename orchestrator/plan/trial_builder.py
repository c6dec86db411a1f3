"""From one trial's overrides to its stages."""

from collections.abc import Callable
from dataclasses import replace

from orchestrator.errors import UsageError
from orchestrator.plan.composer import Composer
from orchestrator.plan.overrides import Override, assigned, has, parse_override
from orchestrator.plan.plan import Params, Trial
from orchestrator.plan.resolution import Resolved, with_commands_split
from orchestrator.plan.rewritten import file_spellings, with_words_as_typed
from orchestrator.plan.schema import Texts, entries, not_a_choice, read, read_mapping
from orchestrator.plan.spellings import Spelling
from orchestrator.plan.stage import StageSpec
from orchestrator.plan.wiring import wire

LABELS = {
    "model_id": "model.id",
    "budget": "budget.name",
    "device": "device",
    "training_mode": "training_mode",
    "artifact_repo_id": "artifact_repo_id",
    "caveat": "sweep.caveat",
}


class TrialBuilder:
    def __init__(self, composer: Composer, notify: Callable[[str], None]) -> None:
        self.has_gpus: Callable[[], bool] = lambda: False
        self.spellings: dict[Spelling, None] = {}
        """Those in all the trials so far."""
        self._composer = composer
        self._notify = notify
        self._resolved = Resolved({})

    def build(self, trial_id: str, params: Params, overrides: list[Override]) -> Trial:
        own_id = Override("trial.id", (trial_id,), "trial", adds=True)
        config = assigned(self._composer.with_overrides(overrides), own_id)
        if config.get("device") == "auto":
            config["device"] = "cuda" if self.has_gpus() else "cpu"
            reason = "the cluster has GPUs" if self.has_gpus() else "the cluster has no GPU"
            self._notify(f"device=auto chose {config['device']}: {reason}.")
        spellings = [*file_spellings(self._composer.files, config), *(s for o in overrides for s in o.spellings)]
        self.spellings.update(dict.fromkeys(spellings))
        keyed = with_words_as_typed(config, spellings, for_key=True)
        typed = with_words_as_typed(keyed, spellings, for_key=False)
        config = with_commands_split(keyed)
        resolved = self._resolved
        resolved.update(config)
        for key, given in entries(read_mapping("sweep.choices", config["sweep"].get("choices"))).items():
            choices = read(Texts, f"sweep.choices.{key}", given)
            if (value := label_of(resolved, self._composer.routing.place(key))) not in (None, *choices):
                raise not_a_choice(key, value, choices)
        enabled = resolved.enabled_stages()
        stages = {name: resolved.stage(name, enabled) for name in enabled if enabled[name]}
        respelt = [name for name in stages if typed["stages"][name] is not keyed["stages"][name]]
        if typed.get("services") is not keyed.get("services"):
            respelt += [name for name in stages if stages[name].services]
        if respelt:
            resolved.update(with_commands_split(typed))
            stages |= {name: _as_typed(stages[name], resolved.stage(name, enabled)) for name in respelt}
        stages = wire(stages, enabled)
        labels = {label: label_of(resolved, key) for label, key in LABELS.items()}
        return Trial(trial_id, params, stages, config, labels)

    def amended(self, trial_id: str, params: Params, given: list[Override], amendments: list[str]) -> Trial:
        """Adds the reruns' overrides one at a time, to learn which stages each of them changes."""
        overrides, unplaced = list(given), []
        trial = self.build(trial_id, params, overrides)
        amended: dict[str, list[str]] = {}
        for number, text in enumerate(amendments, 1):
            overrides.append(parse_override(text, self._composer.options))
            unplaced.append(text)
            before = trial.stages
            try:
                trial = self.build(trial_id, params, overrides)
            except UsageError:
                if number == len(amendments):
                    raise
                continue  # It may only make sense together with the next one.
            for name in {**before, **trial.stages}:
                if before.get(name) != trial.stages.get(name):
                    amended.setdefault(name, []).extend(unplaced)
            unplaced = []
        return replace(trial, amended=amended)


def _as_typed(stage: StageSpec, typed: StageSpec) -> StageSpec:
    services = (replace(ours, typed_cmd=its.cmd) for ours, its in zip(stage.services, typed.services, strict=True))
    return replace(stage, typed_cmd=typed.cmd, services=tuple(services))


def label_of(resolved: Resolved, key: str) -> str | None:
    value = resolved.value(key) if has(resolved.raw, key) else None
    return None if value is None else str(value)
