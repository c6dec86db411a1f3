"""Says which settings the chosen algorithm leaves unused. They are no errors, since the choice may be an axis."""

from collections.abc import Iterator

from workers.methods.rl.functions import Kind
from workers.methods.rl.settings import RlSettings

_ONLY_READ_BY: dict[Kind, tuple[str, ...]] = {
    "loss": ("clip_low", "clip_high", "loss_args"),
    "advantage": ("scale_advantages", "advantage_args"),
    "filter": ("filter_args",),
}
_OF_GRPO = ("loss", *_ONLY_READ_BY["loss"], "advantage", *_ONLY_READ_BY["advantage"], "importance_cap", "reward_weight")


def unused_notes(settings: RlSettings, *, loads_code: bool = True) -> list[str]:
    """Without `loads_code`, as in `plan`, it does not look at the user's functions."""
    defaults = {name: field.get_default(call_default_factory=True) for name, field in RlSettings.model_fields.items()}
    unused = _unused(settings, loads_code)
    return [f"rl.{name} has no effect {when}" for name, when in unused if getattr(settings, name) != defaults[name]]


def _unused(settings: RlSettings, loads_code: bool) -> Iterator[tuple[str, str]]:
    if settings.method == "rft":
        yield from ((name, "with rl.method=rft") for name in _OF_GRPO)
    for kind, names in _ONLY_READ_BY.items():
        if (settings.method == "grpo" or kind == "filter") and (loads_code or ":" not in getattr(settings, kind)):
            function = settings.function(kind)
            used = {*function.arguments, *([] if function.is_built_in else [f"{kind}_args"])}
            yield from ((name, f"with rl.{kind}={function.name}") for name in names if name not in used)
    if settings.filter == "none":
        yield "max_sampling_rounds", "without rl.filter"
    if not settings.imitation_weight:
        yield "imitation_batch_size", "without rl.imitation_weight"
    if not (settings.teacher or settings.teacher_context):
        yield "teacher_weight", "without rl.teacher or rl.teacher_context"
    if settings.teacher or not settings.teacher_context:
        yield "self_teacher", "with rl.teacher" if settings.teacher else "without rl.teacher_context"
