"""Measure any model, trained here or elsewhere, on the held-out problems."""

from collections.abc import Iterator

from workers.data.problem import read_split
from workers.evaluation.settings import EvaluationSettings
from workers.inference.prompting import Prompting
from workers.inference.recorded import recorded_prompting
from workers.models.artifact import METHODS, Artifact, find_trained
from workers.models.init import find_init
from workers.stage.command import main
from workers.stage.files import result_if_any


class Settings(EvaluationSettings):
    init: str
    """A Hub id, a model's or an adapter's folder, a stage's folder or a sweep's best/. --model is it, or its base."""


def run(settings: Settings) -> None:
    from workers.evaluation.held_out import evaluate_held_out

    found, prompting = find_init(settings.init, settings.model), recorded_prompting(settings.init)
    if prompting and settings.chat_template_kwargs is None:
        settings = settings.model_copy(update={"chat_template_kwargs": prompting.chat_template_kwargs})
    alerts = list(_alerts(settings, found.model, prompting))
    for alert in alerts:
        print(f"ALERT: {alert}", flush=True)
    evaluate_held_out(settings, find_trained(found.adapter) if found.adapter else None, known=alerts)


def _alerts(settings: Settings, model: Artifact, prompting: Prompting | None) -> Iterator[str]:
    """What makes the ranking unfair to this model, or to the others."""
    if settings.env.reward is None:
        yield "the loss is per token, so it compares only models that have the same tokenizer"
    if METHODS.keys() & model.lineage and (carved := result_if_any(settings.corpus).get("carved")):
        yield (
            f"the {' and '.join(carved)} rows are carved out of task.train, on which {settings.init} may have been "
            "trained. Name rows that it has not seen in task.validation or task.test, and leave task.train out"
        )
    if prompting and prompting.system:
        problems = [problem for split in ("validation", "test") for problem in read_split(settings.corpus, split)]
        systems = {turn["content"] for problem in problems for turn in problem.messages if turn["role"] == "system"}
        if prompting.system not in systems and settings.env.plugin is None and not settings.env.environment:
            yield f"{settings.init} was trained with the system message {prompting.system!r}. Set task.system to it"


if __name__ == "__main__":
    main(Settings, run, __doc__)
