"""Kills commands, Ray workers and the driver at random while a sweep runs, and relaunches it until it is done.

Exits 1 if a result is lost, a stage runs after its receipt, a process survives, or the manifest fails to parse.
"""

import argparse
import contextlib
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import psutil

TRIALS, STAGES = 50, 4
# Each stage notes whether its receipt exists already, starts a detached child, and passes on what it was given.
STAGE = """
[ -e "$(dirname "$1")/../receipts/$(basename "$1").json" ] && echo "$1" >> ran_after_receipt
setsid sleep 600 &
sleep "$CHAOS_SECONDS"
echo "$(cat "$3/chain" 2>/dev/null)$2 " > "$1/chain"
"""


def write_sweep(folder: Path, slots: int) -> None:
    stages = {
        f"s{n}": {
            "cmd": ["bash", "stage.sh", "${out:}", f"${{x}}.{n}", f"${{out:s{n - 1}}}" if n else "/nowhere"],
            "retries": 2,
        }
        for n in range(STAGES)
    }
    sweep = {"x": 0, "sweep": {"params": {"x": list(range(TRIALS))}}, "stages": stages}
    (folder / "sweeps").mkdir()
    (folder / "sweeps/chaos.yaml").write_text(json.dumps(sweep | {"cluster": {"cpus": slots, "dashboard": False}}))
    (folder / "stage.sh").write_text(STAGE)


def words_of(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Chaos:
    def __init__(self, folder: Path, seed: int, stage_seconds: float) -> None:
        self.folder = folder
        self.manifest = folder / "outputs/sweeps/chaos/status.json"
        self.counts: Counter[str] = Counter()
        self.seen: set[psutil.Process] = set()
        self.over = threading.Event()
        self._random = random.Random(seed)
        self._env = os.environ | {"CHAOS_FOLDER": str(folder), "CHAOS_SECONDS": str(stage_seconds)}

    def read_manifest_all_the_time(self) -> None:
        while not self.over.wait(0.02):
            with contextlib.suppress(FileNotFoundError):
                text = self.manifest.read_text()
                self.counts["manifest reads"] += 1
                try:
                    json.loads(text)
                except ValueError:
                    self.counts["unparsable reads"] += 1

    def launch_and_kill(self) -> int:
        self.counts["launches"] += 1
        command = [sys.executable, "-m", "orchestrator", "+sweep=chaos"]
        driver = psutil.Popen(command, cwd=self.folder, env=self._env, stdout=subprocess.DEVNULL)
        while driver.poll() is None:
            time.sleep(self._random.uniform(0.2, 1.6))
            with contextlib.suppress(psutil.Error):
                family = driver.children(recursive=True)
                self.seen.update(family)
                commands = [process for process in family if words_of(process).startswith("bash stage.sh")]
                workers = [process for process in family if words_of(process).startswith("ray::chaos/")]
                victims = {"commands": commands, "workers": workers, "drivers": [driver] if commands else []}
                kind = self._random.choices(list(victims), [5, 4, 1])[0]
                if victims[kind]:
                    self._random.choice(victims[kind]).kill()
                    self.counts[f"killed {kind}"] += 1
        return int(driver.wait())

    def survivors(self) -> set[psutil.Process]:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("CHAOS_FOLDER") == str(self.folder):
                    self.seen.add(process)
        return set(filter(is_alive, self.seen))

    def faults(self) -> dict[str, int]:
        receipts = [json.loads(path.read_text()) for path in self.folder.glob("outputs/receipts/*.json")]
        successes = Counter(
            receipt["attempt"]["result"].partition(".")[0] for receipt in receipts if "attempt" in receipt
        )
        noted = self.folder / "ran_after_receipt"
        whole = 0
        for x in range(TRIALS):
            for n in range(STAGES):
                chain = self.manifest.parent / f"trials/x-{x}/s{n}/chain"
                whole += chain.exists() and chain.read_text().split() == [f"{x}.{m}" for m in range(n + 1)]
        rows = json.loads(self.manifest.read_text())["commands"]
        recorded = sum(row["reason"] is None and row["args"][0] == "bash" for row in rows)
        return {
            "lost results": TRIALS * STAGES - whole,
            "successes missing from the manifest, or in it twice": abs(TRIALS * STAGES - recorded),
            "stages that ran again after their receipt": sum(successes.values())
            - len(successes)
            + (len(noted.read_text().splitlines()) if noted.exists() else 0),
            "surviving processes": len(self.survivors()),
            "unparsable reads": self.counts.pop("unparsable reads", 0),
        }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slots", type=int, default=3, help="stages that run at once")
    parser.add_argument("--stage-seconds", type=float, default=0.8)
    parser.add_argument("--least-kills", type=int, default=50)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        chaos = Chaos(Path(name), arguments.seed, arguments.stage_seconds)
        write_sweep(chaos.folder, arguments.slots)
        threading.Thread(target=chaos.read_manifest_all_the_time, daemon=True).start()
        started = time.monotonic()
        while (code := chaos.launch_and_kill()) != 0:
            if code == 2 or chaos.counts["launches"] > 100:
                sys.exit(f"gave up after {chaos.counts['launches']} launches, the last with exit code {code}")
        chaos.over.set()
        faults = chaos.faults()
    kills = sum(count for what, count in chaos.counts.items() if what.startswith("killed"))
    figures = {"stages": TRIALS * STAGES, "seconds": round(time.monotonic() - started), "kills": kills}
    for what, count in {**figures, **chaos.counts, **faults}.items():
        print(f"{what}: {count}")
    return int(any(faults.values()) or kills < arguments.least_kills)


if __name__ == "__main__":
    sys.exit(main())
