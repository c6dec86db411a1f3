import json
import subprocess
import sys

import pytest

from workers.preflight.context import Context, Use
from workers.stage.command import BadSettings, parse
from workers.stage.settings import Options
from workers.validate import Review

FOLDERS = ["--model", "m", "--corpus", "c", "--output-dir", "o"]
RL = ["python", "-m", "workers.rl", *FOLDERS, "--adapter", "a"]
EXACT = ["--env", '{"reward": "exact"}']


class Example(Options):
    rate: float = 1.0
    fast: bool = True
    sizes: list[int] = []  # noqa: RUF012
    extra: dict[str, int] | None = None


def test_flags_become_typed_settings():
    argv = ["--rate", "-1e-06", "--no-fast", "--sizes", "1", "2", "--extra", '{"a": 1}']
    assert parse(Example, argv) == Example(rate=-1e-6, fast=False, sizes=[1, 2], extra={"a": 1})


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--rat", "1"], "rat: is not a setting of this stage. Did you mean rate?"),
        (["--rate", "quick"], "rate: Input should be a valid number"),
        (["--rate", "nan"], "rate: Input should be a finite number"),
        (["--rate"], "rate: expected one argument"),
        (["--no-rate"], "rate: expected a value"),
        (["--fast", "yes"], "fast: does not take the value 'yes'"),
    ],
)
def test_a_bad_flag_is_named(argv, message):
    with pytest.raises(BadSettings) as caught:
        parse(Example, argv)
    assert str(caught.value).startswith(message)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env", "{}"], "training_mode=sft-baseline"),
        ([*EXACT, "--batch-size", "12"], "multiple of rl.rollouts_per_example"),
        ([*EXACT, "--max-length", "512"], "no room for a prompt"),
        ([*EXACT, "--gpus", "1.5"], "whole number"),
        ([*EXACT, "--temperature", "0"], "greater than 0"),
        ([*EXACT, "--schedule", "cosin"], "Did you mean cosine?"),
    ],
)
def test_bad_rl_settings_are_found_at_planning_time(flags, message):
    argv = [*RL, *flags]
    (complaint,) = Review([argv], Context()).findings_about(argv)
    assert message in complaint["message"]


def test_planning_imports_no_heavy_library_and_leaves_a_users_script_alone():
    argvs = [
        [*RL, *EXACT],
        ["python", "-m", "workers.fetch", "--id", "a/b", "--output-dir", "o"],
        ["python", "-m", "workers.sft", *FOLDERS],
        ["python", "-m", "workers.baselines", *FOLDERS],
        ["python", "-m", "workers.evaluate", *FOLDERS, "--adapter", "a"],
        ["python", "train.py", "--anything"],
    ]
    command = [sys.executable, "-X", "importtime", "-m", "workers.validate"]
    done = subprocess.run(command, input=json.dumps(argvs), capture_output=True, text=True, check=True)
    assert [[f for f in found if "cannot_grow" not in f] for found in json.loads(done.stdout)] == [[]] * len(argvs)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "pydantic" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub"}


@pytest.mark.parametrize("stage", ["fetch", "sft", "rl", "baselines", "evaluate"])
def test_a_stage_has_help(stage):
    done = subprocess.run([sys.executable, "-m", f"workers.{stage}", "--help"], capture_output=True, text=True)
    assert (done.returncode, "--output-dir" in done.stdout) == (0, True)


@pytest.mark.parametrize(("command", "is_refused"), [("sft", False), ("baselines", True)])
def test_only_a_stage_that_trains_may_run_on_several_nodes(command, is_refused):
    argv = f"python -m workers.{command} --model m --corpus c --output-dir o --device cpu".split()
    findings = list(Review([argv], Context(uses=[[Use(nodes=2)]])).findings_about(argv))
    assert not any("message" in each for each in findings)
    assert any("several nodes" in each.get("refusal", "") for each in findings) == is_refused
