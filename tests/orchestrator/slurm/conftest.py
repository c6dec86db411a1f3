import os

import pytest

from tests.orchestrator.slurm.cluster import SlurmCluster, missing
from tests.orchestrator.slurm.user import SlurmProject


@pytest.fixture
def traced():
    return False


@pytest.fixture
def slurm(tmp_path, traced):
    if lacking := missing():
        (pytest.fail if os.environ.get("REQUIRE_SLURM") else pytest.skip)(f"needs {', '.join(lacking)}: see .ci/slurm")
    with SlurmCluster(tmp_path, traced=traced) as cluster:
        yield cluster
        print(cluster.logs())


@pytest.fixture
def project(tmp_path, slurm):
    project = SlurmProject(tmp_path / "project", slurm)
    yield project
    # pytest shows these if the test has failed.
    for path in sorted([*project.folder.glob(".output-*"), *project.root.glob("sweeps/*/slurm-*.log")]):
        print(f"--- {path.name}\n{path.read_text(errors='replace')}")
    slurm.power_off_all()
    project.clean_up()
