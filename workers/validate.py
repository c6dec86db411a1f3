"""The `check` command of the built-in stages: finds bad settings, and GPUs that will not do, before anything runs.

Reads a JSON list of argvs on standard input, and prints a list of complaints and other findings for each. Those say
how much of a GPU a stage asks for, whether it samples with the shared vLLM engine, and why it cannot grow.
"""

import argparse
import dataclasses
import functools
import importlib
import json
import sys
from collections.abc import Iterator

from workers import robustness
from workers.envs.verifiers.planning import environment_findings
from workers.methods.dpo.settings import DpoSettings
from workers.methods.rl.settings import RlSettings
from workers.methods.rl.unused import unused_notes
from workers.methods.sft_settings import SftSettings
from workers.models.settings import ModelStageSettings
from workers.preflight.context import Context, Use, read_context
from workers.preflight.estimates import samples_replies
from workers.preflight.gpu_memory import SHARDED_AND_CONCURRENT, memory_findings
from workers.preflight.sharing import SERVICE, Demand, Engine, engine_bytes, why_declined
from workers.preflight.torch_build import installed_build, why_unusable
from workers.preflight.upstream import sampled_model_of
from workers.preflight.watched_metric import why_never_written
from workers.sampling.service.settings import ServiceSettings
from workers.sampling.settings import EngineSettings, sampler_name, why_refused
from workers.stage.command import BadSettings, parse
from workers.stage.files import JsonObject
from workers.stage.settings import Options
from workers.training.settings import TrainingSettings

_installed_build = functools.cache(installed_build)
# The engine has these from the stages, which name a bad one themselves, and may take what it cannot.
_FROM_THE_STAGES = ("device", "gpu_dtype", "max_length", "lora_rank")
_SHARED_NOTICE = "One vLLM engine for each base model samples for all its trials, so that each does not start its own."


def settings_in(argv: list[str]) -> Options | None:
    # A user may replace a built-in stage's `cmd` with a script of their own, whose flags are not ours to judge.
    if "-m" not in argv[:-1] or not (module := argv[argv.index("-m") + 1]).startswith("workers."):
        return None
    settings: Options = parse(importlib.import_module(module).Settings, argv[argv.index("-m") + 2 :])
    return settings


class Review:
    """Of all the sweep's commands together, since sharing an engine pays only for some mixtures of them."""

    def __init__(self, argvs: list[list[str]], context: Context) -> None:
        self._context = context
        self._uses = dict(zip(map(tuple, argvs), context.uses, strict=True)) if context.uses else {}
        self._settings = {tuple(argv): _settings_or_error(argv) for argv in argvs}
        self._demand = Demand(rl_runs=self._count(RlSettings), engines=self._count(ServiceSettings))

    def findings_about(self, argv: list[str]) -> Iterator[JsonObject]:
        settings = self._settings[tuple(argv)]
        if isinstance(settings, BadSettings):
            inherited = _FROM_THE_STAGES if "workers.serve" in argv else ()
            yield from (dataclasses.asdict(c) for c in settings.complaints if c.argument not in inherited)
            return
        if settings:
            yield from environment_findings(settings)
        if isinstance(settings, TrainingSettings):
            yield from ({"argument": name, "cannot_grow": why} for name, why in settings.cannot_grow().items())
        for number, use in enumerate(self._uses.get(tuple(argv), ())):
            yield from ({"use": number, **finding} for finding in self._about_use(argv, settings, use))

    def _count(self, kind: type[Options]) -> int:
        return sum(len(uses) for argv, uses in self._uses.items() if isinstance(self._settings[argv], kind))

    def _about_use(self, argv: list[str], settings: Options | None, use: Use) -> Iterator[JsonObject]:
        context = self._context
        if settings and use.watched_metric and (why := why_never_written(use.watched_metric, settings)):
            yield {"message": f"sweep.prune.metric: {why}"}
        if settings and use.nodes > 1 and not isinstance(settings, TrainingSettings):
            yield {
                "refusal": "of the built-in stages only sft, rl and dpo run on several nodes. Unset resources.nodes."
            }
        if isinstance(settings, ServiceSettings) and (size := engine_bytes(Engine(settings, use), context)):
            yield {"gpu_memory": size}
        if isinstance(settings, SftSettings) and (note := settings.tuning_note()):
            yield {"notice": f"{note}."}
        if isinstance(settings, DpoSettings):
            yield from ({"notice": f"{note}."} for note in settings.unused_notes())
        if isinstance(settings, RlSettings):
            yield from ({"notice": f"{note}."} for note in unused_notes(settings, loads_code=False))
        if isinstance(settings, ModelStageSettings) and (why := _why_unsuited_to_its_model(settings, use)):
            yield {"refusal": why}
        if isinstance(settings, robustness.Settings) and settings.env.environment:
            yield {"refusal": "task.environment writes its own prompts, which cannot be perturbed. Leave this off."}
        engine, notice = self._choose_engine(settings, use)
        if SERVICE in use.services and not engine:
            yield {"without": SERVICE}
        if notice:
            yield {"notice": notice}
        if isinstance(settings, ModelStageSettings) and settings.device != "cpu" and use.gpus:
            yield {**memory_findings(settings, use, context, engine)}
            # Another interpreter has another torch.
            if context.gpus and argv[0] == "python" and (why := why_unusable(_installed_build(), context.gpus)):
                yield {"refusal": why}

    def _choose_engine(self, settings: Options | None, use: Use) -> tuple[Engine | None, str | None]:
        """The engine that a stage samples from, and what to tell the user, if there was a choice."""
        if not (SERVICE in use.services and isinstance(settings, ModelStageSettings) and samples_replies(settings)):
            return None, None
        if not isinstance(settings, EngineSettings) or (settings.device == "cpu" and settings.sampler != "vllm"):
            return None, None
        argv = tuple(use.services[SERVICE])
        served, why = self._settings.get(argv), None
        if isinstance(served, ServiceSettings):
            # Engines of different models have one argv, and differ in the stages before them.
            its_use = next((own for own in self._uses[argv] if own.upstream.items() <= use.upstream.items()), None)
            engine = Engine(served, its_use or self._uses[argv][0])
            if not (why := why_declined(settings, use, self._context, engine, self._demand)):
                return engine, _SHARED_NOTICE
        elif served:
            why = f"it cannot take the stages' settings ({served})"
        return None, f"The shared vLLM engine is not used where {why or 'its cmd or check is not the built-in one'}."


def _why_unsuited_to_its_model(settings: ModelStageSettings, use: Use) -> str | None:
    """A stage after SFT learns its tuning from the model that it is handed, so its own settings cannot tell."""
    model = sampled_model_of(settings, use)
    if isinstance(settings, TrainingSettings) and settings.shard and model.tuning == "qlora":
        return f"4-bit weights cannot be sharded. Unset {settings.stage}.shard, or set model.tuning=lora."
    if not (isinstance(settings, EngineSettings) and samples_replies(settings)):
        return None
    # On a GPU the sampler follows from the estimate, which then says so.
    is_concurrent = isinstance(settings, RlSettings) and settings.shard and settings.max_async_level
    if is_concurrent and settings.device == "cpu" and sampler_name(settings, "cpu") == "transformers":
        return SHARDED_AND_CONCURRENT
    return why_refused(settings, model)


def _settings_or_error(argv: list[str]) -> Options | BadSettings | None:
    try:
        return settings_in(argv)
    except BadSettings as error:
        return error


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    argvs = json.load(sys.stdin)
    review = Review(argvs, read_context())
    json.dump([list(review.findings_about(argv)) for argv in argvs], sys.stdout)


if __name__ == "__main__":
    main()
