import pytest

from workers import rl
from workers.stage.files import read_jsonl

REWARDS = '''
import itertools, os, signal, threading
from workers.envs.env import Env, Reward

class InTurn(Env):
    concurrency = 1

    def __init__(self, values):
        self.values = itertools.cycle(values)

    def step(self, problem, conversation):
        value = next(self.values)
        return Reward(None, error="the judge is down") if value is None else Reward(value, parts={"half": value / 2})

class ByProblem(Env):
    """Problems p0 to p3 are always solved, p4 to p7 never, and the rest every other time."""
    turns, concurrency = itertools.count(), 1

    def step(self, problem, conversation):
        number = int(problem.id[1:])
        return Reward(1.0 if number < 4 else 0.0 if number < 8 else float(next(self.turns) % 2))

class BySize(Env):
    """The reward is how many episodes are in play."""
    def step(self, problem, conversation):
        raise NotImplementedError

    def step_all(self, turns):
        return [Reward(float(len(turns)))] * len(turns)

class Stopping(Env):
    """Sends SIGTERM when it is called for the `at`th time, unless the file `once` says that it has done so."""
    concurrency = 1

    def __init__(self, at, once):
        self.calls, self.at, self.once = itertools.count(1), at, once

    def step(self, problem, conversation):
        if next(self.calls) == self.at and not os.path.exists(self.once):
            open(self.once, "w").close()
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        return Reward(float(conversation[-1]["content"] == problem.answer))

class Constant(Env):
    def step(self, problem, conversation):
        return Reward(0.5)
'''


@pytest.fixture(scope="session")
def reward(tmp_path_factory):
    """The reward settings for one of the classes above."""
    path = tmp_path_factory.mktemp("rewards") / "rewards.py"
    path.write_text(REWARDS)
    return lambda name, **args: {"reward": f"{path}:{name}", "reward_args": args}


@pytest.fixture
def rl_settings(miniature, echo_corpus, echo_sft, tmp_path):
    def make(name="rl", **changes):
        folders = {"model": miniature(), "corpus": echo_corpus, "adapter": echo_sft, "output_dir": tmp_path / name}
        small = {"max_steps": 4, "batch_size": 16, "rollouts_per_example": 4, "max_tokens": 3, "learning_rate": 1e-3}
        return rl.Settings(**folders | small | {"device": "cpu", "env": {"reward": "exact"}} | changes)

    return make


@pytest.fixture
def train(rl_settings):
    """Runs the stage, and returns its rows of metrics."""

    def run(name="rl", **changes):
        settings = rl_settings(name, **changes)
        rl.run(settings)
        return list(read_jsonl(settings.output_dir / "metrics.jsonl"))

    return run


@pytest.fixture
def own(tmp_path_factory):
    """Names a user's function, given its source."""

    def write(source):
        path = tmp_path_factory.mktemp("own") / "mine.py"
        path.write_text(f"import math, random\nimport numpy, torch\nf = {source}\n")
        return f"{path}:f"

    return write
