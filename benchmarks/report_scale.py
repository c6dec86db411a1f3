"""How long the report on a large, generated sweep takes to write, to open in Chromium, and to answer a click."""

import argparse
import json
import math
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import Browser, Page, sync_playwright

from orchestrator.records import Json, Manifest, SegmentHeader, StageEntry
from orchestrator.report import write_sweep_report
from orchestrator.store.documents import replace_document
from orchestrator.store.history import History, Journal, Segment, attempt_entry
from orchestrator.store.layout import ResultId, Root
from orchestrator.store.manifest import project, write_manifest
from orchestrator.store.receipts import Attempt

STAGES = ("prepare", "train", "evaluate", "export")
CASES = ((500, 400, 8), (500, 400, 100), (2500, 0, 0))
"""Trials, steps, and metrics in a step."""
TARGET_SECONDS = 10
# Without these, Chromium calls its maker's hosts at every start.
_QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


def find_chromium() -> str | None:
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        flags = [*_QUIET.split(), "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        with playwright.chromium.launch(executable_path=find_chromium(), args=flags) as browser:
            yield browser


def wait_until_drawn(page: Page) -> None:
    page.wait_for_selector("body:not([aria-busy])", timeout=120_000)


def make_sweep(root: Root, trials: int, steps: int, metrics: int) -> Manifest:
    """The records of a random search on 8 GPUs, in which one trial in fifty runs out of memory."""
    draw, sweep = random.Random(0), root.sweep("large")
    header: SegmentHeader = {
        "metric": "evaluate.accuracy",
        "goal": "max",
        "average_over": [],
        "require": [],
        "budget": None,
        "device": None,
        "training_mode": None,
        "artifact_repo_id": None,
        "trials": [],
        "started_at": 1.8e9,
        "command_line": [],
        "launch_folder": str(root.folder),
        "root": str(root.folder),
        "host": "node",
        "git_commit": None,
        "git_dirty": None,
        "versions": {},
        "recipe": {"overrides": []},
    }
    journal, free_at = Journal(Segment(sweep.segment(1), header)), [1.8e9] * 8
    for number in range(trials):
        lr, rank = 10 ** draw.uniform(-6, -3), draw.choice([4, 8, 16, 32, 64])
        params = {"lr": lr, "rank": rank, "schedule": draw.choice(["cosine", "linear"])}
        trial = f"lr-{lr:.5g}_rank-{rank}_schedule-{params['schedule']}"
        header["trials"].append({"id": trial, "params": params, "model_id": None})
        score = 0.8 * math.exp(-((math.log10(lr) + 4.3) ** 2) / 3) + rank / 800 + draw.gauss(0, 0.015)
        for stage in STAGES:
            result, gpu = ResultId(stage, f"{number:016x}"), free_at.index(min(free_at))
            seconds = draw.uniform(300, 900) if stage == "train" else draw.uniform(5, 60)
            ending: Json = {"returncode": 0, "elapsed_seconds": seconds, "host": "node", "gpus": [str(gpu)]}
            if failed := stage == "train" and number % 50 == 49:
                ending |= {"returncode": 1, "reason": "oom", "error_message": "Exit code 1: CUDA out of memory."}
            args = ["python", f"{stage}.py", "--lr", str(lr)]
            attempt = Attempt(
                f"{result}-1", str(result), "large", 1, 1, [trial], args, f"{result}.log", free_at[gpu], **ending
            )
            free_at[gpu] += seconds
            entry: StageEntry = {"stage": stage, "scope": "trial", "run_ids": [trial], **attempt_entry(attempt)}
            entry |= {"state": "failed" if failed else "ok", "path": root.relative(root.result_folder(result))}
            if stage == "evaluate":
                entry["figures"] = {"accuracy": score, "accuracy_interval": [score - 0.03, score + 0.03]}
            journal.add({"event": "ended", "attempt": attempt})
            journal.add({"event": "stage", "id": str(result), "entry": entry})
            if stage == "train" and steps:
                _write_metrics(root.result_folder(result), score, steps, metrics, draw)
            if failed:
                break
    journal.add({"event": "finished", "status": "failed", "at": max(free_at)})
    replace_document(sweep.segment(1).header, header)
    journal.flush()
    write_manifest(sweep, manifest := project(History.load(root, "large")))
    return manifest


def _write_metrics(folder: Path, score: float, steps: int, metrics: int, draw: random.Random) -> None:
    folder.mkdir(parents=True)
    others = [json.dumps({f"other/{n}": draw.random() for n in range(metrics - 3)})[1:] for _ in range(7)]
    with (folder / "metrics.jsonl").open("w") as file:
        for step in range(1, steps + 1):
            level = score * (1 - math.exp(-4 * step / steps))
            row: Json = {"step": step, "reward": draw.gauss(level, 0.02), "loss": draw.gauss(1 - level, 0.02)}
            row |= {"val/accuracy": draw.gauss(level, 0.01) if step % (steps // 8) == 0 else None}
            file.write(f"{json.dumps(row)[:-1]}, {draw.choice(others)}\n")


def _seconds(action: Callable[[], object], page: Page | None = None) -> float:
    started = time.perf_counter()
    action()
    if page:
        wait_until_drawn(page)
    return time.perf_counter() - started


def _measure(browser: Browser, root: Root, trials: int, steps: int, metrics: int) -> float:
    manifest, report = make_sweep(root, trials, steps, metrics), root.sweep("large").report
    argv = [sys.executable, "-m", "orchestrator", "report", "large", "--root", str(root.folder)]
    command = _seconds(lambda: subprocess.run(argv, check=True, stdout=subprocess.DEVNULL))
    at_the_end = _seconds(lambda: write_sweep_report(root, manifest))
    with browser.new_page(viewport={"width": 1366, "height": 800}) as page:
        page.on("pageerror", lambda error: sys.exit(f"The page failed: {error}"))
        times = [
            _seconds(lambda: page.goto(report.as_uri()), page),
            _seconds(lambda: page.click("#ranking th:nth-child(2)")),
            _seconds(lambda: page.click("#ranking .light >> nth=7"), page),
        ]
        drawn = page.locator(".legend button, .legend option:not(:first-child)").count()
    shown = " | ".join(f"{seconds:.1f} s" for seconds in (command, at_the_end))
    size, curves = report.stat().st_size / 1e6, f"{steps} steps of {metrics} metrics" if steps else "none"
    row = [f"{trials:,}", f"{len(manifest['commands']):,}", curves, str(drawn), shown, f"{size:.0f} MB"]
    print("|", " | ".join([*row, *(f"{seconds:.1f} s" for seconds in times)]), "|", flush=True)
    return command


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    if not find_chromium():
        sys.exit("There is no chromium on PATH.")
    columns = ["trials", "commands", "curves", "trials drawn", "`report`", "at a launch's end", "size"]
    columns += ["open", "sort", "highlight"]
    print("|", " | ".join(columns), "|\n" + "| --- " * len(columns) + "|")
    slowest = 0.0
    with chromium() as browser:
        for case in CASES:
            with tempfile.TemporaryDirectory() as folder:
                slowest = max(slowest, _measure(browser, Root.at(folder), *case))
    if slowest >= TARGET_SECONDS:
        sys.exit(f"A report took {slowest:.1f} s, and the target is under {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
