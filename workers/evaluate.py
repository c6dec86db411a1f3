"""Measure a trained model on the held-out problems."""

import shutil
from pathlib import Path

from workers.envs.registry import PLUGINS
from workers.evaluation.predictions import read_evaluation
from workers.evaluation.settings import EvaluationSettings
from workers.models.artifact import find_trained
from workers.stage.command import main
from workers.stage.errors import StageError
from workers.stage.files import replacing_folder, write_result


class Settings(EvaluationSettings):
    adapter: Path
    """The folder of the rl or sft stage, or of a PEFT adapter."""
    reuse: Path | None = None
    """An evaluation of this very adapter with these settings, which is copied instead of being made again."""


def run(settings: Settings) -> None:
    if settings.reuse:
        _copy(settings.reuse, settings)
        return

    from workers.evaluation.held_out import measure_held_out

    measure_held_out(settings, settings.adapter)


def _copy(source: Path, settings: Settings) -> None:
    result = read_evaluation(source)
    wanted = settings.keyed_values() | {"adapter": find_trained(settings.adapter).digest}
    if differing := [name for name, value in wanted.items() if result["recipe"].get(name) != value]:
        raise StageError(
            f"the evaluation in {source} has another {differing[0]}, so it cannot stand for this one. "
            "Launch the sweep again with these settings, or set stages.evaluate_sft.enabled=false."
        )
    with replacing_folder(settings.output_dir / "predictions") as partial:
        shutil.copytree(source / "predictions", partial, dirs_exist_ok=True)
    for plugin in PLUGINS:
        result |= plugin.copied_result(result, settings.output_dir)
    write_result(settings.output_dir, result)
    print(f"The final adapter is the one that {source} measured: took its predictions")


if __name__ == "__main__":
    main(Settings, run, __doc__)
