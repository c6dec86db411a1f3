"""Time the final model: first token, whole replies, throughput and memory."""

from pathlib import Path

from pydantic import PositiveInt

from workers.evaluation.settings import GenerationSettings
from workers.stage.command import main
from workers.stage.files import write_jsonl, write_result


class Settings(GenerationSettings):
    adapter: Path
    """The folder of the rl or sft stage, or of a PEFT adapter."""
    prompts: PositiveInt = 16
    """How many validation prompts are timed, one by one and then as a batch."""


def run(settings: Settings) -> None:
    from workers.evaluation.engine import held_out_requests, open_policy
    from workers.evaluation.timing import machine_figures, time_requests

    policy, sampler = open_policy(settings, settings.adapter)
    rows, figures = time_requests(sampler, held_out_requests(settings, policy, settings.prompts))
    figures |= machine_figures(policy)
    for name, value in figures.items():
        print(f"{name}: {round(value, 4) if isinstance(value, float) else value}")
    write_jsonl(settings.output_dir / "timings.jsonl", rows)
    write_result(settings.output_dir, policy.source.fields() | figures)


if __name__ == "__main__":
    main(Settings, run, __doc__)
