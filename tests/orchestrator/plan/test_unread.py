from dataclasses import replace

import pytest

from orchestrator.errors import UsageError
from orchestrator.plan.plan import Invocation
from orchestrator.run.launch import Launch

OWN = "lr: 1\ntrain: {epochs: 1}\nstages: {a: {cmd: [x, '${lr}'], settings: '${train}', args: {out: o}}}\n"
BUILT_IN = "defaults: [quickstart, _self_]\n"


@pytest.mark.parametrize(
    ("sweep", "override", "message"),
    [
        (OWN, "+warmup=3", "nothing reads 'warmup'. Take it out, or pass it to a stage"),
        (OWN, "+epochs=3", "Did you mean train.epochs?"),
        (OWN, "+train.out=p", "stages.a.args.out"),
        (OWN, "+hydra/launcher=joblib", "cluster.address"),
        (OWN, "+hydra.run.dir=there", "root=FOLDER"),
        (OWN, "hydra.run.dir=there", "root=FOLDER"),
        (OWN + "spare: 1", "spare=2", "nothing reads 'spare'"),
        (BUILT_IN, "+model.quantize=4,8", "model.id"),
        (BUILT_IN, "model.quantize=4", "model.id"),
        (BUILT_IN, "sft.zzz=4", "sft.epochs"),
        (BUILT_IN, "+sft.device=cpu", "${device}"),
        (BUILT_IN + "model: {quantize: 4}", "device=cpu", "nothing reads 'model.quantize'"),
        (BUILT_IN + "learning_rate: 0.1", "device=cpu", "sft.learning_rate or dpo.learning_rate or rl.learning_rate"),
    ],
)
def test_a_setting_that_nothing_reads_is_refused_with_what_to_type(graph_of, sweep, override, message):
    with pytest.raises(UsageError) as error:
        graph_of(sweep, override)
    assert message in str(error.value)
    assert "write +" not in str(error.value)


def test_a_plus_is_suggested_where_it_has_an_effect(graph_of, argvs_of):
    with pytest.raises(UsageError, match=r"write \+train\.warmup"):
        graph_of(OWN, "train.warmup=3")
    assert "--warmup" in argvs_of(OWN, "+train.warmup=3")["default"]


@pytest.mark.parametrize(
    ("sweep", "overrides"),
    [
        ("k: 1\nstages: {a: {cmd: [x]}, b: {cmd: [y, '${k}'], enabled: false}}", ["k=2"]),
        ("k: 1\nv: 0\nsweep: {cases: [{when: {k: 2}, set: {v: 1}}]}\nstages: {a: {cmd: [x, '${v}']}}", ["k=2"]),
        ("k: 1\nv: 0\nsweep: {params: {v: [1, '${k}']}}\nstages: {a: {cmd: [x, '${v}']}}", ["k=2"]),
        ("stages: {a: {cmd: [x, '${trial.id}']}}", ["+repeat=1,2"]),
        ("size: s\nby: {s: 1, l: 2}\nstages: {a: {cmd: [x, '${by.${size}}']}}", ["by.l=3"]),
        ("o: {k: 1, v: '${.k}'}\nstages: {a: {cmd: [x, '${o.v}', '${oc.select:more,0}']}}", ["o.k=2", "+more=1"]),
        ("o: {k: [1]}\np: ${o}\nstages: {a: {cmd: [x, '${p.k[0]}']}}", ["o.k=[2]"]),
        ("common: &common {retries: 1}\nstages: {a: {<<: *common, cmd: [x]}}", []),
        ("k: 1\ndefaults: [{/opt: plain}]\nstages: {a: {cmd: [x, '${opt.v}']}}", []),
    ],
)
def test_a_setting_that_anything_reads_passes_without_a_word(project, graph_of, sweep, overrides):
    project.write("conf/opt/plain.yaml", "v: 1")
    project.write("conf/opt/other.yaml", "v: ${k}")
    assert graph_of(sweep, *overrides).plan.notices == []


def test_what_may_be_a_note_gets_a_notice(graph_of):
    notices = graph_of(OWN + "about: text\nhydra: {run: {dir: d}}", "budget=smoke").plan.notices
    assert [sum(key in notice for notice in notices) for key in ("'about'", "'hydra.run.dir'", "budget")] == [1, 1, 1]


def test_a_saved_launch_is_not_judged_again(graph_of):
    files = graph_of(OWN).plan.invocation.files
    with Launch(replace(Invocation("s", ["+warmup=3", "lr=2.10", "+api_key=abcdef"]), files=files)) as launch:
        assert launch.plan().trials[0].stages["a"].argv()[:2] == ["x", "2.1"]
