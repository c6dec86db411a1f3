import os

import pytest

from tests.orchestrator.harness import Project

# Newer Transformers would fetch kernels for the stock models that tests compare ours with.
os.environ["USE_HUB_KERNELS"] = "0"


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.clean_up()
