"""Stages with `hydra: true`."""

import json
import os
import subprocess
import sys

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

from orchestrator.errors import UsageError
from orchestrator.plan.apps.words import callback_variables, override_word, run_words
from orchestrator.plan.plan import Invocation
from orchestrator.plan.planner import Planner

APP = """
import hydra

@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    open("trained", "w")

main()
"""
CONFIG = """
defaults: [{model: small}, {optimizer: sgd}, _self_]
lr: 0.1
seed: 0
root: data
task: regression
name: null
trainer: {epochs: 9}
"""
STAGE = "stages: {app: {cmd: [python, app.py], hydra: true, args: {model: {depth: 2}}}}\n"


@pytest.fixture(autouse=True)
def app(project):
    project.write("app.py", APP)
    project.write("conf/config.yaml", CONFIG)
    files = {"model/small": "depth: 1", "model/large": "depth: 8", "optimizer/sgd": "momentum: 0", "optimizer/adam": ""}
    for name, text in files.items():
        project.write(f"conf/{name}.yaml", text)


def overrides(trial):
    return " ".join(trial.stages["app"].argv()[2:-3])


def test_undeclared_names_reach_the_app_although_the_pipeline_has_groups_of_those_names(graph_of, project):
    sweep = (
        STAGE + "sweep: {params: {model: 'glob(*)', +extra: ['a b']}, cases: [{when: {model: large}, set: {lr: 1}}]}"
    )
    given = ["task=null", "name=${model.depth}", "~seed", "hydra.job.chdir=true", "+optimizer@second=adam"]
    plan = graph_of(sweep, *given, "root=here", "stages.app.args.model.depth=3").plan
    rest = "task=null name='${model.depth}' ~seed hydra.job.chdir=true +optimizer@second=adam model.depth=3"
    assert list(map(overrides, plan.trials)) == [
        f"model=large +extra='a b' lr=1 {rest}",
        f"model=small +extra='a b' {rest}",
    ]
    [notice] = plan.notices
    assert "To set the app's own, write stages.app.args.root=VALUE" in notice
    assert plan.trials[0].stages["app"].inputs == ("conf",)
    assert not (project.folder / "trained").exists()


def test_each_mistake_is_named_before_anything_runs(graph_of):
    trials = "[{lrr: 1}, {optimizer: adma}, {optimizer: adam, optimizer.momentum: 1}, {+lr: 1}, {seed: 1}]"
    with pytest.raises(UsageError) as error:
        graph_of(STAGE + f"sweep: {{params: {trials}}}")
    typo, option, lacking, twice = str(error.value).splitlines()
    assert "no setting 'lrr'. Did you mean lr?" in typo
    assert "no optimizer config 'adma'. Did you mean adam?" in option
    assert "no 'optimizer.momentum' with these choices" in lacking
    assert "An item is already at 'lr'" in twice


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (["hydra.run.dir=x"], "root=FOLDER"),
        (["stages.app.args.hydra.mode=MULTIRUN"], "take out hydra.mode"),
        (["stages.app.arg_format=hf"], "args are Hydra's overrides"),
        (["+sweep.choices={task:[a]}", "task=b"], "task.*'b'"),
        (["stages.app.cmd=[python,-c,pass]"], "without calling a @hydra.main function"),
        (["stages.app.cmd=[python,-c,'import absent']"], "No module named 'absent'"),
    ],
)
def test_what_cannot_work_is_refused(graph_of, given, message):
    with pytest.raises(UsageError, match=message):
        graph_of(STAGE, *given)


def test_a_value_that_yaml_would_change_is_refused(graph_of):
    with pytest.raises(UsageError, match="0100 is read as 64"):
        graph_of(STAGE + "sweep: {params: {seed: [0100]}}")


def test_halving_grows_a_nested_setting_of_the_app(graph_of):
    stage = "stages: {app: {cmd: [python, app.py], hydra: true, grows: trainer.epochs}}\n"
    sweep = stage + "sweep: {params: {lr: [1, 2, 3]}, metric: app.value, prune: {method: halving}}"
    plan = graph_of(sweep, "trainer.epochs=9").plan
    assert list(map(overrides, plan.trials)) == [f"lr={lr} trainer.epochs=1" for lr in (1, 2, 3)]


def test_a_group_with_no_default_is_checked_too(project, monkeypatch):
    monkeypatch.chdir(project.folder)
    project.write("conf/config.yaml", CONFIG.replace("optimizer: sgd", "optimizer: '???'"))
    project.sweep(STAGE + "sweep: {params: [{optimizer: adam}, {}]}")
    with pytest.raises(UsageError, match=r"^[^\n]*You must specify 'optimizer'[^\n]*$"):
        Planner(Invocation("s", [])).plan()


@pytest.mark.parametrize(
    "value",
    ["1", "true", "NULL", "", "a,b", "it's", "back\\", "\\'", "é=ü", "a\nb", 1e-7, -1, None, [[], "0"], {"a b": True}],
)
def test_the_app_reads_the_value_that_was_given(value):
    assert repr(OverridesParser.create().parse_override(override_word("key", value)).value()) == repr(value)


def test_what_an_app_returns_joins_the_result_that_it_wrote_but_not_an_earlier_one(project):
    returns = "{'own': open('out/result.json', 'w').write('{\"a\": 1}'), 'b': numpy.float32(2), 'c': float('inf')}"
    project.write(
        "app.py", APP.replace('open("trained", "w")', f"import numpy; return (3, 4) if cfg.seed else {returns}")
    )

    def result(*words, variables):
        argv = [sys.executable, "app.py", *words, *run_words("out")]
        subprocess.run(argv, cwd=project.folder, env=os.environ | variables, check=True)
        return json.loads((project.folder / "out/result.json").read_text())

    ours = callback_variables({})
    assert result(variables=ours) == {"a": 1, "own": 8, "b": 2, "c": None, "alerts": ["The app returned inf as c."]}
    assert result("seed=1", variables=ours) == {"value": [3, 4], "value_0": 3, "value_1": 4}
    assert result(variables={}) == {"a": 1}  # As when the manifest's command is run by hand.


PACKAGED = """
import dataclasses, pathlib
import hydra
from hydra.core.config_store import ConfigStore
from .shift import SHIFT

@dataclasses.dataclass
class Schema:
    lr: float = 0.1
    outcome: str = "fine"
    offset: int = 0

ConfigStore.instance().store("schema", Schema)

@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    pathlib.Path("weights").touch()
    assert cfg.outcome != "raises"
    return {"fine": cfg.lr + cfg.offset + SHIFT, "nan": float("nan"), "nothing": None}.get(cfg.outcome)

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_a_packaged_app_with_a_schema_is_ranked_by_what_it_returns(project, graph_of):
    project.write("pkg/app.py", PACKAGED)
    project.write("pkg/shift.py", "SHIFT = 10")
    config = "defaults: [schema, _self_]\nhydra: {job: {chdir: true}, mode: MULTIRUN}\n"
    project.write("pkg/conf/config.yaml", config)
    project.sweep("""
        sweep:
          params: [{lr: 2}, {lr: 1}, {outcome: nan}, {outcome: nothing}, {outcome: raises}]
          metric: app.value
          goal: min
        stages:
          app: {cmd: [python, -m, pkg.app], hydra: true, preload: [hydra]}
    """)
    output = project.run("+sweep=s", code=1)
    trials = {t["id"]: (t["state"], t["metric"], t["rank"]) for t in project.manifest()["trials"]}
    assert list(trials.values()) == [("ok", 12, 2), ("ok", 11, 1), *[("ok", None, None)] * 2, ("failed", None, None)]
    assert "has no number 'value' in trial outcome-nan and 1 more" in output
    assert "The app returned nan" in output
    assert "preload" not in output
    assert (project.root / "sweeps/s/trials/lr-1/app/weights").exists()

    with pytest.raises(UsageError, match="could not be converted to Float"):
        graph_of(None, "lr=high")
    narrowed = graph_of(None, "lr=2")
    assert (narrowed.to_run(), "lr-1" in [trial.id for trial in narrowed.carried]) == ([], True)
    project.write("pkg/conf/config.yaml", config + "offset: 1")
    assert [node.bound.why for node in graph_of(None, "lr=2").to_run()] == ["pkg/conf changed"]


def test_a_variable_that_the_config_reads_is_named_until_the_stage_sets_it(graph_of, project):
    project.write("conf/model/large.yaml", "depth: 8\ndata: ${oc.env:DATA_DIR,here}/rows\ntoken: ${oc.env:HF_TOKEN}")
    [notice] = graph_of(STAGE, "model=large").plan.notices
    assert "reads the environment's DATA_DIR, and" in notice
    assert graph_of(STAGE, "model=large", "stages.app.env.DATA_DIR=there").plan.notices == []
