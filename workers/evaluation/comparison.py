"""Compares the policies of one lineage, from their saved predictions: gains, regressions, caveats and ablations."""

from itertools import combinations, pairwise, product
from pathlib import Path

from workers.envs.registry import PLUGINS
from workers.evaluation.formatting import GAIN_LABELS, LABELS, format_gain, markdown_table, metrics_table
from workers.evaluation.metrics import (
    Gain,
    PrimaryMetric,
    by_problem,
    paired_gain,
    preference_metrics,
    primary_metric,
    sampled_metrics,
    split_metrics,
    truncation_note,
)
from workers.evaluation.predictions import (
    KEY_PREFIXES,
    PREFERENCES,
    Prediction,
    baseline_labels,
    plugin_label,
    read_evaluation,
    read_predictions,
)
from workers.evaluation.settings import CONDITIONS
from workers.models.artifact import METHODS
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, replacing, write_result

Policies = dict[str, Path]
"""The folders of evaluations in the order of training: of `base`, then one for each method. Any may be absent."""
INTERMEDIATE = [method for method in METHODS if method not in ("dpo", "rl")]
"""The methods that another may follow. Each has keys of its own in the result of `compare`."""


class Comparison:
    def __init__(self, policies: Policies, *, sft_is_init: bool = False, dpo_label: str = "DPO") -> None:
        self._sft_is_init, self._dpo_label = sft_is_init, dpo_label
        self.policies, self.final = policies, list(policies)[-1]
        self.result = read_evaluation(policies[self.final])
        self.rows = read_predictions(policies[self.final], "validation")
        self.reply_metric = primary_metric(self.rows)
        self.metric: PrimaryMetric = "preference_accuracy" if self.final == "dpo" else self.reply_metric
        for folder in policies.values() if self.final == "dpo" else ():
            _require_preferences(folder)

    def label(self, name: str) -> str:
        if name == "dpo":
            return self._dpo_label
        return "the init" if name == "sft" and self._sft_is_init else policy_label(name)

    def gain(self, earlier: str, later: str, split: str = "validation", metric: PrimaryMetric | None = None) -> Gain:
        """Null unless they are two policies that were both evaluated."""
        both = earlier != later and {earlier, later} <= self.policies.keys()
        metric = metric or self.metric
        before, after = (_rows(self.policies[name], split, metric) if both else [] for name in (earlier, later))
        return paired_gain(before, after, metric)

    @property
    def metrics(self) -> list[PrimaryMetric]:
        """A model may rank replies better and write worse ones. The chosen ones' loss rises even if all goes well."""
        return [self.metric] if self.reply_metric in (self.metric, "loss") else [self.metric, self.reply_metric]

    def key_of(self, gain: str, metric: PrimaryMetric) -> str:
        return gain if metric == self.metric else f"{metric}_{gain}"

    def gains(self) -> JsonObject:
        pairs = {"gain": ("base", self.final)}
        for method in INTERMEDIATE:
            pairs |= {f"gain_over_{method}": (method, self.final), f"{method}_gain": ("base", method)}
        gains: JsonObject = {}
        for split, prefix in KEY_PREFIXES.items():
            for metric, (name, pair) in product(self.metrics, pairs.items()):
                key, paired = prefix + self.key_of(name, metric), self.gain(*pair, split, metric)
                gains |= {key: paired["gain"], f"{key}_interval": paired["interval"]}
        return gains

    def regressions(self) -> list[str]:
        """The gates see only the end of training, where one method's gain can hide another's harm."""
        first = next(iter(METHODS))
        steps = {self.label(new): (old, new) for old, new in pairwise(self.policies) if old != "base" or new == first}
        if "the init" in steps:
            steps["The init's training"] = steps.pop("the init")
        if self.final != first:
            steps["Training as a whole"] = ("base", self.final)
        return [
            f"{step} surely {'raised' if metric == 'loss' else 'lowered'} validation {LABELS[metric]}: "
            f"the {GAIN_LABELS[metric]} over {self.label(old)} is {format_gain(gain)}"
            for metric, (step, (old, new)) in product(self.metrics, steps.items())
            if (interval := (gain := self.gain(old, new, metric=metric))["interval"]) and interval[1] < 0
        ]

    def warnings(self) -> list[str]:
        """What makes a gain mean less than it seems to."""
        warnings, final = [], self.result["recipe"]
        for key, folder in self.policies.items():
            name, result = _in_words(key, self._sft_is_init), read_evaluation(folder)
            warnings += [warning for plugin in PLUGINS for warning in plugin.evaluation_warnings(result, name)]
            if differing := [key for key in ("model", "revision", *CONDITIONS) if result["recipe"][key] != final[key]]:
                warnings.append(f"{name} was evaluated with another {differing[0]} than the final model")
            for split in KEY_PREFIXES:
                own = _rows(folder, split, self.metric)
                if missing := len(own) - len(by_problem(own, self.metric)):
                    warnings.append(
                        f"the {LABELS[self.metric]} of {name} leaves out {missing} of {len(own)} {split} problems, "
                        "which were too long or could not be judged"
                    )
        if self.final == "dpo" and (note := self.result["validation_preference_note"]):
            warnings.append(note)
        if base := self.policies.get("base"):
            rivals = {"majority": "always giving the commonest training answer"}
            rivals |= baseline_labels(filter(plugin_label, read_evaluation(base)))
            for name, label in rivals.items():
                interval = paired_gain(read_predictions(base, "validation", name), self.rows, self.reply_metric)[
                    "interval"
                ]
                if interval and interval[0] <= 0:
                    warnings.append(f"the model is not surely better than {label}")
        return warnings

    def notes(self) -> list[str]:
        return [
            f"{_in_words(name, self._sft_is_init)}, {split}: {note}"
            for name, folder in self.policies.items()
            for split, prefix in KEY_PREFIXES.items()
            if (note := read_evaluation(folder)[f"{prefix}note"])
        ]


def _rows(folder: Path, split: str, metric: PrimaryMetric) -> list[Prediction]:
    return read_predictions(folder, split, PREFERENCES if metric == "preference_accuracy" else None)


def _require_preferences(folder: Path) -> None:
    if "validation_preference_accuracy" not in read_evaluation(folder):
        raise StageError(
            f"the evaluation in {folder} did not measure preference accuracy, by which DPO is judged. "
            "Set evaluate.preferences=true."
        )


def policy_label(name: str) -> str:
    return "the base model" if name == "base" else name.upper()


def _in_words(key: str, sft_is_init: bool) -> str:
    return (key.replace("sft", "init") if sft_is_init else key).replace("_", " ")


def write_ablations(policies: Policies, folder: Path, *, sft_is_init: bool = False) -> None:
    """Every policy's metrics, greedy and sampled, and its gain over each earlier one."""
    result: JsonObject = {}
    paragraphs = []
    for split, prefix in KEY_PREFIXES.items():
        metric, metrics, gains = _ablate(policies, split)
        # Flat, because the manifest leaves out a value that is large.
        result |= {"measure": metric} | {prefix + name: own for name, own in (metrics | gains).items()}
        paragraphs += [
            f"## {split}",
            metrics_table({_in_words(name, sft_is_init): own for name, own in metrics.items()}),
        ]
        if rows := [[_in_words(name, sft_is_init), g["problems"], format_gain(g)] for name, g in gains.items()]:
            paragraphs.append(markdown_table(["comparison", "problems", GAIN_LABELS[metric]], rows))
    text = "\n\n".join(paragraphs)
    print(text)
    with replacing(folder / "ablations.md") as file:
        file.write(f"# Ablations\n\nIntervals are 95%. Gains are paired by problem.\n\n{text}\n")
    write_result(folder, result)


def _ablate(policies: Policies, split: str) -> tuple[PrimaryMetric, dict[str, JsonObject], dict[str, Gain]]:
    rows, metrics = {}, {}
    baselines = baseline_labels(read_evaluation(policies["base"]) if "base" in policies else ())
    for name in baselines:
        if own := read_predictions(policies["base"], split, name):
            rows[name], metrics[name] = own, split_metrics(own)
    for name, folder in policies.items():
        recipe = read_evaluation(folder)["recipe"]
        limit = min(filter(None, (recipe["max_tokens"], recipe["token_cap"])))
        rows[name] = own = read_predictions(folder, split)
        metrics[name] = split_metrics(own) | {"note": truncation_note(own, limit)}
        if scored := read_predictions(folder, split, PREFERENCES):
            note = read_evaluation(folder)[f"{KEY_PREFIXES[split]}preference_note"]
            metrics[name] |= preference_metrics(scored) | {"preference_note": note}
        if own := read_predictions(folder, split, "sampled"):
            rows[sampled := f"{name}_sampled"] = own
            metrics[sampled] = split_metrics(own) | sampled_metrics(own) | {"note": truncation_note(own, limit)}

    final = list(policies)[-1]
    pairs = [(old + way, new + way) for way in ("", "_sampled") for old, new in combinations(policies, 2)]
    pairs += [(name, final) for name in baselines] + [(f"{name}_sampled", name) for name in policies]
    metric = primary_metric(rows[final])
    if final == "dpo":  # Only the policies themselves score given replies.
        metric = "preference_accuracy"
        for folder in policies.values():
            _require_preferences(folder)
        rows = {name: _rows(folder, split, metric) for name, folder in policies.items()}
    gains = {
        f"{new}_over_{old}": paired_gain(rows[old], rows[new], metric) for old, new in pairs if {old, new} <= {*rows}
    }
    return metric, metrics, gains
