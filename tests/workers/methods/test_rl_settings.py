import subprocess
import sys

import pytest

from workers.envs.settings import EnvSettings
from workers.methods.rl.options import EvalEnvironment
from workers.preflight.context import Context
from workers.validate import Review

FOLDERS = ["--model", "m", "--corpus", "c", "--adapter", "a", "--output-dir", "o", "--env", '{"reward": "exact"}']


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sampler vllm", "pip install '.[vllm]'"),
        ("--gpus 2 --vllm-gpus 1", "pip install '.[vllm]'"),
        ("--gpus 1 --vllm-gpus 1", "stages.rl.resources.gpus=2"),
        ("--gpus 4 --vllm-gpus 1", "multiple of 3"),
        ("--gpus 2 --vllm-gpus 1 --sampler transformers", "rl.sampler=vllm"),
        ("--vllm-url localhost:8000", "not a URL"),
        ("--vllm-url http://127.0.0.1:8000 --sampler transformers", "sampler=auto"),
        ("--vllm-url http://127.0.0.1:8000 --vllm-memory 0.5", "running server"),
        ('--vllm-args {"logprobs_mode":"raw_logits"}', "sets logprobs_mode itself"),
        ("--gpus 2 --max-inflight-rollouts 8", "at least 16"),
        ("--oversampling-factor 0.5", "greater than or equal to 1"),
        ("--keep best", "rl.validation.interval"),
        ("--reward-weight 0", "rl.teacher"),
        ("--loss gpso", "Did you mean gspo?"),
        ("--advantage median", "Known: group_mean, leave_one_out"),
        ("--filter mine.py", "name the function too"),
        ("--loss absent.py:loss", "there is no file absent.py"),
        (f"--advantage {__file__}:credit", "defines no 'credit'"),
        ('--loss-args {"clip_low":0.1}', "Set rl.clip_low"),
        ("--minibatches 9", "a batch has 8"),
        ("--importance-cap 0.5", "greater than or equal to 1"),
        ("--method rft --teacher-context {answer}", "rl.method=grpo"),
        ("--teacher-context=", "it is empty"),
        ("--environments {}", "is empty"),
        ('--environments {"all":{}}', "cannot name"),
        ('--environments {"a":{"split":"test"}}', "held out"),
        ('--environments {"a":{"split":"x"}} --eval {"environments":{"b":{"split":"x"}}}', "held out"),
        ('--eval {"environments":{"b":{"args":{"reward":"exakt"}}}}', "b.args.reward: there is no reward 'exakt'"),
        ('--eval {"environments":{"b":{"args":{"reward_args":{"tolerance":1}}}}}', "exact's argument tolerance"),
        ('--buffer {"easy_threshold":0,"hard_threshold":1}', "must be below"),
        ('--filters {"repetition_tokens":3000}', "cannot fire"),
        ("--wandb-entity team", "wandb_project"),
        ("--wandb-project letters", "pip install '.[wandb]'"),
        ("--mlflow-experiment letters", "pip install '.[mlflow]'"),
        ("--tensorboard", "pip install '.[tensorboard]'"),
    ],
)
def test_what_cannot_work_is_refused_at_planning_time(flags, message, monkeypatch):
    for package in ("vllm", "wandb", "mlflow", "tensorboard"):
        monkeypatch.setitem(sys.modules, package, None)
    argv = ["python", "-m", "workers.rl", *FOLDERS, *flags.split()]
    (complaint,) = Review([argv], Context()).findings_about(argv)
    assert message in complaint["message"]


def test_an_environment_may_change_only_the_arguments_of_the_tasks_reward():
    task = EnvSettings(reward="numeric", reward_args={"tolerance": 0.1})
    loose = EvalEnvironment(args={"reward_args": {"tolerance": 5}}).scoring(task)
    assert loose == EnvSettings(reward={"numeric": {"use": "numeric", "args": {"tolerance": 5}}})
    assert task.reward["numeric"].args == {"tolerance": 0.1}


def test_the_settings_are_checked_without_torch():
    subprocess.run([sys.executable, "-c", "import sys, workers.rl; assert 'torch' not in sys.modules"], check=True)
