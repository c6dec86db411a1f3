"""Time and peak memory of the bootstrap and corpus stages, on generated files of growing size."""

import argparse
import csv
import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measuring import Measurement, measure

WORDS = [f"word{number}" for number in range(5000)]


def rows(count: int) -> Iterator[dict[str, str]]:
    """About 280 characters each. One in fifty repeats the row before it."""
    draw, row = random.Random(0), {}
    for number in range(count):
        if number % 50 != 1:
            row = {"prompt": " ".join(draw.choices(WORDS, k=30)), "completion": f"label_{number % 77}"}
        yield row


def write(path: Path, count: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            writer = csv.DictWriter(file, ["prompt", "completion"])
            writer.writeheader()
            writer.writerows(rows(count))
        elif path.suffix == ".json":
            file.writelines(("," if number else "[") + json.dumps(row) for number, row in enumerate(rows(count)))
            file.write("]")
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows(count))


def run_stage(stage: str, output_dir: Path, *flags: str | Path) -> Measurement:
    argv: list[str | Path] = [sys.executable, "-m", f"workers.{stage}", *flags, "--output-dir", output_dir]
    return measure(argv, output_dir.with_suffix(".log"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=["csv", "jsonl", "json"], default="csv")
    options = parser.parse_args()
    print("| rows | file | bootstrap | corpus | both | peak memory |\n| --- | --- | --- | --- | --- | --- |")
    for count in options.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            data = folder / f"rows.{options.format}"
            write(data, count)
            first = run_stage("bootstrap", folder / "raw", "--train", data)
            second = run_stage("corpus", folder / "corpus", "--data", folder / "raw")
            print(
                f"| {count:,} | {data.stat().st_size / 1e6:.0f} MB | {first.seconds:.1f} s | {second.seconds:.1f} s "
                f"| {first.seconds + second.seconds:.1f} s | {max(first.peak_bytes, second.peak_bytes) / 1e6:.0f} MB |"
            )


if __name__ == "__main__":
    main()
