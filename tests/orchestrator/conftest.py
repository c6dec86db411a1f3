import pytest

from orchestrator.plan.plan import Invocation
from orchestrator.run.launch import Launch


@pytest.fixture
def graph_of(project, monkeypatch):
    """Plans a sweep in this process, without Ray."""
    monkeypatch.chdir(project.folder)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)

    def graph_of(text, *overrides, name="s"):
        if text is not None:
            project.sweep(text, name)
        with Launch(Invocation(name, list(overrides))) as launch:
            return launch.graph(launch.plan())

    return graph_of


@pytest.fixture
def argvs_of(graph_of):
    """The command of one stage, by trial."""

    def argvs_of(text, *overrides, stage="a", name="s"):
        trials = graph_of(text, *overrides, name=name).plan.trials
        return {trial.id: trial.stages[stage].argv() for trial in trials}

    return argvs_of
