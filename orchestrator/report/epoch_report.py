"""Reads an RL run's metrics by epoch and, for a router, what each model was paid."""

from orchestrator.formatting import dollars, number
from orchestrator.records import Json
from orchestrator.report.blocks import Cell, Fact, Line, Note, Source, number_cell
from orchestrator.report.curves import series_of
from orchestrator.report.other_runs import Format, as_object, as_objects, as_text, folded, known, pairs_of, table_of


def _source(document: Json, title: str) -> Source:
    epochs, api = as_objects(document["epochs"]), as_object(document.get("api"))
    last, total = epochs[-1] if epochs else {}, as_object(api.get("_total"))
    accuracy = number(last.get("accuracy"))
    facts = [
        Fact("accuracy", accuracy and f"{accuracy}%", "in the last epoch"),
        Fact("mean reward", number(last.get("avg_reward")), "in the last epoch"),
        Fact("API cost", dollars(total.get("cost_usd"))),
        Fact("API calls", number(total.get("calls"))),
        Fact("peak GPU memory", f"{as_text(document['peak_vram_gb'])} GB" if document.get("peak_vram_gb") else ""),
    ]
    metrics = ("epoch", "avg_reward", "avg_loss", "accuracy")
    by_epoch = [
        [
            *(number_cell(epoch.get(name)) for name in metrics),
            *_spent(as_object(as_object(epoch.get("api")).get("_total"))),
        ]
        for epoch in epochs
    ]
    models = [
        [
            Cell(tag),
            *(Cell(as_text(as_object(usage).get(key))) for key in ("model", "provider")),
            *_spent(as_object(usage)),
        ]
        for tag, usage in api.items()
        if tag != "_total"
    ]
    spent = ["calls", "tokens in", "tokens out", "cost"]
    blocks = [
        *table_of(["epoch", "mean reward", "mean loss", "accuracy (%)", *spent], by_epoch),
        *table_of(["tag", "model", "provider", *spent], models),
        *folded("Reward terms", pairs_of(document.get("rewards")), open=True),
        *folded("Settings", pairs_of(document.get("config")), open=True),
    ]
    # One epoch is a row of the table, and no curve.
    rows = [{name: epoch.get(name) for name in metrics} for epoch in epochs if epochs[1:]]
    lines = [Line(title, [title], "", series_of(rows, "epoch"), "epoch")]
    notes = [Note(as_text(document["stop_reason"]), "warn")] if document.get("stop_reason") else []
    about = ["router report" if models else "RL report", as_text(document.get("version")), as_text(document.get("gpu"))]
    status = "stopped early" if document.get("stopped_early") is True else ""
    return Source(
        title,
        about,
        status,
        known(facts),
        notes,
        {"Router" if models else "Epochs": blocks},
        lines,
        [title] if rows else [],
    )


def _spent(usage: Json) -> list[Cell]:
    cost = usage.get("cost_usd")
    return [*(number_cell(usage.get(key)) for key in ("calls", "in_tok", "out_tok")), number_cell(cost, dollars(cost))]


EPOCH_REPORT = Format("epochs", list, "a router report (`epochs`)", _source)
