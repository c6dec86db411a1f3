"""Generates on a few validation prompts: to see that a saved model works, and to time it."""

import os
import platform
import re
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from workers.chat.offering import MALFORMED, runs_tools
from workers.data.problem import Message, read_split
from workers.envs.load import load_opening
from workers.evaluation.evaluator import load_evaluated
from workers.evaluation.settings import GenerationSettings
from workers.evaluation.workload import Sampled, Timed, sampling_work, taught_lengths, timing
from workers.models.artifact import Artifact
from workers.models.policy import Policy
from workers.sampling.sampler import Request, Sampler
from workers.sampling.transformers_sampler import TransformersSampler
from workers.stage.errors import StageError
from workers.stage.files import JsonObject, write_jsonl, write_result
from workers.stage.work import report_work

_PERCENTILES = (50, 90, 99)
_TEXT_PROMPT_TOKENS = 16


def check_replies(settings: GenerationSettings, model: Artifact, prompts: int) -> None:
    """Save some replies, and warn of those that are empty or do not end. The sampler fails on non-finite logits."""
    policy, sampler, requests, agents = _prepare(settings, model, prompts)
    samples = []
    with timing(sampler.pace) as timed:
        completions = sampler.sample(list(requests.values()), 0.0)
    for (problem, request), done in zip(requests.items(), completions, strict=True):
        message = policy.renderer.reply(done.tokens, request.prompt, agents.get(problem, ()))
        reply = message["content"]
        prompt = policy.renderer.tokenizer.decode(request.prompt)
        samples.append(
            {"id": problem, "prompt": prompt, "reply": reply, "tokens": len(done.tokens)}
            | {"empty": not (reply.strip() or message.get("tool_calls")), "never_ending": done.stop_reason == "length"}
        )
        calls = message.get("tool_calls", []) if problem in agents else []
        if problem in agents:
            samples[-1] |= {"tool_calls": calls, MALFORMED: MALFORMED in message}
        print(f"{problem}: {reply[:200]!r}", *(f"calls {call['function']!r:.200}" for call in calls))
    faults = {"empty": "are empty", "never_ending": f"did not end within {settings.reply_tokens} tokens"}
    faults |= {MALFORMED: "have a malformed tool call"} if agents else {}
    counts = {fault: sum(sample.get(fault, 0) for sample in samples) for fault in faults}
    if not any(problem.messages for problem in read_split(settings.corpus, "validation")):
        del faults["never_ending"]  # Plain text goes on.
    warnings = [
        f"{counts[fault]} of {len(samples)} replies {words}" for fault, words in faults.items() if counts[fault]
    ]
    for warning in warnings:
        print(f"Warning: {warning}")
    write_jsonl(settings.output_dir / "samples.jsonl", samples)
    result = {"device": policy.device.type, "samples": len(samples), **counts, "warnings": warnings}
    result |= {"tool_form": policy.renderer.tool_form} if agents else {}
    write_result(settings.output_dir, policy.source.fields() | result)
    replies = [(len(done.tokens), done.stop_reason == "length") for done in completions]
    _report_work(settings, model, policy, timed, replies, prompts, at_once=prompts)


def benchmark(settings: GenerationSettings, model: Artifact, prompts: int) -> None:
    os.environ.pop("ORCHESTRATOR_CPUS_FILE", None)  # Borrowed cores would make the times depend on the other stages.
    policy, sampler, requests, _ = _prepare(settings, model, prompts)
    with timing(sampler.pace) as timed:
        rows, metrics = _time_requests(sampler, requests)
    metrics |= {
        "peak_memory_bytes": policy.peak_memory_bytes(),
        "device": policy.device.type,
        "device_name": torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "dtype": str(policy.dtype).removeprefix("torch."),
    }
    for name, value in metrics.items():
        print(f"{name}: {round(value, 4) if isinstance(value, float) else value}")
    write_jsonl(settings.output_dir / "timings.jsonl", rows)
    write_result(settings.output_dir, policy.source.fields() | metrics)
    replies = [(row["reply_tokens"], row["reply_tokens"] == settings.reply_tokens) for row in rows]
    _report_work(settings, model, policy, timed, replies, prompts, at_once=1)


def _report_work(
    settings: GenerationSettings,
    model: Artifact,
    policy: Policy,
    timed: Timed,
    replies: Sequence[tuple[int, bool]],
    prompts: int,
    at_once: int,
) -> None:
    problems = read_split(settings.corpus, "validation")[:prompts]
    group = Sampled("prompts", timed, len(replies), len(replies), len(problems), at_once, replies)
    report_work(sampling_work(settings, [group], None, taught_lengths(settings, model, problems, policy.renderer)))


def _prepare(
    settings: GenerationSettings, model: Artifact, count: int
) -> tuple[Policy, TransformersSampler, dict[str, Request], dict[str, list[Message]]]:
    """The requests, by problem, are the first openings of validation episodes that leave room for a reply.

    Last come the openings that offer tools.
    """
    policy = load_evaluated(settings, model)
    sampler = TransformersSampler(policy, settings.sample_batch_size)  # So few replies would not repay vLLM's start.
    requests: dict[str, Request] = {}
    agents: dict[str, list[Message]] = {}
    opening = load_opening(settings.env)
    for problem in read_split(settings.corpus, "validation"):
        if problem.messages:
            prompt = policy.renderer.prompt(messages := opening(problem))
            agents |= {problem.id: messages} if runs_tools(messages) else {}
        else:  # Plain text is continued from its first words.
            prompt = policy.renderer.samples_of(problem, policy.max_length)[0].context[:_TEXT_PROMPT_TOKENS]
        if (room := policy.max_length - len(prompt)) > 0:
            requests[problem.id] = Request(prompt, min(settings.reply_tokens, room), seed=0)
        if len(requests) == min(count, settings.problem_cap or count):
            break
    if not requests:
        raise StageError(f"no validation prompt fits in {policy.max_length} tokens. Raise evaluate.max_length.")
    return policy, sampler, requests, agents


def _time_requests(sampler: Sampler, requests: dict[str, Request]) -> tuple[list[JsonObject], JsonObject]:
    """A row for each request, and the metrics. A sampler returns plain numbers, so a GPU has finished by then."""

    def timed(*batch: Request) -> tuple[float, int]:
        started = time.perf_counter()
        completions = sampler.sample(batch, 0.0)
        return time.perf_counter() - started, sum(len(completion.tokens) for completion in completions)

    warm_up = next(iter(requests.values()))
    timed(replace(warm_up, max_tokens=min(2, warm_up.max_tokens)))
    rows: list[JsonObject] = []
    for problem, request in requests.items():
        first, _ = timed(replace(request, max_tokens=1))
        whole, tokens = timed(request)
        lengths = {"prompt_tokens": len(request.prompt), "reply_tokens": tokens}
        rows.append({"id": problem, **lengths, "first_token_seconds": first, "latency_seconds": whole})
    batch_seconds, batch_tokens = timed(*requests.values())

    metrics: JsonObject = {"prompts": len(rows)}
    metrics |= {f"mean_{name}": fmean(row[name] for row in rows) for name in ("prompt_tokens", "reply_tokens")}
    for name in ("first_token_seconds", "latency_seconds"):
        metrics |= {f"{name}_p{rank}": float(np.percentile([row[name] for row in rows], rank)) for rank in _PERCENTILES}
    metrics["tokens_per_second"] = metrics["mean_reply_tokens"] / fmean(row["latency_seconds"] for row in rows)
    metrics["batch_tokens_per_second"] = batch_tokens / batch_seconds
    return rows, metrics


def _processor() -> str:
    about = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", about.read_text()) if about.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
