"""What `init` writes for a script. Each sweep is planned as it was written."""

from pathlib import Path

import pytest

from orchestrator.errors import UsageError
from orchestrator.scaffold.script import sweep_for_script

APP = """
from hydra import main as entry

@entry(config_path="configs", config_name="train", version_base=None)
def run(cfg):
    def helper():
        return 0
    open("trained", "w")
    scores = {"test_accuracy": 0.0, "seconds": 1, "val_accuracy": cfg.optimizer.lr}
    return scores

run()
"""
PARSED = """
import argparse, json
parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--model", required=True, help="a name:\\n ${any}")
parser.add_argument("--min-lr", type=float, default=1e-6)
parser.add_argument("-l", "--learning_rate", type=float, default=0.1)
parser.add_argument("--out-dir", default="runs")
args = parser.parse_args()
open("trained", "w")
print(json.dumps({"step": 1, "val_loss": 2}))
json.dump(dict(seconds=1, f1=0.5), open(f"{args.out_dir}/metrics.json", "w"))
"""
TRAINER = """
from dataclasses import dataclass, field
from trl import ModelConfig, SFTConfig, SFTTrainer, TrlParser

@dataclass
class Data:
    file: str = field(metadata={"help": "rows"})
    limit: int = 10

data, model, training = TrlParser((Data, ModelConfig, SFTConfig)).parse_args_and_config()
SFTTrainer(model.model_name_or_path, training).train()
"""


@pytest.fixture
def written(project, graph_of, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def written(source, *overrides, file="train.py"):
        project.write(file, source)
        text, notes = sweep_for_script("s", Path(file))
        plan = graph_of(text, *overrides).plan
        assert (plan.notices, (project.folder / "trained").exists()) == ([], False)
        return plan, " ".join(notes)

    return written


def test_a_hydra_app_is_swept_over_its_rate_and_optimizer(written, project):
    project.write("pkg/configs/train.yaml", "defaults: [{optimizer: sgd}, {model: a}, _self_]\ndata: ???")
    for name in ("optimizer/sgd", "optimizer/adam", "model/a", "model/b"):
        project.write(f"pkg/configs/{name}.yaml", "lr: 0.1" if "optimizer" in name else "width: 1")
    project.write("pkg/beside.py", "")
    plan, notes = written(f"from . import beside\n{APP}", "data=rows", file="pkg/train.py")
    assert plan.invocation.axes == {"optimizer.lr": [0.03, 0.1, 0.3], "optimizer": ["adam", "sgd"]}
    assert (plan.settings.metric, plan.settings.goal) == ("train.val_accuracy", "max")
    assert plan.trials[0].stages["train"].cmd == ("python", "-m", "pkg.train")
    assert "requires data" in notes


def test_an_apps_own_sweeper_params_are_the_axes(written, project):
    project.write("configs/train.yaml", "a: 1\nhydra: {sweeper: {params: {a: 'range(1,3)', +b: 'x,y'}}}")
    plan, notes = written(APP.replace("return scores", "return cfg.a"))
    assert plan.invocation.axes == {"a": [1, 2], "b": ["x", "y"]}
    assert "That is a guess" in notes


def test_an_argparse_script_gets_its_flags_as_it_spells_them(written):
    plan, notes = written(PARSED, "data=rows.csv", "model=tiny")
    stage = plan.trials[0].stages["train"]
    assert " ".join(stage.argv()) == "python train.py rows.csv --model tiny --learning_rate 0.03 --out-dir ${out:}"
    assert (plan.settings.metric, plan.settings.goal) == ("train.f1", "max")
    assert stage.result.endswith("/metrics.json")
    assert "requires data, model" in notes
    assert "write --learning_rate with its dashes" in notes


@pytest.mark.parametrize(
    "name", ["accuracy_drop", "error_free_rate", "lossless_rate", "loss_reduction", "loss_improvement", "ppl_gain"]
)
def test_a_name_that_may_turn_its_figure_round_gives_only_a_guess(written, name):
    assert "That is a guess" in written(PARSED.replace("seconds=1, f1=", f"{name}="), "data=a", "model=b")[1]


@pytest.mark.parametrize("name", ["accuracy_gain", "reward_improvement", "diffusion_reward"])
def test_other_words_in_a_name_leave_its_goal(written, name):
    assert written(PARSED.replace("seconds=1, f1=", f"{name}="), "data=a", "model=b")[0].settings.goal == "max"


def test_a_trl_script_is_ranked_by_its_trainers_state(written):
    plan, _ = written(TRAINER, "file=rows", "model_name_or_path=tiny")
    flags = "--file rows --model_name_or_path tiny --learning_rate 2e-05 --output_dir ${out:} --logging_steps 1"
    assert " ".join(plan.trials[1].stages["train"].argv()[2:]) == flags
    assert (plan.settings.metric, plan.settings.goal) == ("train.loss", "min")


@pytest.mark.parametrize(("source", "message"), [("print(1)", "no @hydra.main function"), ("def", "not valid Python")])
def test_a_script_with_no_settings_to_find_is_refused(written, source, message):
    with pytest.raises(UsageError, match=message):
        written(source)
