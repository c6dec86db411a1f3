"""How the model that a planned command loads is tuned, found from the argvs of the stages before it."""

import itertools
import re
from contextlib import suppress
from pathlib import Path

from workers.methods.sft_settings import SftSettings
from workers.models.artifact import find_trained
from workers.models.init import is_hub_id, local_init
from workers.models.settings import ModelStageSettings
from workers.models.tuning import USUAL_RANK, LoraOptions, Tuning
from workers.preflight.context import Use
from workers.sampling.sampled_model import PLAIN, SampledModel
from workers.stage.errors import StageError
from workers.training.settings import TrainingSettings

_USUAL_ADAPTER = SampledModel(adapter={"r": USUAL_RANK})
_TUNINGS: dict[str | None, Tuning] = {"qlora": "qlora", "full": "full"}


def sampled_model_of(settings: ModelStageSettings, use: Use) -> SampledModel:
    """The tuning and adapter of the model that the stage will load. Its shares of a card are left unset."""
    if isinstance(settings, SftSettings):
        init = getattr(settings, "hand_on", None) or getattr(settings, "init", None)
        return _after_sft(settings.tuning, settings.lora_rank, settings.lora_options, init)
    trained: Path | None = getattr(settings, "adapter", None)
    if branched := _adapter_init(getattr(settings, "init", None)):
        return branched
    if trained:
        return _in(trained, use)
    return _USUAL_ADAPTER if isinstance(settings, TrainingSettings) else PLAIN


def argv_of(folder: Path, use: Use) -> list[str] | None:
    """None for a folder that is no stage's. Empty for a stage whose command is not known."""
    stage = re.fullmatch(r"\$\{out:([\w-]+)\}", str(folder))
    return use.upstream.get(stage[1], []) if stage else None


def flag(argv: list[str], name: str) -> str | None:
    return argv[argv.index(name) + 1] if name in argv[:-1] else None


def _in(folder: Path, use: Use) -> SampledModel:
    """Of the model in `folder`. For a stage that is yet to run, the first training stage before it decides."""
    if (argv := argv_of(folder, use)) is None:
        return _saved(folder)
    rank = flag(argv, "--lora-rank")
    if rank is None and (earlier := flag(argv, "--adapter")):
        return _adapter_init(flag(argv, "--init")) or _in(Path(earlier), use)
    after = argv[argv.index("--lora-targets") + 1 :] if "--lora-targets" in argv else []
    options = LoraOptions(
        targets=tuple(itertools.takewhile(lambda word: not word.startswith("--"), after)) or LoraOptions.targets,
        dora="--lora-dora" in argv,
        embeddings="--lora-embeddings" in argv,
    )
    tuning, init = _TUNINGS.get(flag(argv, "--tuning"), "lora"), flag(argv, "--hand-on") or flag(argv, "--init")
    return _after_sft(tuning, int(rank) if rank and rank.isdigit() else USUAL_RANK, options, init)


def _after_sft(tuning: Tuning, rank: int, options: LoraOptions, init: str | None) -> SampledModel:
    if tuning == "full":
        return SampledModel("full")
    if saved := _adapter_init(init):
        return SampledModel("qlora" if tuning == "qlora" else saved.tuning, saved.adapter)
    whole = ["embed_tokens", "lm_head"] if options.embeddings else None
    config = {"r": rank, "target_modules": options.targets, "use_dora": options.dora, "modules_to_save": whole}
    return SampledModel(tuning, config)


def _adapter_init(init: str | None) -> SampledModel | None:
    """None for a full model, and for what is on the Hub."""
    with suppress(StageError, OSError):  # The stage itself will explain.
        if init and not is_hub_id(init) and (adapter := local_init(init).adapter):
            return _saved(adapter)
    return None


def _saved(folder: Path) -> SampledModel:
    with suppress(StageError, OSError, ValueError, TypeError):  # The stage itself will explain.
        if (model := find_trained(folder)).tuning == "full":
            return SampledModel("full")
        rank = model.adapter_config.get("r")
        return SampledModel(model.tuning, model.adapter_config | {"r": rank if isinstance(rank, int) else USUAL_RANK})
    return _USUAL_ADAPTER
