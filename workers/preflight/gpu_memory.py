"""What `plan` says of a model stage's GPU memory: its model's footprint, beside its teacher and vLLM."""

from typing import TypedDict

from workers.models.settings import ModelStageSettings
from workers.preflight.context import Context, Use
from workers.preflight.estimates import Estimate, estimate, own_sampler
from workers.preflight.footprints import NoEstimateError, models_of
from workers.preflight.sharing import SHARED_SAMPLER, Engine, engine_share, stage_bytes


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
    if not card:
        more = f", and {_gb(found.peak)} with these batch sizes" if found.peak > 1.05 * found.minimum else ""
        return {"note": f"{note}{more}, besides any vLLM. The size of the card is not known."}
    part = round(card * share)
    whose = "that it asks" if asked or isinstance(use.gpu_memory, int) else f"of {share:g}" * (share < 1)
    offered = " ".join(filter(None, ["the", _gb(part), whose, "of a", context.card_name]))
    if found.minimum <= part:
        note += f", and up to {_gb(found.peak)} of {offered}"
    if engine:
        note += f", beside {_gb(round(engine_share(engine, context) * card))} for the shared vLLM engine"
    findings: Findings = {"note": note + (f", with {_gb(found.vllm)} for vLLM." if found.vllm else ".")}
    if warning := _warning(found, part, offered, settings.max_length, has_teacher=models.teacher is not None):
        findings["warning"] = warning
    if asked:
        findings["gpu_memory"] = asked
    return findings


def _warning(found: Estimate, part: int, offered: str, max_length: int, *, has_teacher: bool) -> str | None:
    if found.vllm_shortfall:
        return (
            f"the weights exceed vLLM's share of the GPU by {_gb(found.vllm_shortfall)}. "
            "Raise vllm_memory, or set sampler=transformers."
        )
    if found.minimum <= part:
        return None
    if found.minimum - found.vllm <= part:
        advice = "Lower vllm_memory, or set sampler=transformers"
    else:
        advice = f"Use a larger card, a smaller model{' or teacher' * has_teacher}, or a lower max_length"
    return (
        f"a sequence of {max_length} tokens needs about {_gb(found.minimum)} of GPU memory, over {offered}. {advice}."
    )


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
