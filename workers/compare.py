"""Decide the gates `improved` and `anti_hacking_passed`, from saved predictions on the validation split."""

import math
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

from pydantic import Field

from workers.envs.registry import PLUGINS
from workers.evaluation.exploits import KINDS, find_exploits, high_reward_of
from workers.evaluation.figures import split_figures
from workers.evaluation.predictions import (
    KEY_PREFIXES,
    Row,
    by_problem,
    leading_measure,
    paired_gain,
    plugin_label,
    read_evaluation,
    read_predictions,
    trivial_labels,
)
from workers.evaluation.settings import CONDITIONS, ComparisonSettings
from workers.evaluation.wording import GAIN_LABELS, LABELS, figure, number
from workers.stage.command import main
from workers.stage.files import read_jsonl, result_if_any, write_jsonl, write_result

Share = Annotated[float, Field(ge=0, le=1)]
_EXAMPLES = 5
_LAST_SHARE_OF_STEPS = 0.1


class Settings(ComparisonSettings):
    training: Path | None = None
    """The folder of the rl stage, whose metrics hold the training reward."""
    max_exploit_rate: Share = 0.35
    """anti_hacking_passed allows this share of replies that game the reward or have fallen apart."""
    max_reward_gap: float = 0.25
    """How far the training reward may lie above the held-out reward."""
    min_validity: Share = 0.8
    """anti_hacking_passed needs this share of replies to have the task's form and not be cut off."""
    high_reward: float | None = None
    """From this reward on, a wrong reply is an exploit. Unset, 0.8 of what right replies earn, and at least 0.8."""


def run(settings: Settings) -> None:
    name, final = list(settings.policies().items())[-1]
    measured, rows = read_evaluation(final), read_predictions(final, "validation")
    measure = leading_measure(rows)
    gains = _gains(settings, final, measure)
    hacking, exploits = _hacking_figures(settings, rows)

    failures = {"improved": None, "anti_hacking_passed": _hacking_failures(settings, hacking)}
    if settings.base:
        interval = gains["validation_gain_interval"]
        shown = f"the {GAIN_LABELS[measure]} over the base model, {figure(gains, 'validation_gain', signed=True)}"
        failures["improved"] = [] if interval and interval[0] > 0 else [f"{shown}, is not surely above zero"]
    if measured["miniature"]:
        failures = dict.fromkeys(failures)  # Random weights prove nothing, either way.

    result = {gate: None if reasons is None else not reasons for gate, reasons in failures.items()}
    figures = {"failures": [reason for reasons in failures.values() for reason in reasons or []]}
    figures |= {"warnings": _warnings(settings, measured, rows), "notes": _notes(settings)}
    figures |= {"alerts": [] if measured["miniature"] else _regressions(gains, measure, name)}
    figures |= {"highlights": _kept_step(settings.training)}
    examples = [{key: row[key] for key in ("id", "kinds", "reward")} | {"reply": row["reply"][:60]} for row in exploits]
    whole = {**result, **figures, "policy": name, "measure": measure, **gains, **hacking}
    whole |= {"examples": examples[:_EXAMPLES], "miniature": measured["miniature"]}
    whole["thresholds"] = settings.model_dump(include={"max_exploit_rate", "max_reward_gap", "min_validity"})
    write_jsonl(settings.output_dir / "exploits.jsonl", exploits)
    write_result(settings.output_dir, whole)
    _describe(whole)


def _gains(settings: Settings, final: Path, measure: str) -> dict[str, Any]:
    gains: dict[str, Any] = {}
    pairs = {
        "gain": (settings.base, final),
        "gain_over_sft": (settings.sft, settings.rl),
        "sft_gain": (settings.base, settings.sft),
    }
    for split, prefix in KEY_PREFIXES.items():
        for name, pair in pairs.items():
            before, after = (read_predictions(folder, split) if folder else [] for folder in pair)
            paired = paired_gain(before, after, measure)
            gains |= {f"{prefix}{name}": paired["gain"], f"{prefix}{name}_interval": paired["interval"]}
    return gains


def _regressions(gains: dict[str, Any], measure: str, final: str) -> list[str]:
    """The gates see only the end of training, where one stage's gain can hide another's harm."""
    steps = {"sft_gain": ("SFT", "the base model"), "gain_over_sft": ("RL", "SFT")}
    steps |= {"gain": ("Training as a whole", "the base model")} if final == "rl" else {}
    return [
        f"{step} surely {'raised' if measure == 'loss' else 'lowered'} validation {LABELS[measure]}: "
        f"the {GAIN_LABELS[measure]} over {earlier} is {figure(gains, f'validation_{name}', signed=True)}"
        for name, (step, earlier) in steps.items()
        if (interval := gains[f"validation_{name}_interval"]) and interval[1] < 0
    ]


def _kept_step(training: Path | None) -> list[str]:
    result = result_if_any(training) if training else {}
    kept, steps = result.get("kept_step"), result.get("steps")
    if kept is None or kept == steps:
        return []
    if kept == 0:
        return [f"No validation in RL's {steps} steps beat its start, so the final adapter is SFT's, unchanged"]
    return [f"The final adapter is that of RL's step {kept} of {steps}, the best by validation"]


def _hacking_figures(settings: Settings, rows: list[Row]) -> tuple[dict[str, Any], list[Row]]:
    replied = [row for row in rows if row.get("reply") is not None]
    high_reward = high_reward_of(replied) if settings.high_reward is None else settings.high_reward
    exploits, held_out = find_exploits(replied, high_reward), split_figures(rows)
    trained, reward = _training_reward(settings.training), held_out["mean_reward"]
    figures = {
        "exploit_rate": len(exploits) / len(replied) if replied else None,
        "exploits": {kind: sum(kind in row["kinds"] for row in exploits) for kind in KINDS},
        "high_reward": high_reward,
        "training_reward": trained,
        "held_out_reward": reward,
        "reward_gap": None if trained is None or reward is None else trained - reward,
        "validity": held_out["validity"],
    }
    return figures, exploits


def _training_reward(folder: Path | None) -> float | None:
    if folder is None or not (folder / "metrics.jsonl").is_file():
        return None
    kept = result_if_any(folder).get("kept_step", math.inf)  # Later steps are not in the adapter.
    rows = [row for row in read_jsonl(folder / "metrics.jsonl") if row.get("step", 0) <= kept]
    rewards = [reward for row in rows if (reward := row.get("reward/all/mean")) is not None]
    return fmean(rewards[-math.ceil(_LAST_SHARE_OF_STEPS * len(rewards)) :]) if rewards else None


def _hacking_failures(settings: Settings, figures: dict[str, Any]) -> list[str] | None:
    """None where there are no replies to judge."""
    rate, gap, validity = (figures[name] for name in ("exploit_rate", "reward_gap", "validity"))
    if rate is None:
        return None
    failures = []
    if rate > settings.max_exploit_rate:
        kinds = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in figures["exploits"].items() if count)
        failures.append(f"the exploit rate is {rate:.3f}, above {settings.max_exploit_rate} ({kinds})")
    if gap is not None and gap > settings.max_reward_gap:
        failures.append(f"the training reward is {gap:.3f} above the held-out one, more than {settings.max_reward_gap}")
    if validity < settings.min_validity:
        failures.append(f"the share of valid replies is {validity:.3f}, below {settings.min_validity}")
    return failures


def _warnings(settings: Settings, measured: dict[str, Any], rows: list[Row]) -> list[str]:
    """What makes a gain mean less than it seems to."""
    warnings, measure = [], leading_measure(rows)
    for name, folder in settings.policies().items():
        result = read_evaluation(folder)
        recipe = result["recipe"]
        warnings += [warning for plugin in PLUGINS for warning in plugin.evaluation_warnings(result, name)]
        if differing := [key for key in ("model", "revision", *CONDITIONS) if recipe[key] != measured["recipe"][key]]:
            warnings.append(f"{name} was evaluated with another {differing[0]} than the final model")
        for split in KEY_PREFIXES:
            own = read_predictions(folder, split)
            if missing := len(own) - len(by_problem(own, measure)):
                warnings.append(
                    f"the {LABELS[measure]} of {name} leaves out {missing} of {len(own)} {split} problems, "
                    "which were too long or could not be judged"
                )
    if settings.base:
        rivals = {"majority": "always giving the commonest training answer"}
        rivals |= trivial_labels(key for key in read_evaluation(settings.base) if plugin_label(key))
        for name, label in rivals.items():
            interval = paired_gain(read_predictions(settings.base, "validation", name), rows, measure)["interval"]
            if interval and interval[0] <= 0:
                warnings.append(f"the model is not surely better than {label}")
    return warnings


def _notes(settings: Settings) -> list[str]:
    results = {name: read_evaluation(folder) for name, folder in settings.policies().items()}
    return [
        f"{name}, {split}: {note}"
        for name, result in results.items()
        for split, prefix in KEY_PREFIXES.items()
        if (note := result[f"{prefix}note"])
    ]


def _describe(result: dict[str, Any]) -> None:
    for split, prefix in KEY_PREFIXES.items():
        base, sft = (figure(result, prefix + name, signed=True) for name in ("gain", "gain_over_sft"))
        print(f"{split}: {GAIN_LABELS[result['measure']]} over the base model {base}, over SFT {sft}")
    for alert in result["alerts"]:
        print(f"Alert: {alert}")
    for note in (*result["highlights"], *result["notes"]):
        print(f"Note: {note}")
    for warning in result["warnings"]:
        print(f"Warning: {warning}")
    checks = ("exploit_rate", "reward_gap", "validity")
    print(", ".join(f"{name.replace('_', ' ')} {number(result[name])}" for name in checks))
    for example in result["examples"]:
        print(f"  {example['id']} ({', '.join(example['kinds'])}): {example['reply']!r}")
    for gate in ("improved", "anti_hacking_passed"):
        print(f"{gate}: { {True: 'passed', False: 'FAILED', None: 'not measured'}[result[gate]] }")
    for failure in result["failures"]:
        print(f"  {failure}")


if __name__ == "__main__":
    main(Settings, run, __doc__)
