"""Kills commands, services, fork servers, Ray workers, the driver, `gc` and `archive`, among edits and launches.

Whenever a launch ends well, an oracle runs every trial's script from scratch and compares. Exits 1 if a result is lost
or stale, a stage is repeated without a cause or without the launch saying why, or a process survives.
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
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import psutil

TRIALS, STAGES = 24, ("s0", "s1", "s2")
FAULTS = ("lost", "stale", "repeated without a cause", "repeated without a stated reason", "unparsable reads")
RISKS = {"commands": 0.12, "services": 0.01, "fork servers": 0.03, "workers": 0.015, "drivers": 0.012}
"""Of each process, five times a second."""
# Nothing that it reads is listed in the sweep. Each stage leaves a detached child behind.
STAGE = """
import hashlib, json, os, socket, subprocess, sys, time
stage, x, folder, before = sys.argv[1:5]
if stage == "s0":
    own = open(f"data/{x}.txt").read()
elif stage == "s1":
    import helper
    own = helper.TEXT
else:
    own = subprocess.check_output(["cat", sys.argv[5]], text=True)
if seconds := float(os.environ.get("CHAOS_SECONDS", 0)):
    subprocess.Popen(["sleep", "600"], start_new_session=True)
    time.sleep(seconds)
    if stage == "s1":
        try:
            socket.create_connection(("127.0.0.1", int(os.environ["SERVICE"].rpartition(":")[2]))).close()
        except OSError:
            own = "a wrong result that exits 0"
chain = (open(f"{before}/chain").read() if stage != "s0" else x) + own
open(f"{folder}/chain", "w").write(chain)
json.dump({"score": int(hashlib.sha256(chain.encode()).hexdigest()[:8], 16)}, open(f"{folder}/result.json", "w"))
"""


def write_project(folder: Path, slots: int) -> None:
    before = ("none", "${out:s0}", "${out:s1}")
    stages: dict[str, dict[str, object]] = {
        name: {
            "cmd": ["python", "stage.py", name, "${x}", "${out:}", need, *["named.txt"] * (name == "s2")],
            "retries": 3,
        }
        for name, need in zip(STAGES, before, strict=True)
    }
    stages["s0"]["preload"] = stages["s1"]["preload"] = ["psutil"]
    stages["s1"]["env"] = {"SERVICE": "${service:listener}"}
    listener = {"cmd": ["python", "-m", "http.server", "--bind", "${host:}", "${port:}"], "resources": {"cpus": 0}}
    stages["best"] = {"cmd": ["cp", "${out:s2}/result.json", "${out:}/best.json"], "scope": "sweep", "retries": 2}
    sweep = {"x": 0, "sweep": {"params": {"x": list(range(TRIALS))}, "metric": "s2.score"}, "stages": stages}
    sweep["services"] = {"listener": listener | {"retries": 2}}
    files = {"sweeps/chaos.yaml": json.dumps(sweep | {"cluster": {"cpus": slots, "dashboard": False}})}
    files |= {"stage.py": STAGE, "helper.py": "TEXT = ''\n", "named.txt": ""}
    for name, text in (files | {f"data/{x}.txt": "" for x in range(TRIALS)}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def oracle(project: Path, x: int) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        for stage in STAGES:
            command = [sys.executable, "-B", "stage.py", stage, str(x), scratch, scratch, "named.txt"]
            subprocess.run(command, cwd=project, check=True)
        return int(json.loads(Path(scratch, "result.json").read_text())["score"])


def words_of(process: psutil.Process) -> str:
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


def is_alive(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Ledger:
    """Every success that any root has recorded, and every change that gives a stage cause to run again."""

    def __init__(self) -> None:
        self.causes: dict[tuple[str, str], list[float]] = defaultdict(list)
        self._successes: dict[tuple[str, str], dict[float, bool]] = defaultdict(dict)

    def changed(self, trials: list[int], first_stage: str) -> None:
        for x in trials:
            for stage in STAGES[STAGES.index(first_stage) :]:
                self.causes[f"x-{x}", stage].append(time.time())

    def gather(self, root: Path) -> None:
        for path in root.glob("receipts/s[0-9]-*.json"):
            if attempt := json.loads(path.read_text()).get("attempt"):
                stage = attempt["result"].partition("-")[0]
                known = self._successes[attempt["run_ids"][0], stage]
                if attempt["started_at"] not in known:
                    journal = root / f"sweeps/chaos/segments/{attempt['segment']}/journal.jsonl"
                    before_any_start = journal.read_text().partition('"event": "launched"')[0].splitlines()
                    reasons = (line for line in before_any_start if f'"notice", "text": "{stage} ' in line)
                    known[attempt["started_at"]] = any("runs again" in line for line in reasons)

    def figures(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for place, successes in self._successes.items():
            counts["stages finished"] += len(successes)
            times = sorted(successes)
            for earlier, later in pairwise(times):
                # An attempt that outlives its driver may be bound before an edit, and start just after it.
                causes = [at for at in self.causes[place] if earlier - 2 < at < later]
                counts["repeated without a cause"] += not causes
                counts["repeated without a stated reason"] += not successes[later]
        return counts


class Chaos:
    def __init__(self, folder: Path, seed: int, stage_seconds: float) -> None:
        self.folder, self.root = folder, folder / "outputs"
        self.counts: Counter[str] = Counter()
        self.ledger = Ledger()
        self.over = threading.Event()
        self.random = random.Random(seed)
        self._seen: set[psutil.Process] = set()
        self._standing: set[int] = set()
        self._env = os.environ | {"CHAOS_FOLDER": str(folder), "CHAOS_SECONDS": str(stage_seconds)}

    @property
    def kills(self) -> int:
        return sum(count for what, count in self.counts.items() if what.startswith("killed"))

    def read_manifest_all_the_time(self) -> None:
        while not self.over.wait(0.05):
            with contextlib.suppress(FileNotFoundError):
                text = (self.root / "sweeps/chaos/status.json").read_text()
                self.counts["manifest reads"] += 1
                try:
                    json.loads(text)
                except ValueError:
                    self.counts["unparsable reads"] += 1

    def launch_and_kill(self, trials: list[int]) -> int:
        is_narrowed = len(trials) < TRIALS
        self.counts["narrowed launches" if is_narrowed else "whole launches"] += 1
        driver = self._start("+sweep=chaos", *[f"x={','.join(map(str, trials))}"] * is_narrowed)
        itself = psutil.Process(driver.pid)
        while driver.poll() is None:
            time.sleep(self.random.uniform(0.1, 0.3))
            with contextlib.suppress(psutil.Error):
                family = {process: words_of(process) for process in itself.children(recursive=True)}
                self._seen.update(family)
                commands = [process for process, words in family.items() if " stage.py " in words]
                workers = [process for process, words in family.items() if words.startswith("ray::chaos/")]
                victims = {"commands": commands, "workers": workers, "drivers": [itself] if commands else []}
                for kind, word in (("services", " http.server "), ("fork servers", "/fork_server.py ")):
                    victims[kind] = [process for process, words in family.items() if word in words]
                for kind, processes in victims.items():
                    for process in (process for process in processes if self.random.random() < RISKS[kind]):
                        process.kill()
                        self.counts[f"killed {kind}"] += 1
        self.ledger.gather(self.root)
        return driver.returncode

    def edit(self) -> None:
        """No edit is ever undone."""
        x, everyone = self.random.randrange(TRIALS), list(range(TRIALS))
        name, trials, stage = self.random.choices(
            [
                (f"data/{x}.txt", [x], "s0"),
                ("helper.py", everyone, "s1"),
                ("named.txt", everyone, "s2"),
                ("stage.py", everyone, "s0"),
            ],
            [6, 2, 2, 1],
        )[0]
        self.counts["edits"] += 1
        with (self.folder / name).open("a") as file:
            file.write(f"TEXT = '{self.counts['edits']}'\n")
        self.ledger.changed(trials, stage)
        self._standing.difference_update(trials)

    def collect_garbage(self) -> None:
        self.counts["runs of gc"] += self._kill_and_repeat("gc", "--yes") == 0

    def archive(self) -> None:
        """The sweep goes on in its bundle, which therefore has to hold all of it."""
        bundle = self.folder / f"bundle-{self.counts['archives']}"
        self.ledger.gather(self.root)
        # It is refused while a killed driver's commands are ending.
        if self._kill_and_repeat("archive", "chaos", "--to", str(bundle)) == 0:
            self.counts["archives"] += 1
            self.root = bundle

    def check(self, launched: list[int]) -> None:
        self._standing.update(launched)
        printed = self._start("results", "chaos", "--format", "json", stdout=subprocess.PIPE).communicate()[0]
        shown = {row["params"]["x"]: row["metric"] for row in json.loads(printed) if row["rank"]}
        truth = {x: oracle(self.folder, x) for x in shown}
        stored = {x: self.root / f"sweeps/chaos/trials/x-{x}/s2/result.json" for x in shown}
        present = {x: json.loads(path.read_text())["score"] for x, path in stored.items() if path.exists()}
        stages = json.loads((self.root / "sweeps/chaos/status.json").read_text())["stages"]
        best = next(Path(stage["path"], "best.json") for stage in stages if stage["stage"] == "best")
        self.counts["results compared"] += len(truth)
        self.counts["lost"] += len((self._standing | shown.keys()) - present.keys())
        self.counts["stale"] += sum(not truth[x] == shown[x] == present[x] for x in present)
        self.counts["stale"] += json.loads(best.read_text())["score"] != max(truth.values())

    def survivors(self) -> set[psutil.Process]:
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("CHAOS_FOLDER") == str(self.folder):
                    self._seen.add(process)
        return set(filter(is_alive, self._seen))

    def _kill_and_repeat(self, *words: str) -> int:
        first = self._start(*words)
        try:
            return first.wait(self.random.uniform(0.2, 1.0))
        except subprocess.TimeoutExpired:
            first.kill()
            first.wait()
            self.counts[f"killed {words[0]}"] += 1
        return self._start(*words).wait()

    def _start(self, *words: str, stdout: int = subprocess.DEVNULL) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "orchestrator", *words, "--root", str(self.root)]
        return subprocess.Popen(command, cwd=self.folder, env=self._env, stdout=stdout)


def torment(chaos: Chaos, kills: int) -> None:
    """It ends with a whole launch that succeeds."""
    everyone, failures = list(range(TRIALS)), 0
    while True:
        is_ending = chaos.kills >= kills
        trials = everyone if is_ending or chaos.random.random() < 0.5 else chaos.random.sample(everyone, 6)
        if (code := chaos.launch_and_kill(trials)) == 0:
            chaos.check(trials)
            if is_ending:
                return
        failures = failures + 1 if code else 0
        if code == 2 or failures > 100:
            sys.exit(f"gave up after {failures} failed launches, the last with exit code {code}")
        for event, chance in ((chaos.edit, 0.25 if code else 1), (chaos.collect_garbage, 0.3), (chaos.archive, 0.1)):
            if not is_ending and chaos.random.random() < chance:
                event()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--slots", type=int, default=6, help="stages that run at once")
    parser.add_argument("--stage-seconds", type=float, default=0.5)
    parser.add_argument("--kills", "--least-kills", type=int, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        chaos = Chaos(Path(name), arguments.seed, arguments.stage_seconds)
        write_project(chaos.folder, arguments.slots)
        threading.Thread(target=chaos.read_manifest_all_the_time, daemon=True).start()
        started = time.monotonic()
        torment(chaos, arguments.kills)
        chaos.over.set()
        counts = chaos.counts + chaos.ledger.figures()
        faults = {fault: counts.pop(fault, 0) for fault in FAULTS} | {"survivors": len(chaos.survivors())}
    figures = {"seconds": round(time.monotonic() - started), "kills": chaos.kills, **dict(sorted(counts.items()))}
    for what, count in (figures | faults).items():
        print(f"{what}: {count}")
    return int(any(faults.values()))


if __name__ == "__main__":
    sys.exit(main())
