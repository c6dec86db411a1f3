import shutil

import pytest

SWEEP = """
lr: 1
stages:
  a:
    cmd: [python, train.py, "${out:}"]
    args: {lr: "${lr}", workers: 1}
    env: {MODE: fast, TOKEN: "${oc.env:MY_TOKEN}", LOUD: "1"}
    unkeyed: [workers, LOUD]
    inputs: [data, "shards/*.txt"]
"""


@pytest.fixture
def key(project, graph_of, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "first")
    for name in ("train.py", "data/deep/rows.csv", "shards/1.txt", "package/tool.py", "run.sh"):
        project.write(name, name)
    return lambda *overrides: graph_of(SWEEP, *overrides).by_trial["default"]["a"].bound.result.key


@pytest.mark.parametrize(
    "override",
    ["lr=2", "stages.a.env.MODE=slow", "stages.a.version=2", "stages.a.outputs=[o]", "stages.a.arg_format='{value}'"],
)
def test_what_decides_the_result_changes_the_key(key, override):
    assert key(override) != key()


@pytest.mark.parametrize(
    "override",
    [
        *("stages.a.args.workers=8", "stages.a.env.LOUD=0", "stages.a.resources.cpus=2", "stages.a.retries=3"),
        *("stages.a.timeout=1h", "root=elsewhere", "+stages.a.args.new=null", "sweep.name=other"),
    ],
)
def test_what_does_not_decide_the_result_leaves_the_key(key, override):
    assert key(override) == key()


@pytest.mark.parametrize(
    ("cmd", "edited"),
    [
        ("[python,train.py]", "train.py"),
        ("[python,train.py]", "data/deep/rows.csv"),
        ("[python,train.py]", "data/new.csv"),
        ("[python,train.py]", "shards/2.txt"),
        ("[python,-m,package.tool]", "package/tool.py"),
        ("[torchrun,--standalone,train.py]", "train.py"),
        ("[./run.sh]", "run.sh"),
        ("[bash,-c,'cd package && python tool.py']", "package/tool.py"),
        ("[bash,-c,'cd .; python train.py>log']", "train.py"),
    ],
)
def test_editing_a_script_or_an_input_changes_the_key(project, key, cmd, edited):
    before = key(f"stages.a.cmd={cmd}")
    project.write(edited, "edited")
    assert key(f"stages.a.cmd={cmd}") != before


def test_a_version_stands_in_for_the_code(project, key):
    before = key("stages.a.version=1")
    project.write("train.py", "edited")
    assert key("stages.a.version=1") == before


def test_rotating_a_secret_caches_and_moving_the_project_leave_the_key(project, key, monkeypatch, tmp_path):
    before = key()
    monkeypatch.setenv("MY_TOKEN", "second")
    project.write("data/__pycache__/x.pyc", "")
    monkeypatch.chdir(shutil.copytree(project.folder, tmp_path / "copy", copy_function=shutil.copy))
    assert key() == before


def test_equal_stages_are_one_node(graph_of):
    graph = graph_of("""
    x: 0
    y: 0
    sweep: {params: {x: [1, 2], y: [1, 2, 3]}}
    stages:
      last: {cmd: [x, "${out:middle}", "${y}"]}
      middle: {cmd: [x, "${out:first}", "${x}"]}
      first: {cmd: [x]}
    """)
    shares = sorted((node.spec.name, len(node.trials)) for node in graph.nodes.values())
    assert shares == [("first", 6), *[("last", 1)] * 6, ("middle", 3), ("middle", 3)]


@pytest.mark.parametrize("path", ["made/rows.csv", "made", "made/*.csv", "."])
def test_an_input_under_another_stages_outputs_is_a_need(graph_of, path):
    graph = graph_of(f"stages: {{b: {{cmd: [x], inputs: ['{path}']}}, a: {{cmd: [x], outputs: [made]}}}}")
    assert list(graph.by_trial["default"]["b"].needs) == ["a"]


@pytest.mark.parametrize("path", ["**/*.py", "."])
def test_a_wide_input_does_not_need_the_stages_that_follow_it(project, graph_of, path):
    project.write("code.py", "")
    graph = graph_of(f"""
    stages:
      first: {{cmd: [x], inputs: ['{path}']}}
      second: {{cmd: [x], needs: [first], outputs: [models]}}
    """)
    assert list(graph.by_trial["default"]["first"].needs) == []


def test_a_sweep_stage_that_reads_the_sweeps_name_is_keyed_on_it(project, graph_of):
    project.write("given/file", "")
    sweep = "stages: {a: {from: given}, named: {cmd: [x, '${trials:}'], scope: sweep}, plain: {cmd: [x], scope: sweep}}"
    ours, theirs = (graph_of(sweep, f"sweep.name={name}").sweep_nodes for name in "st")
    assert [ours[name].bound.result == theirs[name].bound.result for name in ("named", "plain")] == [False, True]
