"""Load a saved adapter and generate on a few held-out prompts."""

from pathlib import Path

from pydantic import PositiveInt

from workers.evaluation.settings import GenerationSettings
from workers.stage.command import main
from workers.stage.files import write_jsonl, write_result


class Settings(GenerationSettings):
    adapter: Path
    """The folder of the rl or sft stage, or of a PEFT adapter."""
    prompts: PositiveInt = 8
    """How many validation prompts get a reply."""


def run(settings: Settings) -> None:
    from workers.evaluation.engine import held_out_requests, open_policy

    policy, sampler = open_policy(settings, settings.adapter)
    requests = held_out_requests(settings, policy, settings.prompts)
    samples = []
    # The sampler fails on non-finite logits.
    for (problem, request), done in zip(requests.items(), sampler.sample(list(requests.values()), 0.0), strict=True):
        reply = policy.renderer.reply(done.tokens)["content"]
        prompt = policy.renderer.tokenizer.decode(request.prompt)
        samples.append(
            {"id": problem, "prompt": prompt, "reply": reply, "tokens": len(done.tokens)}
            | {"empty": not reply.strip(), "never_ending": done.stop_reason == "length"}
        )
        print(f"{problem}: {reply[:200]!r}")
    counts = {fault: sum(sample[fault] for sample in samples) for fault in ("empty", "never_ending")}
    faults = {"empty": "are empty", "never_ending": f"did not end within {settings.reply_tokens} tokens"}
    warnings = [f"{count} of {len(samples)} replies {faults[fault]}" for fault, count in counts.items() if count]
    for warning in warnings:
        print(f"Warning: {warning}")
    write_jsonl(settings.output_dir / "samples.jsonl", samples)
    figures = {"device": policy.device.type, "samples": len(samples), **counts, "warnings": warnings}
    write_result(settings.output_dir, policy.source.fields() | figures)


if __name__ == "__main__":
    main(Settings, run, __doc__)
