import pytest

from tests.workers.envs.judge.stand_in import running_judge


@pytest.fixture
def judge():
    with running_judge() as server:
        yield server
