import pytest

from tests.orchestrator.harness import Project


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path / "project")
    yield project
    project.clean_up()
