"""Runs the quickstart in an empty root, and prints its time, peak memory and accuracies.

Memory is the sum of the proportional set sizes of all its processes, Ray's included, sampled once a second.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil


def memory_of(process: psutil.Process) -> int:
    total = 0
    for member in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, default=Path("outputs"))
    root = parser.parse_args().root
    if root.exists():
        sys.exit(f"{root} exists, and results in it would be reused. Give another --root.")
    started, peak = time.monotonic(), 0
    sweep = subprocess.Popen([sys.executable, "-m", "orchestrator", "+sweep=quickstart", "--root", root])
    while sweep.poll() is None:
        peak = max(peak, memory_of(psutil.Process(sweep.pid)))
        time.sleep(1)
    if sweep.returncode:
        sys.exit(sweep.returncode)
    print(f"\n{time.monotonic() - started:.0f} s, {peak / 1e9:.2f} GB\n")
    print("| stage | trials | validation accuracy | test accuracy | its 95% interval | validity |")
    for stage in json.loads((root / "sweeps/quickstart/status.json").read_text())["stages"]:
        if stage["stage"] in ("baselines", "evaluate_sft", "evaluate"):
            result = stage["result"]
            interval = "{:.3f} to {:.3f}".format(*result["accuracy_interval"])
            figures = f"{result['validation_accuracy']:.3f} | {result['accuracy']:.3f} | {interval}"
            print(f"| {stage['stage']} | {', '.join(stage['run_ids'])} | {figures} | {result['validity']:.3f} |")


if __name__ == "__main__":
    main()
