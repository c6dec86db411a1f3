import pytest

from orchestrator.errors import UsageError

A = "stages: {a: {cmd: [x]}}"
LR = "lr: 1\nsweep: {params: {lr: [1, 2]}}\n"
BOMB = "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    ("sweep", "overrides", "message"),
    [
        (f"learning_rate: 1\n{A}", ["learning_rat=2"], "no setting 'learning_rat'. Did you mean learning_rate?"),
        (A, ["stages.a.retrys=2"], "Did you mean stages.a.retries?"),
        (A, ["cluster.cpu=2"], "Did you mean cluster.cpus?"),
        (A, ["cluster.address=ray://head:10001"], "ray job submit"),
        (A, ["model=qwen2_5_3B"], "Did you mean qwen2_5_3b?"),
        (A, ["stages.a.cmd=[a"], "stages.a.cmd=[a"),
        (A, ["~sweep"], "cannot be removed"),
        ("stages: {a: {cmd: LR=1 python x}}", [], "put variables in `env`"),
        ("stages: {a: {cmd: [python x]}}", [], "Put commas"),
        (f"lr: 1\nsweep: {{params: {{lr: '${{lrs}}'}}}}\n{A}", [], "names no setting"),
        (f"lr: 1\nsweep: {{params: {{lr: '${{max:1,2}}'}}}}\n{A}", [], "cannot be an interpolation"),
        (A, ["oops"], "KEY=VALUE"),
        (f"x: 1\n{A}", ["x=Be brief, and name it"], "For one text"),
        (f"x: 1\n{A}", ["x=interval(0,1)"], "cannot cover an interval"),
        (f"x: 1\ny: 1\n{A}", ["x=range(1,1000)", "y=range(1,1000)"], "more than 100,000 trials"),
        (f"x: 1\n{A}", ["x=range(1,1000000000000)"], "more than 100,000 trials"),
        ("stagse: {a: {cmd: [x]}}", [], "Did you mean stages?"),
        ("x: 1", [], "stages: the sweep has none"),
        (f"sweep: {{parms: {{}}}}\n{A}", [], "sweep: unknown key 'parms'. Did you mean params?"),
        (f"sweep: 3\n{A}", [], "sweep"),
        (f"sweep: {{goal: maximize}}\n{A}", [], "sweep.goal: expected max or min"),
        (f"sweep: {{metric: b.loss}}\n{A}", [], "sweep.metric: there is no stage 'b'"),
        (f"sweep: {{name: ../up}}\n{A}", [], "sweep.name"),
        (f"sweep: {{params: {{lr: []}}}}\n{A}", [], "sweep.params.lr: this axis has no values"),
        (f"lr: 1\nsweep: {{params: {{lrr: [1]}}}}\n{A}", [], "sweep.params.lrr: there is no setting"),
        (f"lr: 1\nsweep: {{cases: [{{when: {{lrr: 1}}, skip: true}}]}}\n{A}", [], "sweep.cases[0].when"),
        (f"lr: 1\nsweep: {{cases: [{{when: {{lr: 1}}, skip: true}}]}}\n{A}", [], "every trial is skipped"),
        ("defaults: [{/modle: x}]", [], "Did you mean model?"),
        ("stages: [a]", [], "stages"),
        ("stages: {a: echo}", [], "stages.a: expected a mapping"),
        ("stages: {a: {comd: [x]}}", [], "stages.a: unknown key 'comd'. Did you mean cmd?"),
        ("stages: {a/b: {cmd: [x]}}", [], "a stage's name"),
        ("stages: {a: {retries: 1}}", [], "stages.a.cmd"),
        ("stages: {a: {cmd: x | y}}", [], "no shell runs this"),
        ("stages: {a: {cmd: [x], timeout: soon}}", [], "stages.a.timeout: expected seconds"),
        ("stages: {a: {cmd: [x], retries: -1}}", [], "stages.a.retries"),
        (
            "stages: {a: {cmd: [x], scope: swep}}",
            [],
            "stages.a.scope: expected trial or best or sweep, not 'swep'. Did you",
        ),
        (
            "stages: {a: {cmd: [x], resources: {gpu: 1}}}",
            [],
            "stages.a.resources: unknown key 'gpu'. Did you mean gpus?",
        ),
        ("stages: {a: {cmd: [x], resources: {custom: {tpu: -1}}}}", [], "stages.a.resources.custom.tpu: expected"),
        ("stages: {a: {cmd: [x], resources: {gpus: 1.5}}}", [], "stages.a.resources.gpus"),
        ("stages: {a: {cmd: [x], resources: {memory: 16}}}", [], "such as 512MB"),
        ("stages: {a: {cmd: [x], args: {seed: 1}, unkeyed: [sed]}}", [], "Did you mean seed?"),
        ("stages: {a: {cmd: [x], needs: [b]}, b: {cmd: ['${out:a}']}}", [], "cycle"),
        ("stages: {a: {cmd: [x], needs: [a]}}", [], "cycle: a needs a"),
        ("stages: {train: {cmd: [x]}, b: {cmd: ['${out:trian}']}}", [], "Did you mean train?"),
        ("stages: {a: {cmd: [x], enabled: false}, b: {cmd: ['${out:a}']}}", [], "a is not enabled"),
        ("stages: {a: {cmd: [x], inputs: [data/raw.cvs]}}", [], "Did you mean data/raw.csv?"),
        ("stages: {a: {cmd: [python, absent.py]}}", [], "stages.a.cmd: there is no file"),
        ("stages: {a: {from: nowhere}}", [], "stages.a.from"),
        ("stages: {a: {cmd: [x], outputs: [o]}, b: {cmd: [x], outputs: [o/p]}}", [], "Outputs collide"),
        (LR + "stages: {a: {cmd: [x, '${lr}'], outputs: [o]}}", [], "stages.a of trial lr-2 writes o"),
        (LR + "stages: {a: {cmd: [x, '${lr}'], result: r.json}}", [], "have one result, r.json"),
        (LR + "stages: {a: {cmd: [x]}, r: {cmd: [x, '${lr}'], scope: sweep}}", ["lr=1"], "cannot use lr"),
        ("stages: {a: {cmd: [x], needs: [r]}, r: {cmd: [x], scope: sweep}}", [], "runs after all trials"),
        ("stages: {a: {cmd: [x, '${trials:}']}}", [], "only a stage with scope: sweep"),
        ("rate: 1\nstages: {a: {cmd: [x, '${rat}']}}", [], "stages.a.cmd[1]: ${rat} names no setting. Did you mean"),
        ("g: 5\nstages: {a: {cmd: [x, '${g.rate}']}}", [], "g: expected a group of settings"),
        ("stages: {a: {cmd: [x, '${slugg:a}']}}", [], "Did you mean slug?"),
        ("x: ???\nstages: {a: {cmd: [x, '${x}']}}", [], "x has no value"),
        ("x: ${y}\ny: ${x}\nstages: {a: {cmd: [x, '${x}']}}", [], "stages.a.cmd"),
        ("stages: {a: {cmd: [x], env: {T: '${oc.env:NEVER_SET}'}}}", [], "NEVER_SET is not set"),
        ("stages: {a: {cmd: [x, '${oc.env:HF_TOKEN,x}']}}", [], "Pass it in `env`"),
        ("stages: {a: {cmd: [x], check: [python, -c, 'print(1)']}}", [], "check command"),
        ("stages:\n  a:\n    cmd: [x, ${out:}]", [], "line 3"),
        ("stages:\n\ta: 1", [], "not tabs"),
        (f"{A}\n{A}", [], "duplicate key stages"),
        ("x: " + "[" * 5000 + "]" * 5000, [], "nested more than 32"),
        (BOMB, [], "more than 100,000 values"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_error_names_the_place(project, graph_of, sweep, overrides, message):
    project.write("data/raw.csv", "")
    with pytest.raises(UsageError) as error:
        graph_of(sweep, *overrides)
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rl.learning_rate=1e-4,fast", "rl.learning_rate: Input should be a valid number"),
        ("sft.schedule=cosin", "Did you mean cosine?"),
        ("sft.batch_size=true", "sft.batch_size"),
        ("rl.learning_rte=1", "Did you mean rl.learning_rate?"),
        ("training_mode=sft_baseline", "Did you mean sft-baseline?"),
        ("device=gpu", "device: expected auto or cuda or cpu"),
    ],
)
def test_built_in_stages_are_checked_in_every_trial(graph_of, override, message):
    with pytest.raises(UsageError) as error:
        graph_of(None, override, name="quickstart")
    assert message in str(error.value)


def test_a_misspelt_section_or_setting_in_the_file_is_found(graph_of):
    for typo, message in [
        ("sftt: {epochs: 1}", "mean sft?"),
        ("task: {sytem: x}", "task.system"),
        ("rl: {sed: 1}", "seed"),
    ]:
        with pytest.raises(UsageError) as error:
            graph_of(f"defaults: [{{/pipeline: posttrain}}, {{/model: smollm2_135m}}, {{/task: support}}]\n{typo}")
        assert message in str(error.value)


def test_a_bad_last_trial_exits_2_with_nothing_run_and_no_traceback(project):
    project.sweep("""
    limit: 1
    sweep: {params: {limit: [10, 20, never]}}
    stages: {a: {cmd: [bash, -c, ran a], timeout: "${limit}"}}
    """)
    output = project.run("+sweep=s", code=2)
    assert output.startswith("error: stages.a.timeout")
    assert "limit-never" in output
    assert not project.root.exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["+sweep=quickstrat"], "Did you mean quickstart?"),
        ([], "+sweep=NAME"),
        (["stauts"], "Did you mean status?"),
        (["status", "nothing"], "No sweep named 'nothing'"),
    ],
)
def test_bad_usage_exits_2(project, words, message):
    assert message in project.run(*words, code=2)
