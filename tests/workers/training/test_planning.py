"""What the check says of a training stage: its schedule, whether it can grow, and the metric that is watched."""

import json

import pytest

from workers import rl, sft
from workers.preflight.context import Context, Use
from workers.preflight.watched_metric import why_never_written
from workers.stage.files import read_jsonl
from workers.validate import Review

FOLDERS = "--model m --corpus c --output-dir o"
COMMON = {"sft": FOLDERS, "rl": FOLDERS + ' --adapter a --env {"reward":"exact"}', "evaluate": FOLDERS + " --adapter a"}
ROUTED = "--env " + json.dumps({"reward": "exact", "router": {"stand_ins": True}}, separators=(",", ":"))


def findings(command, watched=None):
    stage, *flags = command.split()
    argv = ["python", "-m", f"workers.{stage}", *COMMON[stage].split(), *flags]
    return list(Review([argv], Context(uses=[[Use(watched_metric=watched)]])).findings_about(argv))


def errors(command, watched=None):
    return [finding["message"] for finding in findings(command, watched) if "message" in finding]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("rl --decay-ratio 0.2", "schedule=wsd"),
        ("rl --min-learning-rate 1e-6", "no effect with schedule=constant"),
        ("sft --min-learning-rate 1", "above learning_rate"),
        ("sft --warmup-steps 2 --warmup-ratio 0.1", "both give the warm-up"),
        ("sft --max-steps 2 --epochs 0", "skips SFT"),
        ("sft --max-steps 2 --epochs 3", "both give the length"),
        ("sft --keep best", "sft.validation.interval"),
        ("sft --plateau-patience 2", "sft.validation.interval"),
        ('sft --plateau-min-delta 1 --validation {"interval":1}', "sft.plateau_patience"),
    ],
)
def test_a_setting_that_has_no_effect_is_an_error(command, message):
    [error] = errors(command)
    assert message in error


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sft", {"max_steps": "is not set", "epochs": "sft.schedule=wsd"}),
        ("sft --schedule wsd --warmup-steps 3", {"max_steps": "is not set"}),
        ("sft --schedule constant --max-steps 3", {"epochs": "sft.max_steps gives the length"}),
        ("rl", {"epochs": "is not set"}),
        ("rl --epochs 2 --temp-start 0.5 --temp-end 0.5", {"max_steps": "rl.epochs gives the length"}),
        ("rl --schedule cosine", {"epochs": "is not set", "max_steps": "rl.init"}),
        ("rl --warmup-ratio 0.1", {"epochs": "is not set", "max_steps": "rl.warmup_steps"}),
        ("rl --temp-end 0.5", {"epochs": "is not set", "max_steps": "rl.temp_end"}),
        ("rl --max-async-level 1", {"epochs": "is not set", "max_steps": "rl.max_async_level"}),
        (f"rl {ROUTED}", {"epochs": "is not set"}),
        (f"rl {ROUTED} --schedule wsd", {"epochs": "is not set", "max_steps": "pays workers for a decay"}),
        (f'rl {ROUTED} --validation {{"interval":2}}', {"epochs": "is not set", "max_steps": "last evaluation"}),
    ],
)
def test_the_check_says_which_lengths_cannot_grow_and_why(command, expected):
    found = findings(command)
    assert all(finding.keys() == {"argument", "cannot_grow"} for finding in found), found
    assert {finding["argument"] for finding in found} == expected.keys()
    assert all(expected[finding["argument"]] in finding["cannot_grow"] for finding in found)


@pytest.mark.parametrize(
    ("command", "metric", "advice"),
    [
        ("sft", "val/loss", "Set sft.validation.interval."),
        ('sft --validation {"interval":2}', "val_loss", "Did you mean val/loss?"),
        ("sft", "reward/all/mean", "never writes"),
        ("rl", "reward/mean", "Did you mean reward/all/mean?"),
        ("rl", "val/avg@1", "Set rl.validation.interval."),
        ('rl --validation {"interval":2,"rollouts_per_example":4}', "val/avg@1", "Did you mean val/avg@4?"),
        ('rl --eval {"environments":{"held":{}}}', "eval/hold/accuracy", "Did you mean eval/held/accuracy?"),
        ("rl", "eval/held/accuracy", "Add held to rl.eval.environments"),
        ("rl", "metrics/other/exact", "never writes"),
        ("rl", "kl", "Set rl.kl_weight."),
        ("evaluate", "accuracy", "Set sweep.prune.stage"),
    ],
)
def test_a_watched_metric_that_is_never_written_is_an_error(command, metric, advice):
    [error] = errors(command, metric)
    assert error.startswith("sweep.prune.metric: ")
    assert advice in error
    assert errors(command) == []


def test_a_part_of_a_users_reward_may_have_any_name():
    assert errors("rl", "metrics/train/any/name") == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "settings"),
    [
        (sft, {}),
        (sft, {"validation": {"interval": 1}}),
        (rl, {"method": "rft", "env": {"reward": "exact", "router": {"stand_ins": True}}}),
        (rl, {"kl_weight": 0.1, "teacher": True, "environments": {"a": {}, "b.2": {}}, "validation": {"interval": 1}}),
        (rl, {"eval": {"rollouts_per_example": 2, "environments": {"x": {}, "y": {"rollouts_per_example": 3}}}}),
    ],
)
def test_every_number_that_a_real_run_logs_may_be_watched(train, flags, miniature, stage, settings):
    settings = settings | {"max_steps": 1} | ({"teacher": miniature()} if "teacher" in settings else {})
    folder = train(stage, "run", **settings)
    logged = {key for row in read_jsonl(folder / "metrics.jsonl") for key, v in row.items() if not isinstance(v, str)}
    given = stage.Settings(**flags(stage, folder) | settings)
    assert [why for key in logged if (why := why_never_written(key, given))] == []


@pytest.mark.slow
def test_sft_validation_is_an_ordinary_override_and_passes_no_flag_until_it_is_set(project):
    plan = ("plan", "--full", "+sweep=quickstart", "cluster.gpus=0")
    commands = [
        next(line for line in project.run(*plan, *more).splitlines() if "-m workers.sft" in line)
        for more in ((), ("sft.validation.interval=5",))
    ]
    assert "--validation" not in commands[0]
    assert '"interval":5' in commands[1]
