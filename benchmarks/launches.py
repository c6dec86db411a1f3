"""Launches a sweep with today's code or the first release's, and says where its time went."""

import compileall
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.measuring import CORES, PEERS, measure

RELEASE = "6aa772b"
ORCHESTRATOR = (sys.executable, "-m", "orchestrator")
_PACKAGES = ("orchestrator", "workers")

Row = dict[str, Any]


@dataclass(frozen=True)
class Version:
    name: str
    source: Path
    """Its packages go before the installed ones. `conf/` and `sweeps/` are found beside `orchestrator/`."""

    def environment(self) -> dict[str, str]:
        return {"PYTHONPATH": os.pathsep.join(filter(None, [str(self.source), os.environ.get("PYTHONPATH")]))}

    def prepare(self) -> None:
        """Compile it, as pip would have, and make sure that it is what a launch imports."""
        for package in _PACKAGES:
            compileall.compile_dir(self.source / package, quiet=1)
            asking = [sys.executable, "-P", "-c", f"import {package}; print({package}.__path__[0])"]
            found = Path(subprocess.check_output(asking, env=os.environ | self.environment(), text=True).strip())
            if found != self.source / package:
                sys.exit(f"{package} is imported from {found}, and not from {self.source}.")


TODAY = Version("today", PEERS.parents[1])


def released(folder: Path) -> Version:
    """Unpacks the release in a new folder."""
    archive = subprocess.run(["git", "archive", RELEASE], cwd=TODAY.source, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"The release is taken from git, so this needs a clone whose history has {RELEASE}.")
    folder.mkdir()
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    version = Version("release", folder.resolve())
    version.prepare()
    return version


@dataclass(frozen=True)
class Launch:
    started_at: float
    seconds: float
    sweep: Path
    manifest: Row

    def commands(self, stage: str | None = None) -> list[Row]:
        """The attempts of one stage or of all, without the services."""
        rows = self.manifest["commands"]
        return [row for row in rows if not row.get("service") and stage in (None, row["stage"])]

    def services(self) -> list[Row]:
        return [row for row in self.manifest["commands"] if row.get("service")]


def launch(version: Version, folder: Path, *words: str) -> Launch:
    """In a folder that has seen no launch. Exits if it fails."""
    folder.mkdir(parents=True, exist_ok=True)
    started_at = time.time()
    seconds = measure([*ORCHESTRATOR, *words], folder / "launch.log", folder, version.environment()).seconds
    [manifest] = folder.glob("outputs/sweeps/*/status.json")
    return Launch(started_at, seconds, manifest.parent, json.loads(manifest.read_text(encoding="utf-8")))


def print_profile(title: str, done: Launch) -> None:
    """Each command is taken to hold one core."""
    rows, by_stage = done.commands(), defaultdict(list)
    for row in rows:
        by_stage[row["stage"]].append(row["elapsed_seconds"])
    first, last = min(row["started_at"] for row in rows), max(row["finished_at"] for row in rows)
    busy, slots = sum(map(sum, by_stage.values())), CORES * (last - first)
    print(f"\n{title}: {done.seconds:.1f} s")
    print(f"  {first - done.started_at:.1f} s before the first command, ", end="")
    print(f"{done.started_at + done.seconds - last:.1f} s after the last")
    print(f"  between them, {CORES} slots ran {len(rows)} commands for {busy:.1f} s and idled for {slots - busy:.1f} s")
    stages = sorted(by_stage.items(), key=lambda item: -sum(item[1]))
    print("  " + ", ".join(f"{name} {sum(times):.1f} s ({len(times)})" for name, times in stages), flush=True)
