import pytest

from workers import rl, sft


@pytest.fixture
def flags(miniature, echo_corpus, request):
    """The settings of a small run that can grow."""

    def make(stage, folder):
        given = {"model": miniature(), "corpus": echo_corpus, "output_dir": folder, "device": "cpu"}
        if stage is sft:
            return given | {"schedule": "constant", "learning_rate": 1e-2, "batch_size": 5}
        given |= {"adapter": request.getfixturevalue("echo_sft"), "env": {"reward": "exact"}, "learning_rate": 1e-3}
        return given | {"batch_size": 16, "rollouts_per_example": 4, "max_tokens": 3, "transcript_steps": 2}

    return make


@pytest.fixture
def train(flags, tmp_path):
    def run(stage, name, **changes):
        assert stage in (sft, rl)
        stage.run(stage.Settings(**flags(stage, tmp_path / name) | changes))
        return tmp_path / name

    return run
