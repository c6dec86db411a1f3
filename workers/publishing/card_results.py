"""The sections of a model card that show what was measured. Each yields its paragraphs."""

from collections.abc import Iterator
from itertools import accumulate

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
from workers.publishing.standings import Standings
from workers.stage.markdown import code, text

_VERDICTS = {True: "passed", False: "**FAILED**", None: "not measured"}
_PREFERENCE_ACCURACY = (
    " Preference accuracy is how often the preferred reply has the higher mean log-probability for a token, with the "
    "comparisons in which it is the longer and the shorter one counting equally."
)


def results(standings: Standings) -> Iterator[str]:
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


def gates(standings: Standings) -> Iterator[str]:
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


def trials(standings: Standings) -> Iterator[str]:
    if len(standings.trials) == 1:
        return
    yield "## Trials"
    ranked_by = standings.metric
    yield f"Ranked by {code(ranked_by)}." if ranked_by else "Not ranked: this is the first that completed."
    rows = []
    for trial in sorted(standings.trials, key=lambda trial: (trial["rank"] is None, trial["rank"])):
        compared = (trial["stages"]["compare"].get("result") if "compare" in trial["stages"] else None) or {}
        verdicts, metric = [_VERDICTS[compared.get(gate)] for gate in GATES], format_number(trial["metric"])
        rows.append([trial["rank"] or "", code(trial["id"]), trial["state"], metric, *verdicts])
    yield markdown_table(["rank", "trial", "state", "metric", *GATES], rows)


def robustness(standings: Standings) -> Iterator[str]:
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


def speed(standings: Standings) -> Iterator[str]:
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
