"""Makes a smoke run of the quickstart in an empty root, asks `plan` how long the real one will take, and runs that.

The folder is kept. Its `after_smoke/` is the root as `plan` saw it, from which `--recompute` estimates again.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from benchmarks.launches import ORCHESTRATOR
from orchestrator import Sweep
from orchestrator.cli.plan import plan_lines
from orchestrator.run.preview_records import UNKNOWN, Preview, Span

SWEEP = "quickstart"
MOST_ERROR = 0.3


def launch(folder: Path, name: str, overrides: list[str]) -> float:
    words = [f"+sweep={SWEEP}", *overrides, "--root", str(folder / "outputs")]
    with (folder / f"{name}.log").open("wb") as log:
        started = time.monotonic()
        code = subprocess.run([*ORCHESTRATOR, *words], stdout=log, stderr=log, check=False).returncode
    seconds = time.monotonic() - started
    print(f"The {name} run took {seconds:.0f} s, and exited {code}", flush=True)
    # A failed gate changes no time.
    manifest = folder / f"outputs/sweeps/{SWEEP}/status.json"
    if not manifest.exists() or any(stage["state"] != "ok" for stage in json.loads(manifest.read_text())["stages"]):
        sys.exit(f"Not all of its stages succeeded: see {log.name}")
    return seconds


def plan(root: Path, overrides: list[str]) -> Preview:
    preview = Sweep(SWEEP, overrides, root=root).plan()
    print("", *(text for text, _ in plan_lines(preview)), "", sep="\n", flush=True)
    return preview


def print_row(name: str, expected: Span, real: float) -> None:
    ends, error = f"{expected.least:.1f} to {expected.most:.1f}", expected.likely / real - 1
    print(f"| {name} | {expected.likely:.1f} | {ends} | {real:.1f} | {error:+.0%} |")


def compare(preview: Preview, folder: Path) -> float:
    """Returns the error of the whole launch."""
    launched = json.loads((folder / "real.json").read_text())
    manifest = json.loads((folder / f"outputs/sweeps/{SWEEP}/status.json").read_text())
    rows = [row for row in manifest["commands"] if row["started_at"] > launched["after"] and not row.get("service")]
    expected: dict[str, Span] = defaultdict(Span)
    for stage in preview.stages:
        if stage.action == "run":
            expected[stage.stage] += stage.seconds or UNKNOWN
    print("\n| stages | expected, s | its range | real, s | error |\n| --- | --- | --- | --- | --- |")
    for name, span in expected.items():
        if times := [row["elapsed_seconds"] for row in rows if row["stage"] == name]:
            print_row(f"{name} ({len(times)})", span, sum(times))
    print_row("all commands", sum(expected.values(), Span()), sum(row["elapsed_seconds"] for row in rows))
    assert preview.estimate
    first, last = min(row["started_at"] for row in rows), max(row["finished_at"] for row in rows)
    print_row("first start to last end", preview.estimate.seconds, last - first)
    print_row("the launch, with planning and Ray's start", preview.estimate.seconds, launched["seconds"])
    return float(preview.estimate.seconds.likely / launched["seconds"] - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="for both runs, such as budget.rehearsal=true")
    parser.add_argument("--work", type=Path, default=Path("outputs/plan_estimate"))
    parser.add_argument("--recompute", action="store_true", help="run nothing, and compare with the run in --work")
    arguments = parser.parse_args()
    folder, overrides = arguments.work.resolve(), arguments.overrides
    if arguments.recompute:
        preview = plan(folder / "after_smoke", overrides)
    elif folder.exists():
        sys.exit(f"{folder} exists, and results in it would be reused. Give another --work, or --recompute.")
    else:
        folder.mkdir(parents=True)
        launch(folder, "smoke", ["budget=smoke", *overrides])
        shutil.copytree(folder / "outputs", folder / "after_smoke", symlinks=True)
        os.sync()  # Or the real run would wait for the copy.
        preview, after = plan(folder / "outputs", overrides), time.time()
        (folder / "real.json").write_text(json.dumps({"after": after, "seconds": launch(folder, "real", overrides)}))
    if abs(error := compare(preview, folder)) > MOST_ERROR:
        sys.exit(f"The estimate is off by {error:+.0%}.")


if __name__ == "__main__":
    main()
