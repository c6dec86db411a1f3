"""Installs the wheel, and takes Banking77's train.csv to predictions with the README's three commands.

Exits 1 unless the replies to Banking77's own test rows reach an accuracy of 0.7, within an hour.
"""

import argparse
import csv
import shutil
import subprocess
import sys
import time
from pathlib import Path

from workers.stage.files import read_result

REPOSITORY = Path(__file__).resolve().parents[1]
COMMANDS = (
    "orchestrator init intents train.csv",
    "orchestrator +sweep=intents",
    "python -m workers.predict --model outputs/sweeps/intents/best --input new.csv --output replies.csv",
)


def install_wheel(folder: Path) -> Path:
    """Gives the folder of the new environment's programs."""
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", str(folder)]
    subprocess.run(build, cwd=REPOSITORY, check=True)
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    pinned = ["--constraint", str(REPOSITORY / "constraints.txt")]
    subprocess.run([folder / "venv/bin/pip", "install", "--quiet", *pinned, *folder.glob("*.whl")], check=True)
    return folder / "venv/bin"


def rows_of(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with Banking77's train.csv and test.csv")
    parser.add_argument("folder", type=Path, help="a new folder to work in")
    options = parser.parse_args()
    project, labelled = options.folder.resolve() / "project", rows_of(options.data / "test.csv")
    project.mkdir(parents=True)
    programs = install_wheel(project.parent)
    shutil.copyfile(options.data / "train.csv", project / "train.csv")
    with (project / "new.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["text"], *([row["text"]] for row in labelled)])

    seconds = {}
    for command in COMMANDS:
        (program, *words), start = command.split(), time.monotonic()
        print(f"$ {command}", flush=True)
        subprocess.run([programs / program, *words], cwd=project, check=True)
        seconds[command] = time.monotonic() - start

    pairs = list(zip(labelled, rows_of(project / "replies.csv"), strict=True))
    accuracy = sum(row["category"] == replied["reply"].strip() for row, replied in pairs) / len(pairs)
    carved = read_result(next(project.glob("outputs/sweeps/intents/trials/*/evaluate")))
    print(*(f"{taken:7.0f} s  {command}" for command, taken in seconds.items()), sep="\n")
    print(f"Carved out of train.csv: validation {carved['validation_accuracy']:.3f}, test {carved['accuracy']:.3f}")
    print(f"replies.csv: {accuracy:.3f} of {len(pairs):,} rows")
    sys.exit(not (accuracy >= 0.7 and sum(seconds.values()) <= 3600))


if __name__ == "__main__":
    main()
