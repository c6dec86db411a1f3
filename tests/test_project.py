"""Rules that hold for the project as a whole."""

import ast
import os
import re
import subprocess
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.orchestrator.harness import REPOSITORY

TRAINING = ("torch", "transformers", "peft", "vllm", "workers")
HYDRA = ("hydra", "omegaconf")
FORBIDDEN_IMPORTS = {
    "workers": ("orchestrator", "ray", *HYDRA),
    "workers/envs": ("torch", "transformers", "workers.methods", "workers.evaluation", "workers.publishing"),
    "workers/envs/router": ("workers.envs.registry", "workers.envs.settings", "workers.envs.load"),
    "workers/envs/judge": ("workers.envs.registry", "workers.envs.settings", "workers.envs.load"),
    "workers/training": ("workers.methods", "workers.envs", "workers.sampling"),
    "orchestrator": TRAINING,
    "orchestrator/cli": ("ray", *HYDRA),
    "orchestrator/run": ("orchestrator.cli", *HYDRA),
    "orchestrator/report": ("orchestrator.cli", "orchestrator.run", "orchestrator.plan", "ray", *HYDRA),
    "orchestrator/search": ("orchestrator.cli", "orchestrator.run", "ray", *HYDRA),
    "orchestrator/plan": ("orchestrator.cli", "orchestrator.run", "orchestrator.search", "orchestrator.store", "ray"),
    "orchestrator/store": ("orchestrator.cli", "orchestrator.run", "orchestrator.plan", "ray", *HYDRA),
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("package", FORBIDDEN_IMPORTS)
def test_imports_run_one_way(package):
    found = [(path, name) for path in (REPOSITORY / package).rglob("*.py") for name in imports_of(path)]
    assert found
    forbidden = tuple(f"{name}." for name in FORBIDDEN_IMPORTS[package])
    assert [(path, name) for path, name in found if f"{name}.".startswith(forbidden)] == []


def test_general_code_knows_the_router_and_its_billing_only_as_a_plug_in():
    workers = REPOSITORY / "workers"
    its_own = ("envs/router/", "envs/judge/", "envs/registry.py", "check_workers.py", "demonstrate.py", "stand_ins.py")
    sources = {path.relative_to(workers).as_posix(): path.read_text() for path in workers.rglob("*.py")}
    naming = {name for name, source in sources.items() if re.search(r"(?i)router|ledger|cost_usd", source)}
    assert "envs/registry.py" in naming
    assert [name for name in naming if not name.startswith(its_own)] == []


def test_the_relay_the_guard_and_status_start_without_the_libraries_that_read_configs():
    modules = "orchestrator.run.cluster.relay, orchestrator.run.guard.attempt, orchestrator.cli.status"
    script = f"import sys, {modules}; print(sys.modules.keys() & ['pydantic', 'omegaconf'])"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=REPOSITORY, text=True) == "set()\n"


@pytest.mark.parametrize("name", ["ray"])
def test_an_install_takes_no_untested_minor_release_of_a_library_whose_insides_we_use(name):
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = next(line.specifier for line in map(Requirement, declared) if line.name == name)
    tested = Version(re.search(rf"^{name}==(.+)", (REPOSITORY / "constraints.txt").read_text(), re.MULTILINE)[1])
    assert tested in allowed
    assert f"{tested.major}.{tested.minor + 1}.0" not in allowed


@pytest.mark.parametrize("name", ["torch", "transformers", "peft"])
def test_the_range_of_a_training_library_ends_where_its_tests_are_run(name):
    declared = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["dependencies"]
    allowed = next(line.specifier for line in map(Requirement, declared) if line.name == name)
    oldest, newest = map(Version, re.findall(rf"\b{name}==([\d.]+)", (REPOSITORY / ".ci/torch-range").read_text()))
    assert {(end.operator, Version(end.version)) for end in allowed} == {
        (">=", oldest),
        ("<", Version(f"{newest.major}.{newest.minor + 1}")),
    }
    assert re.search(rf"^{name}==(.+)", (REPOSITORY / "constraints.txt").read_text(), re.MULTILINE)[1] in allowed


def test_only_the_entry_point_of_the_cpu_speed_ups_is_imported():
    folder = REPOSITORY / "workers/models/cpu"
    outside = [path for path in (REPOSITORY / "workers").rglob("*.py") if folder not in path.parents]
    assert [path for path in outside if any(name.startswith("workers.models.cpu.") for name in imports_of(path))] == []


def test_the_wheel_runs_a_shipped_sweep_and_a_users_sweep_from_an_empty_folder(project, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=REPOSITORY, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site-packages")
    project.env["PYTHONPATH"] = str(tmp_path / "site-packages")
    where = [sys.executable, "-c", "from orchestrator.plan.config_files import SHIPPED; print(SHIPPED)"]
    shipped = subprocess.check_output(where, cwd=project.folder, env=project.env)
    assert os.fsdecode(shipped).startswith(str(tmp_path / "site-packages"))

    assert "workers.sft" in project.run("plan", "--full", "+sweep=quickstart")
    project.sweep("""
        defaults: [plain_commands, _self_]
        stages:
          mine: {cmd: [bash, -c, ran mine]}
          forked: {cmd: [python, -c, import multiprocessing], preload: [multiprocessing]}
    """)
    assert "preload" not in project.run("+sweep=s")
    assert (project.ran(), project.manifest()["best_run_id"]) == (["mine"], "lr-0.1")
    assert "4 up to date" in project.run("+sweep=plain_commands")
