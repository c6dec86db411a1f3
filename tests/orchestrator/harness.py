"""A user's project folder, and the orchestrator run in it as a user would."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil
import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
# For `bash -c`: note that the stage ran, and hold it until a test lets it go.
SHELL_HELPERS = """
ran() { echo "$*" >> "$PROJECT/ran"; }
hold() { touch "$PROJECT/$1.held"; until [ -e "$PROJECT/$1.go" ]; do sleep 0.05; done; }
"""


def until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def command_line(process):
    try:
        return " ".join(process.cmdline())
    except psutil.Error:
        return ""


class Running:
    def __init__(self, process, output):
        self.process = process
        self._output = output

    @property
    def output(self):
        return self._output.read_text(errors="replace")

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def relatives(self, text):
        return [process for process in self.family() if text in command_line(process)]

    def expect(self, code):
        assert self.process.wait(300) == code, self.output
        return self.output


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.root = folder / "outputs"
        self.write(".helpers", SHELL_HELPERS)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "CUDA_"))} | {
            "PROJECT": str(folder),
            "BASH_ENV": str(folder / ".helpers"),
            "ORCHESTRATOR_GPU_LOCKS": str(folder / ".gpu-locks"),
            "PYTHONPATH": str(REPOSITORY),
        }
        self._started = []

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def sweep(self, text, name="s"):
        """The embedded Ray is small and has no dashboard, unless the sweep says otherwise."""
        text = textwrap.dedent(text)
        quick = "" if "\ncluster:" in text else "\ncluster: {cpus: 2, dashboard: false}\n"
        self.write(f"sweeps/{name}.yaml", text + quick)

    def start(self, *words, env=None, wrapper=()):
        output = self.folder / f".output-{len(self._started)}"
        with output.open("w") as file:
            process = subprocess.Popen(
                [*wrapper, sys.executable, "-m", "orchestrator", *words],
                cwd=self.folder,
                env=self.env | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )
        self._started.append(process)
        return Running(process, output)

    def run(self, *words, code=0, env=None):
        return self.start(*words, env=env).expect(code)

    def manifest(self, name="s"):
        path = self.root / "sweeps" / name / "status.json"
        return json.loads(path.read_text()) if path.exists() else {"commands": [], "stages": [], "status": None}

    def status(self, name="s"):
        return json.loads(self.run("status", name, "--json"))

    def rows(self, stage=None, name="s"):
        return [row for row in self.manifest(name)["commands"] if stage in (None, row["stage"])]

    def stage(self, stage, trial=None, name="s"):
        stages = self.manifest(name)["stages"]
        return next((s for s in stages if s["stage"] == stage and trial in (None, *s["run_ids"])), {})

    def ran(self):
        path = self.folder / "ran"
        return sorted(path.read_text().splitlines()) if path.exists() else []

    def wait_held(self, *names):
        for name in names:
            until((self.folder / f"{name}.held").exists)
            (self.folder / f"{name}.held").unlink()

    def release(self, *names):
        for name in names:
            (self.folder / f"{name}.go").touch()

    def processes(self):
        """All that was started for this project and still lives."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("PROJECT") == self.env["PROJECT"] and is_alive(process):
                    found.append(process)
        return found

    def clean_up(self):
        for process in self._started:
            process.kill()
            process.wait()
        with contextlib.suppress(AssertionError):
            until(lambda: not self.processes(), seconds=15)
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()


def needs_namespaces(flags):
    if not shutil.which("unshare") or subprocess.run(["unshare", flags, "true"], check=False).returncode:
        pytest.skip(f"needs Linux namespaces (unshare {flags})")
