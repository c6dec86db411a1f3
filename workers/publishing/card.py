"""The model card of a sweep's best trial. A section whose stage did not run is left out."""

import json
import re
from collections.abc import Iterator

from workers.envs.registry import PLUGINS
from workers.evaluation.comparison import INTERMEDIATE
from workers.evaluation.formatting import (
    markdown_table,
)
from workers.models.artifact import METHODS, Origin, kept_step_note
from workers.publishing.card_metadata import metadata
from workers.publishing.card_results import gates, results, robustness, speed, trials
from workers.publishing.standings import Standings
from workers.publishing.usage import usage
from workers.stage.files import JsonObject
from workers.stage.markdown import code, text

_KINDS = {"adapter": "adapter", "full": "full weights"}
_TUNINGS = {
    "lora": "A LoRA adapter for {}",
    "qlora": "A QLoRA adapter for the 4-bit (NF4) weights of {}",
    "full": "All the weights of {}",
}
_SHOWN_ELSEWHERE = {"tuning", "model", "revision", "miniature", "adapter", "data", "env", "init", "init_optimizer"}
_MEASURED_ON_TEST = re.compile(
    rf"(evaluate|evaluate_({'|'.join(INTERMEDIATE)})|baselines|ablations)\.(?!validation_|splits\.)|robustness\.|compare\.(?!validation_)\w*gain"
)


def model_card(standings: Standings, name: str, license_id: str | None) -> str:
    sections = (_summary, _lineage, results, _plugins, gates, trials, robustness, speed, _data, _settings, usage)
    paragraphs = [paragraph for section in sections for paragraph in section(standings)]
    return "\n\n".join([f"---\n{metadata(standings, name, license_id)}\n---", f"# {text(name)}", *paragraphs]) + "\n"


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


def _plugins(standings: Standings) -> Iterator[str]:
    for plugin in PLUGINS:
        for section in plugin.card_sections(standings.result):
            yield from (f"## {section.title}", section.text, markdown_table(section.header, section.rows))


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
