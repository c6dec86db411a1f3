"""A catalog of experiments."""

from orchestrator.report.blocks import Cell, Fact
from orchestrator.report.formats.lenient import as_objects, as_text, as_texts, pairs_of, table_of
from orchestrator.report.source import Source
from orchestrator.report.words import finite, number, number_cell
from orchestrator.store.documents import Json


def catalog_source(document: Json, title: str) -> Source:
    experiments, references = as_objects(document["experiments"]), as_texts(document.get("reference_experiments"))
    names, pinned = [as_text(each.get("experiment_id")) for each in experiments], set(references)
    rows = [
        [
            Cell(name, style="name"),
            Cell("reference" if name in pinned else "", style="good"),
            Cell(as_text(each.get("kind"))),
            number_cell(each.get("segments")),
            Cell(as_text(each.get("path")), style="code dim"),
        ]
        for name, each in zip(names, experiments, strict=True)
    ]
    segments = [finite(each.get("segments")) or 0 for each in experiments]
    facts = [
        Fact("experiments", number(len(experiments))),
        Fact("segments", number(sum(segments))),
        Fact("resumed", number(sum(count > 1 for count in segments)), "more than one segment"),
        Fact("references", number(len(references))),
    ]
    listed = {"reference_experiments": ", ".join(references) or None, "archive_bundle": document.get("archive_bundle")}
    blocks = [*table_of(["experiment", "pinned", "kind", "segments", "path"], rows), *pairs_of(listed)]
    updated = as_text(document.get("updated_at"))
    return Source(title, ["catalog", updated and f"updated {updated}"], facts=facts, sections={"Experiments": blocks})
