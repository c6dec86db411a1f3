"""What `plan` says of a model stage's GPU memory: its model's footprint, beside its teacher and vLLM."""

from typing import TypedDict

from workers.models.settings import ModelStageSettings
from workers.preflight.context import Context, Use
from workers.preflight.estimates import Estimate, estimate, own_sampler, samples_while_training
from workers.preflight.footprints import Models, NoEstimateError, models_of
from workers.preflight.remedies import remedies
from workers.preflight.sharing import SHARED_SAMPLER, Engine, engine_share, stage_bytes
from workers.training.settings import TrainingSettings

SHARDED_AND_CONCURRENT = (
    "Transformers cannot sample a sharded model while it trains. Set rl.max_async_level=0, or rl.sampler=vllm."
)


class Findings(TypedDict, total=False):
    note: str
    warning: str
    refusal: str
    gpu_memory: int


def memory_findings(settings: ModelStageSettings, use: Use, context: Context, engine: Engine | None = None) -> Findings:
    """A stage's estimate and what it asks for, with a warning if it cannot fit. It samples from `engine`, if given."""
    if settings.gpu_dtype == "bfloat16" and not context.has_bf16:
        return {"refusal": "gpu_dtype is bfloat16, which a card of this machine lacks. Leave it unset."}
    try:
        models = models_of(settings, use, context)
    except NoEstimateError as why:
        return {"note": f"GPU memory: not estimated, since {why}."}
    card, asked = context.card_bytes, stage_bytes(settings, use, context, engine)
    share = asked / card if asked and card else use.share_of(card)
    sampler = SHARED_SAMPLER if engine else own_sampler(settings, models, card, share)
    found = estimate(settings, models, sampler, card, share)
    note = f"GPU memory: at least {_gb(found.minimum)}"
    if (shards := models.policy.shards) > 1:
        note = f"GPU memory, sharded over {shards} GPUs: on each at least {_gb(found.minimum)}"
    if not card:
        more = f", and {_gb(found.peak)} with these batch sizes" if found.peak > 1.05 * found.minimum else ""
        may_shard = isinstance(settings, TrainingSettings) and settings.processes > 1 and settings.shard is None
        unless = " If that does not fit, it is sharded." if may_shard and models.policy.tuning != "qlora" else ""
        return {"note": f"{note}{more}, besides any vLLM. The size of the card is not known.{unless}"}
    part = round(card * share)
    whose = "that it asks" if asked or isinstance(use.gpu_memory, int) else f"of {share:g}" * (share < 1)
    offered = " ".join(filter(None, ["the", _gb(part), whose, "of a", context.card_name]))
    if found.minimum <= part:
        note += f", and up to {_gb(found.peak)} of {offered}"
    if engine:
        note += f", beside {_gb(round(engine_share(engine, context) * card))} for the shared vLLM engine"
    findings: Findings = {"note": note + (f", with {_gb(found.vllm)} for vLLM." if found.vllm else ".")}
    if found.vllm_shortfall:
        findings["warning"] = (
            f"the weights exceed vLLM's share of the GPU by {_gb(found.vllm_shortfall)}. "
            "Raise vllm_memory, or set sampler=transformers."
        )
    elif found.minimum > part:
        is_pair = isinstance(settings, TrainingSettings) and settings.longest_pass > settings.max_length
        findings["warning"] = (
            f"a {'pair of sequences' if is_pair else 'sequence'} of {settings.max_length} tokens needs about "
            f"{_gb(found.minimum)} of GPU memory, over {offered}. {_advice(found, settings, models, card, share)}."
        )
    if shards > 1 and sampler == "transformers" and samples_while_training(settings):
        findings["refusal"] = SHARDED_AND_CONCURRENT
    if asked:
        findings["gpu_memory"] = asked
    return findings


def _advice(found: Estimate, settings: ModelStageSettings, models: Models, card: int, share: float) -> str:
    if found.minimum - found.vllm <= card * share:
        return "Lower vllm_memory, or set sampler=transformers"
    general = f"a larger card, a smaller model{' or teacher' if models.teacher else ''}"
    if enough := "; or with ".join(remedies(settings, models, card, share)):
        return f"It would fit with {enough}. Otherwise use {general.replace(',', ' or')}"
    return f"Use {general}, or a lower max_length"


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
