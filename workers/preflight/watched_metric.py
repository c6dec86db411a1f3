"""Whether a built-in stage will write the metric that pruning watches.

The names are listed here because the code that writes them imports torch. A test compares them with real files.
"""

from workers.envs.registry import PLUGINS, Resources
from workers.methods.dpo.settings import DpoSettings
from workers.methods.rl.environments import VALIDATION
from workers.methods.rl.settings import RlSettings
from workers.methods.sft_settings import SftSettings
from workers.stage.errors import near_match
from workers.stage.settings import Options

_WITHOUT_CURVES = (
    *("bootstrap", "fetch", "corpus", "own_demonstrations", "merge", "check", "baselines", "evaluate", "ablations"),
    *("compare", "benchmark", "robustness", "demonstrate", "check_workers", "dpo_reference", "evaluate_model"),
)
_ENDS = ("mean", "max", "min")
_OF_EVERY_STEP = (
    *("step", "total_steps", "loss", "grad_norm", "learning_rate", "peak_memory_gb", "time/step", "time/save_ckpt"),
)
_OF_AN_RL_STEP = (
    *("entropy", "epoch", "temperature", "async_level", "pre_filters/all/dropped_rate", "pre_filters/all/reward"),
    *("time/wait_for_rollouts", "time/teacher_logprobs"),
)
_OF_RESAMPLING = (
    *("pre_filters/all/rounds", "pre_filters/all/filled"),
    *("progress/sampled_problems", "progress/total_sampled_problems"),
)
_IMPLICIT_REWARDS = tuple(f"rewards/{name}" for name in ("accuracy", "margin", "chosen", "rejected"))
_COUNTS = ("samples", "tokens")
_RL_COUNTS = ("problems", "unscored", "prefill_tokens", "decode_tokens", "stale", "skipped_problems")
_SPREADS = (
    *("reward/{}", "seq_len/{}", "prefill_len/{}", "decode_len/{}", "num_turns/{}", "is_truncated/{}"),
    *("samples_per_rollout/{}", "policy_version/{}", "timing/{}/generation", "timing/{}/scoring", "timing/{}/total"),
)
_OF_A_SCOPE = (
    *(f"{spread}/{end}" for spread in _SPREADS for end in _ENDS),
    *(f"filters/{{}}/{name}" for name in ("gibberish", "repetition", "zero_advantage", "is_filtered")),
    *(f"stop_condition/{{}}/{n}" for n in ("generation_truncated", "max_turns_reached", "max_turns", "max_length")),
    *("solve_none/{}", "solve_all/{}", "effective_batch_size/{}", "accuracy/{}", "metrics/{}/num_turns"),
)
_OF_AN_EVALUATION = (
    *(f"{spread}/{end}" for spread in ("completion_len", "num_turns") for end in _ENDS),
    *("accuracy", "is_truncated/mean", "no_response/mean", "errored_count", "cancelled_count", "policy_version"),
)

_Training = SftSettings | DpoSettings | RlSettings
_Optional = dict[str, tuple[object, str]]
"""For each metric, whether it is written, and what would turn it on."""


def why_never_written(metric: str, settings: Options) -> str | None:
    """None also for a command that a user has added, whose metrics are not known here."""
    command = type(settings).__module__.removeprefix("workers.")
    if isinstance(settings, _Training) and command == settings.stage:
        return _why_not_in_training(metric, settings)
    if command in _WITHOUT_CURVES and metric not in ("step", "total_steps", *Resources.metric_names):
        return (
            f"{command} logs no {metric!r} as it runs. Set sweep.prune.stage to sft, dpo or rl, and watch its metric."
        )
    return None


def _why_not_in_training(metric: str, settings: _Training) -> str | None:
    stage, optional = settings.stage, _optional(settings)
    written = _always(settings) | {name for name, (is_on, _) in optional.items() if is_on}
    # A user's reward names its own parts.
    parts = tuple(f"metrics/{scope}/" for scope in _scopes(settings))
    if isinstance(settings, RlSettings) and ":" in settings.loss:  # And so does a user's loss.
        parts += ("loss/",)
    if metric in written or metric.startswith(parts):
        return None
    never = f"{stage} never writes {metric!r} with these settings"
    if metric in optional:
        return f"{never}. Set {optional[metric][1]}."
    if isinstance(settings, RlSettings) and (advice := _rl_advice(metric, settings)):
        return f"{never}. {advice}{near_match(metric, written) or '.'}"
    return never + (near_match(metric, written | optional.keys()) or ". docs/reference/metrics.md lists what it does.")


def _always(settings: _Training) -> set[str]:
    counts = _COUNTS + (_RL_COUNTS if isinstance(settings, RlSettings) else ())
    names = {*_OF_EVERY_STEP, *(f"progress/{total}{count}" for count in counts for total in ("", "total_"))}
    if isinstance(settings, DpoSettings):
        names |= {*_IMPLICIT_REWARDS, "logps/chosen", "logps/rejected"}
    if isinstance(settings, RlSettings):
        names |= {*_OF_AN_RL_STEP, *(f"batch/{name}" for name in settings.environments)}
        names |= {key.format(scope) for key in _OF_A_SCOPE for scope in _scopes(settings)}
        for name, own in settings.eval.environments.items():
            names |= _evaluation(f"eval/{name}", own.rollouts_per_example or settings.eval.rollouts_per_example)
    return names


def _optional(settings: _Training) -> _Optional:
    validation = settings.validation.interval, f"{settings.stage}.validation.interval"
    may_be_fp16 = settings.device != "cpu" and settings.gpu_dtype in (None, "float16")
    optional: _Optional = {"loss_scale": (may_be_fp16, "gpu_dtype=float16, on a GPU"), "time/eval": validation}
    if isinstance(settings, DpoSettings):
        optional |= {f"val/{name}": validation for name in _IMPLICIT_REWARDS}
        optional["kl"] = settings.loss == "kto", "dpo.loss=kto"
    if not isinstance(settings, RlSettings):
        return optional | {"val/loss": validation}
    clips = settings.method == "grpo" and (settings.loss != "dapo" or settings.updates_in_a_step > 1)
    return optional | {
        **dict.fromkeys(_evaluation(VALIDATION, settings.validation.rollouts_per_example), validation),
        "time/eval": (validation[0] or settings.eval.environments, validation[1]),
        "logprob_mismatch": (settings.method == "grpo", "rl.method=grpo"),
        "rft/accepted": (settings.method == "rft", "rl.method=rft"),
        "kl": (settings.kl_weight, "rl.kl_weight"),
        "teacher_kl": (settings.teacher or settings.teacher_context, "rl.teacher"),
        "teacher_coverage": (settings.teacher_context, "rl.teacher_context"),
        "imitation_loss": (settings.imitation_weight, "rl.imitation_weight"),
        "importance_capped": (settings.importance_cap, "rl.importance_cap"),
        **dict.fromkeys(_OF_RESAMPLING, (settings.filter != "none", "rl.filter")),
        "loss/clipped": (clips, "rl.batch_passes above 1"),
        **dict.fromkeys(Resources.metric_names, (settings.may_pay, f"{PLUGINS[0].name}.enabled=true")),
    }


def _rl_advice(metric: str, settings: RlSettings) -> str | None:
    family, _, rest = metric.partition("/")
    if family == "eval" and (name := rest.partition("/")[0]) not in settings.eval.environments:
        return f"Add {name} to rl.eval.environments, which has {', '.join(settings.eval.environments) or 'none'}"
    if family == VALIDATION and not settings.validation.interval:
        return f"Set rl.validation.interval, and watch {VALIDATION}/avg@{settings.validation.rollouts_per_example}"
    return None


def _scopes(settings: _Training) -> list[str]:
    return ["all", *settings.environments] if isinstance(settings, RlSettings) else []


def _evaluation(prefix: str, group_size: int) -> set[str]:
    return {f"{prefix}/{name}" for name in (f"avg@{group_size}", *_OF_AN_EVALUATION)}
