"""Later releases may add commands, flags and config keys, and never remove one."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.orchestrator.harness import REPOSITORY

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface.json").read_text())


def flags_of(project, command):
    """Those that `--help` lists. One that is only mentioned in a sentence does not count."""
    argv = [sys.executable, "-m", *command.split(), "--help"]
    text = subprocess.check_output(argv, cwd=project.folder, env=project.env, text=True)
    headings = re.findall(r"^ {1,4}(-.*?)(?: {2}|$)", text, re.MULTILINE)
    return {flag for heading in headings for flag in re.findall(r"(?<!\S)--?[a-z][\w-]*", heading)}


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_released_flag_is_there(project, command):
    assert set(RELEASED["flags"][command].split()) - flags_of(project, command) == set()


def test_every_released_config_group_option_is_there():
    assert [name for name in RELEASED["options"] if not (REPOSITORY / "conf" / f"{name}.yaml").is_file()] == []


def test_every_released_config_key_can_be_read(project):
    """An interpolation of a key that does not exist is a config error, which names it."""
    keys = [f"{section}.{key}".lstrip(".") for section, names in RELEASED["keys"].items() for key in names.split()]
    sweep = {
        "defaults": [{"/pipeline": "posttrain"}, {"/model": "smollm2_135m"}, {"/task": "support"}, "_self_"],
        "stages": {"reader": {"cmd": ["true"], "args": {f"key_{n}": f"${{{key}}}" for n, key in enumerate(keys)}}},
    }
    project.write("sweeps/s.yaml", json.dumps(sweep))
    assert "reader" in project.run("plan", "+sweep=s", "cluster.gpus=0")


def test_a_sweep_with_every_released_field_and_resolver_can_be_planned(project):
    shutil.copytree(HERE / "sweeps", project.folder / "sweeps")
    project.write("data/rows.txt", "one")
    assert "summarise" in project.run("plan", "+sweep=every_field")
