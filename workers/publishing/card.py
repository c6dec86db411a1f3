"""The model card of a sweep's best trial. A section whose stage did not run is left out."""

import json
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from workers.envs.registry import PLUGINS
from workers.evaluation.comparison import INTERMEDIATE
from workers.evaluation.formatting import (
    GAIN_LABELS,
    LABELS,
    format_metric,
    format_number,
    markdown_table,
    metrics_table,
)
from workers.evaluation.gates import GATES
from workers.evaluation.predictions import KEY_PREFIXES, baseline_labels
from workers.models.artifact import METHODS, Origin, kept_step_note
from workers.publishing.standings import Standings
from workers.publishing.usage import usage
from workers.stage.files import JsonObject
from workers.stage.markdown import code, one_line, text

_VERDICTS = {True: "passed", False: "**FAILED**", None: "not measured"}
_KINDS = {"adapter": "adapter", "full": "full weights"}
_TUNINGS = {
    "lora": "A LoRA adapter for {}",
    "qlora": "A QLoRA adapter for the 4-bit (NF4) weights of {}",
    "full": "All the weights of {}",
}
_PREFERENCE_ACCURACY = (
    " Preference accuracy is how often the preferred reply has the higher mean log-probability for a token, with the "
    "comparisons in which it is the longer and the shorter one counting equally."
)
_SHOWN_ELSEWHERE = {"tuning", "model", "revision", "miniature", "adapter", "data", "env", "init", "init_optimizer"}
_MEASURED_ON_TEST = re.compile(
    rf"(evaluate|evaluate_({'|'.join(INTERMEDIATE)})|baselines|ablations)\.(?!validation_|splits\.)|robustness\.|compare\.(?!validation_)\w*gain"
)


def model_card(standings: Standings, name: str, license_id: str | None) -> str:
    sections = (_summary, _lineage, _results, _plugins, _gates, _trials, _robustness, _speed, _data, _settings, usage)
    paragraphs = [paragraph for section in sections for paragraph in section(standings)]
    return "\n\n".join([f"---\n{_metadata(standings, name, license_id)}\n---", f"# {text(name)}", *paragraphs]) + "\n"


def _metadata(standings: Standings, name: str, license_id: str | None) -> str:
    fetched, final = standings.result("fetch"), standings.result("evaluate")
    sources = standings.result("corpus").get("sources", [])
    datasets = sorted(filter(None, {_hub_id(entry["source"]) for entry in sources}))
    # The Hub files a score under its data set, so it must be the one whose own test rows were used.
    tested = {_hub_id(entry["source"]) for entry in sources if entry["split"] == "test"}
    dataset = (tested.pop() if len(tested) == 1 else None) or "custom"
    scores = [
        EvalResult(
            task_type="text-generation",
            dataset_type=dataset,
            dataset_name=f"{final['problems']} held-out problems",
            dataset_split="test",
            metric_type=metric,
            metric_value=round(final[metric], 4),
        )
        for metric in ("preference_accuracy", "accuracy", "mean_reward", "loss")
        if final.get(metric) is not None and not final["miniature"]
    ]
    tunings = {"lora": ["lora"], "qlora": ["lora", "qlora"], "full": []}[standings.tuning]
    data = ModelCardData(
        # The Hub refuses a base model that is not one of its own.
        base_model=fetched["model"] if fetched.get("source") == "hub" else None,
        datasets=datasets or None,
        library_name="transformers" if standings.tuning == "full" else "peft",
        pipeline_tag="text-generation",
        license=license_id,
        tags=[
            *tunings,
            *(standings.label(stage).lower() for stage in standings.lineage if stage in standings.best["stages"]),
        ],
        model_name=one_line(name) if scores else None,
        eval_results=scores or None,
    )
    return str(data.to_yaml())


def _hub_id(source: str) -> str | None:
    """None too for a local folder that is laid out like a data set, which the Hub would not know."""
    name = source.removeprefix("hub ")
    return name if name != source and not Path(name).is_dir() else None


def _summary(standings: Standings) -> Iterator[str]:
    fetched = standings.result("fetch")
    base = code(standings.base_name) + (f" at revision {code(fetched['revision'])}" if fetched.get("revision") else "")
    trained = [stage for stage in standings.lineage if not standings.result(stage).get("skipped")]
    method = " and then ".join(_method_name(standings, stage) for stage in trained) or "no method"
    trial = f"trial {code(standings.best['id'])} of {code(standings.sweep)}"
    start = f" from {code(standings.origins[-1]['name'])}" if standings.origins else ""
    # Full weights from an init have no other base than that.
    what = "Full weights" if start and standings.tuning == "full" else _TUNINGS[standings.tuning].format(base)
    yield f"{what}, trained{start} by {method}: {trial}."
    if fetched.get("source") == "miniature":
        yield "> **A rehearsal.** A miniature with random weights stood in for that model. No figure here describes it."
    elif any(standings.result(stage).get("recipe", {}).get("step_cap") for stage in standings.lineage):
        yield "> **A short run.** The budget capped the training, so the figures show only that the sweep runs."
    yield from (f"> {note}" for plugin in PLUGINS for note in plugin.card_notes(standings.result))
    for stage in standings.lineage:
        if reason := standings.result(stage).get("stop_reason"):
            yield f"> **{standings.label(stage)} stopped early.** {text(reason)}"
    sft = standings.result("sft")  # `compare` says the same of RL and DPO.
    if sft.get("skipped"):
        yield "> The task has no demonstrations, so SFT trained nothing."
    if note := kept_step_note("sft", sft.get("kept_step"), sft.get("steps")):
        yield f"> {note}."
    if len(standings.trials) > 1 and _MEASURED_ON_TEST.match(standings.metric or ""):
        yield f"> **Chosen on the test split,** by {code(standings.metric)}, so the test figures flatter this trial."
    for alert in standings.result("compare").get("alerts", []):
        yield f"> **{text(alert)}.**"
    for stage in ("own_demonstrations", "compare"):
        for highlight in standings.result(stage).get("highlights", []):
            yield f"> {text(highlight)}."
    for failure in standings.result("compare").get("failures", []):
        yield f"> **A gate failed:** {text(failure)}."
    for stage in (*(f"check_{method}" for method in METHODS), "merge", "compare"):
        for warning in standings.result(stage).get("warnings", []):
            yield f"> **Warning from `{stage}`:** {text(warning)}."


def _method_name(standings: Standings, stage: str) -> str:
    return METHODS[stage] + f" with {standings.label(stage)}" * (stage == "dpo")


def _lineage(standings: Standings) -> Iterator[str]:
    if not (origins := standings.origins):
        return
    yield "## Lineage"
    rows = [
        [
            code(origin["name"]),
            _KINDS[origin["kind"]] + " and optimizer state" * origin["optimizer"],
            _made_by(origin, before),
        ]
        for before, origin in zip((None, *origins), origins, strict=False)
    ]
    own = [
        f"{_method_name(standings, stage)} ({_steps_in_model(standings.result(stage))} steps)"
        for stage in standings.lineage
    ]
    yield "Each model was trained from the one above it. The data and the settings below are those of the last alone."
    yield markdown_table(["model", "handed on", "made by"], [*rows, ["this model", "", ", then ".join(own)]])
    yield "Nothing checks that the earlier training left out the problems that are held out here."


def _steps_in_model(result: JsonObject) -> object:
    return result.get("kept_step", result.get("steps", "?"))


def _made_by(origin: Origin, before: Origin | None) -> str:
    inherited = len(before["methods"]) if before and before["kind"] == "adapter" else 0
    names = {**METHODS, "merge": "merging"}
    return (
        ", then ".join(names.get(method, "not recorded") for method in origin["methods"][inherited:]) or "not recorded"
    )


def _results(standings: Standings) -> Iterator[str]:
    base, final = standings.result("baselines"), standings.result("evaluate")
    if not final:
        return
    policies = {label: base[name] for name, label in baseline_labels(base).items()} | {"base model": base}
    if standings.origins and "sft" not in standings.lineage:
        policies["init"] = standings.result("evaluate_sft")
    labels = list(accumulate(map(standings.label, standings.lineage), "{} and {}".format))
    for stage, label in zip(standings.lineage[:-1], labels, strict=False):
        policies[label] = standings.result(f"evaluate_{stage}")
    policies[f"{labels[-1]} (this model)"] = final
    yield "## Results"
    recipe, method = final["recipe"], "Greedy replies, with 95% intervals."
    if final["loss"] is not None:
        method = "The mean loss for a token of the held-out replies, with 95% intervals."
    elif final["k"]:
        method += (
            f" avg@k and pass@k are from k = {final['k']} samples at temperature {recipe['temperature']}, "
            f"on the first {final['sampled_problems']} problems."
        )
    yield f"On the test split. {method}" + _PREFERENCE_ACCURACY * ("preference_accuracy" in final)
    yield metrics_table({name: metrics for name, metrics in policies.items() if metrics})
    for split in final["splits"]:
        seen = [stage for stage in standings.lineage if split in standings.result(stage).get("trained_splits", ())]
        caveat = f", which {' and '.join(map(str.upper, seen))} trained on, so it is not held out" if seen else ""
        yield f"On the split {code(split)}{caveat}:"
        yield metrics_table({n: f["splits"][split] for n, f in policies.items() if f and split in f.get("splits", {})})


def _plugins(standings: Standings) -> Iterator[str]:
    for plugin in PLUGINS:
        for section in plugin.card_sections(standings.result):
            yield from (f"## {section.title}", section.text, markdown_table(section.header, section.rows))


def _gates(standings: Standings) -> Iterator[str]:
    if not (compared := standings.result("compare")):
        return
    yield "## Gates"
    yield "Decided on the validation split. " + " ".join(f"`{gate}`: {_VERDICTS[compared[gate]]}." for gate in GATES)
    if compared["policy"] == "dpo":
        start = "SFT" if "sft" in standings.lineage else "the init"
        yield f"`improved` asks for a sure gain in preference accuracy over {start}."
    labels = {"gain": "over the base model"}
    for method in (method for method in INTERMEDIATE if method != compared["policy"]):
        is_init = standings.origins and method not in standings.lineage
        name = "the init" if is_init else method.upper()
        alone = (
            "the init and SFT" if standings.origins and standings.origins[-1]["kind"] == "adapter" else f"{name} alone"
        )
        labels[f"gain_over_{method}"] = f"over {name}"
        labels[f"{method}_gain"] = f"of {name if is_init else alone}, over the base model"
    # After DPO, the replies' own metric has keys beside those of the preferences.
    for start, metric in {"": compared["measure"], **{f"{name}_": name for name in GAIN_LABELS}}.items():
        gains = [
            [label, *(format_metric(compared, prefix + start + key, signed=True) for prefix in KEY_PREFIXES.values())]
            for key, label in labels.items()
            if any(compared.get(prefix + start + key) is not None for prefix in KEY_PREFIXES.values())
        ]
        if gains:
            yield markdown_table([f"paired {GAIN_LABELS[metric]}", *KEY_PREFIXES], gains)
    if compared["exploit_rate"] is not None:
        limits = compared["thresholds"]
        rate, gap, validity = (format_number(compared[name]) for name in ("exploit_rate", "reward_gap", "validity"))
        checks = [
            ["exploit rate", rate, f"at most {limits['max_exploit_rate']}"],
            ["training less held-out reward", gap, f"at most {limits['max_reward_gap']}"],
            ["valid replies", validity, f"at least {limits['min_validity']}"],
        ]
        yield markdown_table(["check", "measured", "limit"], checks)


def _trials(standings: Standings) -> Iterator[str]:
    if len(standings.trials) == 1:
        return
    yield "## Trials"
    ranked_by = standings.metric
    yield f"Ranked by {code(ranked_by)}." if ranked_by else "Not ranked: this is the first that completed."
    rows = []
    for trial in sorted(standings.trials, key=lambda trial: (trial["rank"] is None, trial["rank"])):
        gates = (trial["stages"]["compare"].get("result") if "compare" in trial["stages"] else None) or {}
        verdicts, metric = [_VERDICTS[gates.get(gate)] for gate in GATES], format_number(trial["metric"])
        rows.append([trial["rank"] or "", code(trial["id"]), trial["state"], metric, *verdicts])
    yield markdown_table(["rank", "trial", "state", "metric", *GATES], rows)


def _robustness(standings: Standings) -> Iterator[str]:
    if not (result := standings.result("robustness")):
        return
    metric = result["measure"]
    yield "## Robustness"
    yield f"On the first {result['clean']['problems']} test problems. A positive drop means that the model did worse."
    rows = [["none", "", format_metric(result["clean"], metric), ""]]
    for kind in result["perturbations"]:
        own = result[kind]
        drop = format_metric(own, "drop", signed=True) if own["changed"] else "not measured"
        rows.append([kind, own["changed"], format_metric(own, metric), drop])
    yield markdown_table(["perturbation", "prompts changed", LABELS[metric], "paired drop"], rows)


def _speed(standings: Standings) -> Iterator[str]:
    if not (timed := standings.result("benchmark")):
        return
    yield "## Speed"
    device = text(timed["device_name"])
    held = {"lora": ", adapter unmerged", "qlora": ", adapter unmerged, base in 4 bits", "full": ""}[standings.tuning]
    threads = f", threads: {timed['threads']}" * (timed["device"] == "cpu")
    yield (
        f"{timed['prompts']} prompts of about {timed['mean_prompt_tokens']:.0f} tokens, with replies of about "
        f"{timed['mean_reply_tokens']:.0f}, on {device} ({timed['dtype']}{threads}){held}. "
        f"{timed['tokens_per_second']:.1f} tokens a second one by one and {timed['batch_tokens_per_second']:.1f} as a "
        f"batch. Peak memory {timed['peak_memory_bytes'] / 1e9:.2f} GB."
    )
    ranks, names = ("p50", "p90", "p99"), {"first_token_seconds": "first token", "latency_seconds": "whole reply"}
    rows = [[label, *(format_number(timed[f"{name}_{rank}"]) for rank in ranks)] for name, label in names.items()]
    yield markdown_table(["seconds to", *ranks], rows)


def _data(standings: Standings) -> Iterator[str]:
    if "sources" not in (corpus := standings.result("corpus")):
        return
    yield "## Data"
    rows = [
        [text(s["split"]), _code(s["source"]), text(s["revision"] or ""), s["rows_read"], s["rows_kept"]]
        for s in corpus["sources"]
    ]
    yield markdown_table(["for", "source", "revision", "rows read", "rows kept"], rows)
    later = "dpo" if "dpo" in standings.lineage else "rl"  # The corpus calls its rows rl for either.
    counts = ", ".join(
        f"{text(later if split == 'rl' else split)} {count:,}" for split, count in corpus["splits"].items()
    )
    yield f"Rows in each split: {counts}."
    if corpus.get("disjoint"):
        yield f"SFT and {standings.label(later)} share no prompt."
    if "validation" in corpus.get("carved", ()):
        yield "Validation was carved out of the training data. If that is public, the base model may have seen it."


def _settings(standings: Standings) -> Iterator[str]:
    recipes = {stage: recipe for stage in standings.lineage if (recipe := standings.result(stage).get("recipe"))}
    if not recipes:
        return
    yield "## Settings"
    names = dict.fromkeys(name for recipe in recipes.values() for name, value in recipe.items() if value is not None)
    rows = [[code(n), *(_code(r.get(n)) for r in recipes.values())] for n in names if n not in _SHOWN_ELSEWHERE]
    rows.append(["steps taken", *(standings.result(stage)["steps"] for stage in recipes)])
    yield markdown_table(["setting", *recipes], rows)
    for env in filter(None, (recipe.get("env") for recipe in recipes.values())):
        weights = env["reward_modes"].get(env["reward_mode"], {})
        parts = [f"{code(part['use'])} x {weights.get(name, part['weight'])}" for name, part in env["reward"].items()]
        judged = "".join(f"the {p.name}'s shaped reward, on final answers judged by " for p in PLUGINS if p.name in env)
        if "environment" in env and "environment" not in env["reward"]:
            parts.append("the environment's own x 1")
        elif "tools" in env and "environment" not in env["reward"]:
            parts.append("and the tools' own `get_reward` if they have one")
        yield f"The reward: {judged}{', '.join(parts)}."
        if "tools" in env:
            yield f"The tools: {', '.join(map(code, env['tools']))}."


def _code(value: object) -> str:
    return "" if value is None else code(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
