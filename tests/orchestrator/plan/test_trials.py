import pytest

LR = """
lr: 0.5
seed: 0
sweep:
  params:
    lr: [0.1, 1e-6]
stages:
  a: {cmd: [echo, "${lr}", "${seed}"]}
"""


def test_a_sweep_without_axes_has_the_default_trial(argvs_of):
    assert argvs_of("stages: {a: {cmd: [echo, '${trial.id}']}}") == {"default": ["echo", "default"]}


def test_an_axis_gives_one_trial_for_each_value(argvs_of):
    assert argvs_of(LR) == {"lr-0.1": ["echo", "0.1", "0"], "lr-1e-06": ["echo", "1e-06", "0"]}


@pytest.mark.parametrize(
    ("overrides", "ids"),
    [
        (["lr=0.1"], ["lr-0.1"]),
        (["lr=0.1,0.3"], ["lr-0.1", "lr-0.3"]),
        (["lr=0.1,0.1"], ["lr-0.1"]),
        (["lr=0.1", "seed=1,2"], ["lr-0.1_seed-1", "lr-0.1_seed-2"]),
        (["lr=range(0.1,0.45,0.1)"], ["lr-0.1", "lr-0.2", "lr-0.3", "lr-0.4"]),
        (["lr=tag(log,choice(1,2))"], ["lr-1", "lr-2"]),
        (["seed=7"], ["lr-0.1", "lr-1e-06"]),
    ],
)
def test_the_command_line_adds_replaces_and_narrows_axes(argvs_of, overrides, ids):
    assert list(argvs_of(LR, *overrides)) == ids


def test_hydras_own_sweeper_params_are_axes(argvs_of):
    sweep = """
    # @package _global_
    defaults:
      - override hydra/launcher: ray
    hydra: {sweeper: {params: {+x: "range(1,3)"}}}
    stages: {a: {cmd: [echo, "${x}"]}}
    """
    assert argvs_of(sweep) == {"x-1": ["echo", "1"], "x-2": ["echo", "2"]}


CASES = """
x: 0
y: plain
sweep:
  params: {x: [1, 2, 3, 4]}
  cases:
    - {when: {x: [1, 2]}, set: {y: special}}
    - {when: {x: 4}, skip: true}
stages: {a: {cmd: [echo, "${y}"]}}
"""


def test_cases_set_and_skip(argvs_of):
    assert {trial: argv[1] for trial, argv in argvs_of(CASES).items()} == {
        "x-1": "special",
        "x-2": "special",
        "x-3": "plain",
    }


def test_the_command_line_beats_cases(argvs_of):
    assert {argv[1] for argv in argvs_of(CASES, "y=mine").values()} == {"mine"}


MODELS = """
defaults: [{/model: qwen2_5_3b}]
sweep: {params: {model: "glob(qwen2_5_*,exclude=[*_5b,*7b])"}}
stages: {a: {cmd: [echo, "${model.id}"]}}
"""


def test_a_model_axis_names_trials_by_the_slug_of_the_id(argvs_of):
    assert argvs_of(MODELS) == {"qwen-qwen2-5-3b-instruct": ["echo", "Qwen/Qwen2.5-3B-Instruct"]}


def test_the_users_group_files_win_and_their_own_config_yaml_is_left_alone(project, argvs_of):
    project.write("conf/model/qwen2_5_3b.yaml", "id: mine/Model")
    project.write("conf/config.yaml", "unrelated: true")
    assert argvs_of(MODELS) == {"mine-model": ["echo", "mine/Model"]}


def test_a_group_that_the_sweep_does_not_list_needs_no_plus(argvs_of):
    assert argvs_of("stages: {a: {cmd: [echo, '${budget.name}']}}", "budget=smoke")["default"][1] == "smoke"


def test_a_sweep_may_choose_a_group_that_its_pipeline_has_chosen(graph_of):
    sweep = "defaults: [{/pipeline: posttrain}, {model: smollm2_135m}, {/task: support}, {/budget: smoke}]"
    assert graph_of(sweep).plan.trials[0].labels["budget"] == "smoke"


def test_a_plain_value_may_have_the_name_of_a_shipped_group(argvs_of):
    sweep = "model: vgg\nsweep: {params: {model: [vgg, resnet]}}\nstages: {a: {cmd: [echo, '${model}']}}"
    assert argvs_of(sweep) == {"model-vgg": ["echo", "vgg"], "model-resnet": ["echo", "resnet"]}


def test_documented_stage_fields_need_no_plus(graph_of):
    overrides = ["stages.a.retries=2", "stages.a.resources.memory=2GiB", "stages.a.env.X=1", "stages.a.timeout=1h30m"]
    stage = graph_of(LR, *overrides).plan.trials[0].stages["a"]
    assert (stage.retries, stage.resources.memory, stage.env, stage.timeout) == (2, 2 << 30, {"X": "1"}, 5400)


@pytest.mark.parametrize("text", ["Name the intent.", "café", "it's a=b", "a/b (c)"])
def test_ordinary_text_needs_no_inner_quotes(argvs_of, text):
    assert argvs_of(LR, f"seed={text}")["lr-0.1"][2] == text


def test_adding_or_narrowing_values_renames_no_trial(argvs_of):
    few, more = argvs_of(LR, "lr='a/b'"), argvs_of(LR, "lr='a b','a-b','a/b'")
    assert len(more) == 3
    assert few.items() <= more.items()


def test_models_with_one_id_get_distinct_trials(project, argvs_of):
    project.write("conf/model/twin.yaml", "id: Qwen/Qwen2.5-3B-Instruct")
    first, second = argvs_of(MODELS, "model=qwen2_5_3b,twin")
    assert first == "qwen-qwen2-5-3b-instruct"
    assert second.startswith(f"{first}-")


@pytest.mark.parametrize(
    ("ending", "save"),
    [
        (".yaml", lambda text: text.encode("utf-8-sig")),
        (".yaml", lambda text: text.replace("\n", "\r\n").encode()),
        (".yaml", lambda text: text.encode("utf-16")),
        (".yaml", lambda text: text.encode("cp1252")),
        (".yml", str.encode),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(project, argvs_of, ending, save):
    files = {
        "sweeps/s": "defaults: [{/words: french}]\nstages:\n  a:\n    cmd: echo ${word}\n",
        "conf/words/french": "# @package _global_\nword: café\n",
    }
    for name, text in files.items():
        project.write(name + ending, "").write_bytes(save(text))
    assert argvs_of(None) == {"default": ["echo", "café"]}


def test_without_gpus_applies_only_where_there_are_none_and_the_user_has_not_chosen(graph_of):
    def labels(*overrides):
        plan = graph_of(None, *overrides, name="qwen_sizes").plan
        return plan.trials[0].labels["budget"], plan.trials[0].stages["sft"].resources.gpus, " ".join(plan.notices)

    budget, gpus, notices = labels("cluster.gpus=0")
    assert (budget, gpus) == ("smoke", 0)
    assert "no GPU" in notices
    assert labels("cluster.gpus=0", "budget=full")[:2] == ("full", 0)
    assert labels("cluster.gpus=2")[:2] == ("full", 1)


def test_a_case_or_an_axis_without_effect_is_pointed_out(graph_of):
    assert graph_of(CASES, "x=3").plan.notices == []
    never, twins = graph_of(CASES.replace("{x: 4}", "{x: 44}")).plan.notices
    assert "sweep.cases[1] applies to no trial" in never
    assert "x-1 and x-2 have the same stages" in twins
