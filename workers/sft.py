"""Supervised fine-tuning on the corpus's demonstrations, from the base model or from --init."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import model_validator

from workers.data.problem import read_split
from workers.methods.epoch_settings import LossValidation
from workers.methods.sft_settings import SftSettings
from workers.models.artifact import WEIGHTS_FOLDERS, Artifact, Base, SavedWeights, WeightsKind, find_base, find_trained
from workers.models.curves import keep_curves
from workers.models.init import Init, is_hub_id, local_init, require_base
from workers.models.tuning import QUANTIZATION, QUANTIZATION_FILE
from workers.models.weights import copy_model
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, replacing_folder, result_if_any, write_json, write_result
from workers.stage.settings import ADDED, UNKEYED, Options
from workers.stage.work import report_work
from workers.training.branching import Branch, BranchSettings, as_complaint
from workers.training.launch import data_parallel, is_main_process

_LORA = {"lora_rank": "r", "lora_alpha": "lora_alpha"}
_FROM_THE_PIPELINE = (
    "model",
    "corpus",
    "output_dir",
    "chat_template_kwargs",
    "step_cap",
    "gpu_dtype",
    "held_out",
    "hand_on",
    "optional",
)
_UNTRAINED = {"epochs": 0, "max_steps": None, "validation": LossValidation(), "keep": "last", "plateau_patience": None}


class Planned(Options):
    """What the rest of the trial's config says, so that `plan` can refuse an init that does not suit it."""

    model: str
    revision: str | None = None
    rehearsal: bool = False
    own_demonstrations: bool = False
    next_stage: Literal["rl", "dpo"] = "rl"


class Settings(BranchSettings, SftSettings):
    hand_on: Annotated[str | None, ADDED] = None
    """RL's or DPO's init. Nothing is trained: the result is that model, with a new adapter if it needs one."""
    optional: Annotated[bool, ADDED] = False
    """Train nothing if the corpus has no demonstrations, as an environment's has none, where the default is to fail."""
    planned: Annotated[Planned | None, UNKEYED] = None
    """The trial's model, as JSON."""

    @property
    def handed_setting(self) -> str:
        """Where `hand_on` was set."""
        return f"{self.planned.next_stage if self.planned else 'rl'}.init"

    @model_validator(mode="after")
    def _init_suits_the_trial(self) -> Self:
        if self.init is not None and self.hand_on is not None:
            later = self.handed_setting
            raise ValueError(f"sft.init and {later} are both set, but with {later} no SFT is trained. Set one to null")
        if (init := self.init if self.hand_on is None else self.hand_on) is None:
            return self
        with as_complaint("init" if self.hand_on is None else self.handed_setting):
            if not is_hub_id(init) and (found := local_init(init)).adapter:
                if planned := self.planned:
                    require_base(found.model.base, Base(planned.model, planned.revision, planned.rehearsal), init)
                self.going_on_with(found)
        return self

    def going_on_with(self, init: Init) -> Self:
        """With an adapter's own rank and alpha. A default gives way to them, and any other value is refused."""
        if not init.adapter:
            return self
        if self.planned and self.planned.own_demonstrations and self.hand_on is None:
            raise StageError(
                "sft.demonstrations=own would sample the base model, not this adapter. Set sft.demonstrations=given, "
                "or start from its merged model, such as best/model."
            )
        if self.tuning == "full":
            raise StageError(
                f"{init.name} is an adapter, and model.tuning=full trains none. Start from its merged model, such as "
                "best/model, or set model.tuning=lora."
            )
        if shaping := [name for name in self.lora_settings_given() if name not in (*_LORA, "lora_dropout")]:
            raise StageError(
                f"sft.{shaping[0]} shapes a new adapter, and {init.name} has its shape already. Unset it, or start a "
                "new adapter on its merged model, such as best/model."
            )
        config = init.model.adapter_config
        theirs = {name: config[key] for name, key in _LORA.items() if key in config}
        for name, value in theirs.items():
            if (ours := getattr(self, name)) not in (value, Settings.model_fields[name].default):
                raise StageError(
                    f"the adapter {init.name} has the {name} {value}, which cannot become {ours}. Set "
                    f"sft.{name}={value}, or start a new adapter on its merged model, such as best/model."
                )
        return self.model_copy(update=theirs | ({"tuning": "qlora"} if init.model.tuning == "qlora" else {}))


def run(given: Settings) -> None:
    if (init := given.hand_on or given.init) is None:
        _train(given, None)
        keep_curves([], given.output_dir)  # It may have replaced a branch.
        return
    branch = Branch.of(init, given.model, optimizer=given.init_optimizer)
    settings, folder = given.going_on_with(branch.init), given.output_dir
    notes = list(_notes(given, settings, branch))
    print(f"Starting from {branch.init.name}", *notes, sep="\n", flush=True)
    if is_main_process():
        branch.keep_curves(folder)
    if not given.hand_on:
        _train(settings, branch)
    elif is_main_process():
        report_work()
    if is_main_process():
        result = _hand_on(settings, branch) if given.hand_on else result_if_any(folder)
        highlights = list(dict.fromkeys([*notes, *result.get("highlights", ())]))
        write_result(folder, result | {"init": branch.origin, "highlights": highlights})


def _train(settings: Settings, branch: Branch | None) -> None:
    problems = read_split(settings.corpus, "sft")
    if is_skipped := settings.optional and not any(problem.demonstration for problem in problems):
        settings = settings.model_copy(update=_UNTRAINED)

    from workers.methods.sft import Supervised
    from workers.models.policy import Policy
    from workers.training.fit import train
    from workers.training.ranks import Ranks
    from workers.training.start import Start

    def build(policy: Policy, ranks: Ranks) -> Supervised:
        if branch:
            branch.adopt(policy)
        method = Supervised.of(settings, policy, ranks, problems)
        if is_skipped:
            note = "The task has no demonstrations, so SFT trains nothing"
            print(note, flush=True)
            method.summary |= {"skipped": True, "highlights": [*method.summary.get("highlights", ()), note]}
        return method

    trained = find_trained(branch.init.adapter) if branch and branch.init.adapter else None
    start = Start(settings.tuning, trained, settings.lora_rank, settings.lora_alpha, settings.lora_options)
    train(settings, start, build, branch.prepare if branch else None)


def _hand_on(settings: Settings, branch: Branch) -> JsonObject:
    """Save the init as this stage's result, so that what measures "SFT" measures the start of RL or DPO."""
    kind: WeightsKind = "full" if settings.tuning == "full" else "adapter"
    folder, base = settings.output_dir / WEIGHTS_FOLDERS[kind], find_base(settings.model)
    if branch.init.adapter:
        with replacing_folder(folder) as partial:
            for path in branch.init.adapter.glob("adapter_*"):
                shutil.copyfile(path, partial / path.name)
            if settings.tuning == "qlora":
                write_json(partial / QUANTIZATION_FILE, QUANTIZATION)
    elif kind == "full":
        copy_model(base.folder, folder)
    else:
        from workers.models.policy import load_policy

        policy = load_policy(settings, settings.tuning)
        policy.add_lora(settings.lora_rank, settings.lora_alpha, settings.seed, settings.lora_options)
        policy.save_adapter(folder)
    replace(branch.start(Artifact(base)), weights=SavedWeights(kind, folder)).write(settings.output_dir)
    return {**base.fields(), "steps": 0}


def _notes(given: Settings, settings: Settings, branch: Branch) -> Iterator[str]:
    base = find_base(given.model)
    yield from branch.notes(base)
    if given.planned and given.planned.model != base.id and not branch.init.adapter:
        yield f"The init {branch.init.name} is a full model, and takes the place of the trial's model.id"
    elif given.planned and given.planned.model != base.id:
        yield f"The init's own base, {base.id}, takes the place of the trial's model.id"
    for name in _LORA:
        if (theirs := getattr(settings, name)) != (ours := getattr(given, name)):
            yield f"The init keeps its {name} of {theirs}, so sft.{name}={ours} has no effect"
    if settings.tuning != given.tuning:
        yield "The init was trained on 4-bit weights, so training goes on with QLoRA"
    if not given.hand_on:
        return
    shaping = [name for name in given.lora_settings_given() if name != "lora_dropout" and given.tuning != "full"]
    used = (*_FROM_THE_PIPELINE, "tuning", *shaping, *["seed"] * (not branch.init.adapter))
    unused = [
        f"sft.{name}"
        for name, field in Settings.model_fields.items()
        if name not in used and UNKEYED not in field.metadata and getattr(given, name) != field.default
    ]
    if given.planned and given.planned.own_demonstrations:
        unused.append("sft.demonstrations")
    if unused:
        yield f"With {given.handed_setting} no SFT is trained, so these have no effect: {', '.join(unused)}"


if __name__ == "__main__":
    main(Settings, data_parallel(run, "workers.sft"), __doc__)
