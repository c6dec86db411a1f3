"""How fast a sampler replies, and on what."""

import platform
import re
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from workers.models.policy import Policy
from workers.sampling.sampler import Request, Sampler

PERCENTILES = (50, 90, 99)


def time_requests(sampler: Sampler, requests: dict[str, Request]) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """A row for each request, and the figures. A sampler returns plain numbers, so a GPU has finished by then."""

    def timed(*batch: Request) -> tuple[float, int]:
        started = time.perf_counter()
        completions = sampler.sample(batch, 0.0)
        return time.perf_counter() - started, sum(len(completion.tokens) for completion in completions)

    warm_up = next(iter(requests.values()))
    timed(replace(warm_up, max_tokens=min(2, warm_up.max_tokens)))
    rows: list[dict[str, Any]] = []
    for problem, request in requests.items():
        first, _ = timed(replace(request, max_tokens=1))
        whole, tokens = timed(request)
        lengths = {"prompt_tokens": len(request.prompt), "reply_tokens": tokens}
        rows.append({"id": problem, **lengths, "first_token_seconds": first, "latency_seconds": whole})
    batch_seconds, batch_tokens = timed(*requests.values())

    figures: dict[str, Any] = {"prompts": len(rows)}
    figures |= {f"mean_{name}": fmean(row[name] for row in rows) for name in ("prompt_tokens", "reply_tokens")}
    for name in ("first_token_seconds", "latency_seconds"):
        figures |= {f"{name}_p{rank}": float(np.percentile([row[name] for row in rows], rank)) for rank in PERCENTILES}
    figures["tokens_per_second"] = figures["mean_reply_tokens"] / fmean(row["latency_seconds"] for row in rows)
    figures["batch_tokens_per_second"] = batch_tokens / batch_seconds
    return rows, figures


def machine_figures(policy: Policy) -> dict[str, Any]:
    return {
        "peak_memory_bytes": policy.peak_memory_bytes(),
        "device": policy.device.type,
        "device_name": torch.cuda.get_device_name(policy.device) if policy.device.type == "cuda" else _processor(),
        "threads": torch.get_num_threads(),
        "dtype": str(policy.dtype).removeprefix("torch."),
    }


def _processor() -> str:
    about = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", about.read_text()) if about.exists() else None
    return named[1] if named else platform.processor() or platform.machine()
