import pytest

from orchestrator.errors import UsageError

V = "v: 1\nstages: {a: {cmd: [x], args: {v: '${v}'}}}\n"


def identity(graph):
    return graph.plan.trials[0].stages["a"].identity()


def test_the_words_of_a_command_go_as_typed(argvs_of):
    words = ["x", "000250", "1:15:00", "12.40", "off", "True", "0x1F", "+3", "1_0", "1e-4", "~", "null", "7", "0.50"]
    assert argvs_of(f"stages: {{a: {{cmd: [{', '.join(words)}]}}}}") == {"default": words}


def test_so_do_those_from_an_anchor_a_case_a_group_and_the_command_line(project, argvs_of):
    sweep = "base: &base [x, 010]\nn: 1\nstages: {a: {cmd: [*base, on]}}\n"
    assert argvs_of(sweep)["default"] == ["x", "010", "on"]
    assert argvs_of(sweep, "stages.a.cmd=[x,2.10,2.1,TRUE]")["default"] == ["x", "2.10", "2.1", "TRUE"]
    case = "sweep: {cases: [{when: {n: 1}, set: {stages.a.cmd: [y, 020]}}]}"
    assert argvs_of(sweep + case)["default"] == ["y", "020"]
    project.write("conf/stages/mine.yaml", "a: {cmd: [z, 030]}")
    assert argvs_of("defaults: [{/stages: mine}]")["default"] == ["z", "030"]


def test_ordinary_numbers_keep_their_keys_and_others_get_their_own(graph_of):
    assert identity(graph_of("stages: {a: {cmd: [x, 1e-4, 0.50, 2.10]}}"))["cmd"] == ["x", "0.0001", "0.5", "2.10"]
    args = identity(graph_of("stages: {a: {cmd: [x], args: {a: 1.0e-5, b: 20_000, c: True, d: 0.50, e: 5e3}}}"))["args"]
    assert [words[-1] for words in args.values()] == ["1e-05", "20000", "--c", "0.5", "5000.0"]


@pytest.mark.parametrize(
    ("sweep", "overrides", "message"),
    [
        (V.replace("1", "0250"), [], 'line 1: v: 0250 is read as 168. For the text, quote it: "0250"'),
        (V.replace("1", "4731e12"), [], '"4731e12"'),
        (V + "sweep: {params: {v: [dk, no]}}", [], "sweep.params.v.1: no is read as false"),
        (V + "sweep: {params: {v: [0.2, 0.20]}}", [], '"0.20"'),
        (V + "sweep: {params: {v: '2.1,2.10'}}", [], "2.1,'2.10'"),
        (V + "sweep: {cases: [{when: {v: 1}, set: {v: 1:30}}]}", [], "1:30 is read as 90"),
        (V, ["v=2.1,2.10"], "\"v=2.1,'2.10'\""),
        (V, ["v={tag:2025_01}"], "2025_01 is read as 202501"),
        ("stages: {a: {cmd: [x], env: {MODE: off}}}", [], "stages.a.env.MODE"),
        ("stages: {a: {cmd: [x], version: 0.10}}", [], "stages.a.version"),
        ("stages: {a: {cmd: [x], args: {on: gpu}}}", [], '"on"'),
        ("defaults: [{/data: mine}]\nstages: {a: {cmd: [x], settings: '${data}'}}", [], "conf/data/mine.yaml, line 1"),
    ],
)
def test_a_value_that_would_reach_a_command_changed_is_refused(project, graph_of, sweep, overrides, message):
    project.write("conf/data/mine.yaml", "shard: 007")
    with pytest.raises(UsageError) as error:
        graph_of(sweep, *overrides)
    assert message in str(error.value)


def test_quoted_values_and_those_that_the_orchestrator_reads_pass(argvs_of):
    assert [argv[-1] for argv in argvs_of(V, "v=2.1,'2.10'").values()] == ["2.1", "2.10"]
    sweep = "fast: yes\nstages: {a: {cmd: [x, '${if:${fast},1,2}'], enabled: on, timeout: 1:30:00}}"
    assert argvs_of(sweep) == {"default": ["x", "1"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("sft: {lora_rank: null}", "sft.lora_rank cannot be null"),
        ("baselines: {max_tokens: null}", "baselines.max_tokens cannot be null"),
        ("rl: {max_steps: 0100}", "0100 is read as 64"),
        ("budget: smoke", "`- /budget: smoke`"),
        ("model: qwen2_5_3b", "`- /model: qwen2_5_3b`"),
    ],
)
def test_built_in_settings_are_not_changed_quietly(graph_of, text, message):
    with pytest.raises(UsageError) as error:
        graph_of(f"defaults: [quickstart, _self_]\n{text}")
    assert message in str(error.value)


def test_built_in_settings_take_any_spelling_of_their_type_and_a_null_that_has_a_meaning(graph_of):
    text = "sft: {tensorboard: yes}\nrl: {max_grad_norm: 1.50}\nevaluate: {sampled_problems: null}"
    plan = graph_of(f"defaults: [quickstart, _self_]\ndevice: cpu\n{text}").plan
    assert "--tensorboard" in plan.trials[0].stages["sft"].argv()
    assert plan.notices == []


def test_plan_prints_accents_under_an_ascii_locale(project):
    project.sweep("w: x\nsweep: {params: {w: [crème, b]}}\nstages: {a: {cmd: [echo, '${w}', déjà]}}")
    env = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert "2 to run" in project.run("plan", "+sweep=s", env=env)


@pytest.mark.parametrize("word", ["${oc.env:UNSET,3.10}", "${if:${flag}, 3.10, 3.9}"])
def test_a_resolvers_argument_is_not_respelt(graph_of, word):
    sweep = "flag: true\nstages: {{a: {{cmd: [x, \"{}\", 'a,1.10,b']}}}}".format
    with pytest.raises(UsageError, match=r"stages\.a\.cmd\.1: 3\.10 is read as 3\.1\. For the text, quote it: '3\.10'"):
        graph_of(sweep(word))
    assert graph_of(sweep(word.replace("3.10", "'3.10'"))).plan.trials[0].stages["a"].cmd == ("x", "3.10", "a,1.10,b")
