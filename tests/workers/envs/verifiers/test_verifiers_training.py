import json

import psutil
import pytest

from tests.orchestrator.harness import command_line
from workers import rl
from workers.envs.verifiers.process import close_bridge
from workers.envs.verifiers.settings import VerifiersOptions
from workers.methods.rl.environments import load_eval_tasks, load_training
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, write_jsonl


@pytest.fixture(scope="module")
def games(python):
    options = VerifiersOptions(verifiers="examples/guess-number", args={"guesses": 2}, python=python, tasks=12)
    yield options
    close_bridge(options)


@pytest.fixture
def settings(miniature, echo_corpus, echo_sft, tmp_path):
    folders = {"model": miniature(), "corpus": echo_corpus, "adapter": echo_sft, "output_dir": tmp_path / "rl"}
    small = {"max_steps": 2, "batch_size": 8, "rollouts_per_example": 4, "max_tokens": 3, "device": "cpu"}
    return lambda **changes: rl.Settings(**folders | small | {"env": {"reward": "exact"}} | changes)


def test_no_problem_is_both_trained_on_and_evaluated(games, settings, tmp_path):
    problems, entry = games.problems(), {"args": {"environment": games.model_dump()}}
    evaluation = {"num_examples": 3, "environments": {"held": entry}}

    both = settings(environments={"games": entry}, eval=evaluation)
    assert load_training(both, None)[0].problems == problems[3:]
    assert load_eval_tasks(both, None)[0].environment.problems[:3] == problems[:3]

    task = settings(corpus=tmp_path, env={"reward": "environment", "environment": games}, eval=evaluation)
    write_jsonl(tmp_path / "rl.jsonl", map(vars, problems[:8]))
    assert load_eval_tasks(task, None)[0].environment.problems == problems[8:]
    write_jsonl(tmp_path / "rl.jsonl", map(vars, problems))
    with pytest.raises(StageError, match="trains on every problem of the evaluation held"):
        load_eval_tasks(task, None)


def test_plain_data_and_environments_train_together_and_the_run_names_them(python, games, settings, tmp_path):
    words = {"verifiers": "examples/pick-word", "args": {"split": "test"}, "python": python}
    training = {"letters": {}, "games": {"args": {"environment": games.model_dump()}}}
    evaluation = {"num_examples": 4, "environments": {"words": {"args": {"environment": words}}}}
    rl.run(settings(environments=training, eval=evaluation, kl_weight=0.01))

    last = list(read_jsonl(tmp_path / "rl/metrics.jsonl"))[-1]
    assert (last["num_turns/games/max"], last["num_turns/letters/max"], last["eval/words/errored_count"]) == (2, 1, 0)
    assert last["reward/games/mean"] == pytest.approx(last["metrics/games/environment_closeness"])
    assert last["logprob_mismatch"] < 1e-3
    run = json.loads((tmp_path / "rl/run.json").read_text())["run"]
    named = [
        (each["id"], each["version"], each["args"]) for each in run["environments"] + run["eval_config"]["environments"]
    ]
    assert named == [
        (None, None, {"split": "rl"}),
        ("examples/guess-number", "0.1.0", {"guesses": 2}),
        ("examples/pick-word", "0.1.0", {"split": "test"}),
    ]
    assert [each for each in psutil.Process().children() if "bridge_main" in command_line(each)] == []
