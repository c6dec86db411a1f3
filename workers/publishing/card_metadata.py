"""The YAML at the top of a model card, from which the Hub takes the base model, the data sets and the scores."""

from pathlib import Path

from huggingface_hub import EvalResult, ModelCardData

from workers.publishing.standings import Standings
from workers.stage.markdown import one_line


def metadata(standings: Standings, name: str, license_id: str | None) -> str:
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
