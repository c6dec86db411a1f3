import contextlib
import io
import os
import pty
import subprocess
import sys
import time

import pytest
from rich.console import Console

from orchestrator.cli.board import Board


def stage(name, trial, state, **more):
    blank = dict.fromkeys(("queue_reason", "runs_ahead", "progress", "host", "gpus"))
    return (
        {"stage": name, "scope": "trial", "run_ids": [trial], "state": state, "reused": False, "elapsed_seconds": 75}
        | blank
        | more
    )


def manifest(stage_count):
    ids = [f"qwen-qwen2-5-3b-instruct_rl.learning_rate-0.0001_rl.seed-{n}" for n in range(500)]
    progress = {"step": 30, "total_steps": 100, "seconds_left": 175, "metrics": {"loss": 0.1, "reward/all/mean": 0.625}}
    stages = [stage(f"step_{n}", trial, "ok") for trial in ids for n in range(stage_count - 1)]
    stages += [
        stage("rl", trial, "queued", queue_reason="waits for 1 GPU", runs_ahead=n) for n, trial in enumerate(ids[:-2])
    ]
    stages += [
        stage("rl", ids[-2], "failed"),
        stage("rl", ids[-1], "running", progress=progress, host="box", gpus=["3"]),
    ]
    states = ["pending"] * 498 + ["failed", "running"]
    trials = [{"id": trial, "state": state} for trial, state in zip(ids, states, strict=True)]
    return {"sweep": "big", "status": "running", "finished_at": None, "segment_started_at": time.time()} | {
        "trials": trials,
        "stages": stages,
    }


@pytest.mark.parametrize("stage_count", [3, 14])
def test_500_trials_fit_a_small_screen_with_those_that_matter_first(stage_count):
    console = Console(file=io.StringIO(), width=80, height=24)
    console.print(Board(manifest(stage_count), fit_screen=True))
    lines = console.file.getvalue().splitlines()
    assert len(lines) < 24
    assert max(map(len, lines)) <= 80
    assert "seed-499" in lines[2]
    assert "seed-498" in lines[3]
    text = "\n".join(lines)
    assert "rl 1m15s, step 30/100, 2m55s left, reward 0.625, on box GPU 3" in text
    assert "waits for 1 GPU (and 497 more)" in text
    assert "and more trials" in text


@pytest.mark.parametrize("height", [5, 13])
def test_a_search_shows_a_trial_however_low_the_screen_is(height):
    searching = manifest(1) | {"search": {"method": "tpe", "used": 500, "budget": 600, "failure": None}}
    searching["stages"][0]["queue_reason"] = "waits for 2 GPUs"
    console = Console(file=io.StringIO(), width=80, height=height)
    console.print(Board(searching, fit_screen=True))
    assert "seed-499" in console.file.getvalue().splitlines()[3]


def test_a_terminal_gets_the_live_board_and_no_color_is_honoured(project):
    project.sweep("stages: {a: {cmd: [bash, -c, 'echo [bold]text; sleep 1; exit 1']}}")

    def on_a_terminal(*words, **env):
        ours, theirs = pty.openpty()
        command = [sys.executable, "-m", "orchestrator", *words]
        env = {k: v for k, v in project.env.items() if k != "NO_COLOR"} | {"TERM": "xterm"} | env
        with subprocess.Popen(command, cwd=project.folder, env=env, stdout=theirs, stderr=theirs):
            os.close(theirs)
            chunks = []
            with contextlib.suppress(OSError):
                while chunk := os.read(ours, 4096):
                    chunks.append(chunk)
        os.close(ours)
        return b"".join(chunks).decode()

    live = on_a_terminal("+sweep=s")
    assert "1 running" in live
    assert "started" not in live
    assert "[bold]text" in live
    assert "31m" in live
    assert "31m" not in on_a_terminal("status", "s", NO_COLOR="1")
