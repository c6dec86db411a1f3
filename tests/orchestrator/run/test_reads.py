"""A launch knows what a stage read, although nobody listed it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest

TRAIN = """
import json, os, subprocess, sys
import helper
value = helper.VALUE + int(open("data/offset.txt").read())
value += int(subprocess.check_output([sys.executable, "-c", "print(open('child.txt').read())"]))
with open("history.log", "a") as log:
    log.write("ran\\n")
open("history.log").read()
subprocess.run("echo $RANDOM > scratch.txt", shell=True)
for name in ("scratch.txt", ".cache/big", "env/pyvenv.cfg", "env/lib/thing.txt", "logging.ini"):
    open(name).read()
json.dump({"value": value}, open(sys.argv[1] + "/result.json", "w"))
"""
SWEEP = """
stages:
  train:
    cmd: [python, train.py, "${out:}"]
    args: {log_config: logging.ini}
    unkeyed: [log_config]
  after: {cmd: [bash, -c, "ran after", "${out:train}"]}
  shell:
    cmd: [bash, -c, "cat named.txt 'with space.txt' > $0/all; date +%N >> appended.txt", "${out:}", --rows=rows.csv]
"""
FILES = {"train.py": TRAIN, "helper.py": "VALUE = 1", "data/offset.txt": "10", "child.txt": "100"}
UNREAD = (".cache/big", "env/pyvenv.cfg", "env/lib/thing.txt", "logging.ini", "unused.py", "appended.txt")
NAMED = ("named.txt", "with space.txt", "rows.csv")


@pytest.fixture
def trained(project):
    for name, text in (FILES | dict.fromkeys((*UNREAD, *NAMED), "x")).items():
        project.write(name, text)
    project.sweep(SWEEP)
    project.run("+sweep=s")
    return project


def to_run(graph):
    return {node.spec.name: node.binding and node.binding.why for node in graph.to_run()}


def test_each_file_that_was_read_is_named_and_no_other_counts(trained, graph_of):
    for name in (*UNREAD, "history.log", "scratch.txt"):
        trained.write(name, "edited")
    os.utime(trained.folder / "helper.py")
    assert to_run(graph_of(None)) == {}
    for name in ("helper.py", "data/offset.txt", "child.txt", *NAMED):
        path = trained.folder / name
        text, status = path.read_text(), path.stat()
        path.write_text(text[:-1] + "7")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
        why = f"{name} has changed"
        assert to_run(graph_of(None)) == ({"shell": why} if name in NAMED else {"train": why, "after": None})
        path.write_text(text)
    (trained.folder / "child.txt").unlink()
    assert to_run(graph_of(None))["train"] == "child.txt is gone"


@pytest.mark.slow
def test_a_launch_runs_it_again_a_rerun_keeps_it_and_undoing_the_edit_finds_the_first_result(trained, tmp_path):
    trained.write("helper.py", "VALUE = 2000")
    assert "although helper.py has changed since" in trained.run("rerun", "s")
    output = trained.run("+sweep=s")
    assert output.index("train runs again: helper.py has changed. Last time it took 0.") < output.index("started")
    assert (trained.stage("train")["result"], trained.ran()) == ({"value": 2110}, ["after", "after"])
    trained.write("helper.py", FILES["helper.py"])
    assert "0 to run" in trained.run("+sweep=s")
    assert trained.stage("train")["result"] == {"value": 111}
    trained.folder = shutil.copytree(trained.folder, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    assert "0 to run" in trained.run("+sweep=s")


@pytest.mark.slow
def test_trials_that_are_added_or_rerun_after_an_edit_are_not_ranked_beside_old_ones_in_silence(project):
    project.write("a.py", "import sys; sys.exit(sys.argv[1] == '2' and sys.argv[2] == 'no')")
    project.sweep("""
x: 1
mended: "no"
sweep: {params: {x: [1, 2]}}
stages: {a: {cmd: [python, a.py, "${x}", "${mended}"], retries: 0}}
""")
    project.run("+sweep=s", code=1)
    assert "out of date" not in project.run("rerun", "s", "mended=yes")
    project.write("a.py", "")
    warning = "is out of date already: "
    for words in (("add", "s", "x=3"), ("results", "s"), ("diff", "s", "x-1", "x-3"), ("rerun", "s"), ("status", "s")):
        assert warning in project.run(*words), words


def test_a_version_stands_in_for_code_but_not_for_data(project, graph_of):
    for name in ("package/tool.py", "reward.py"):
        project.write(name, "")
    project.write("rows.txt", "1")
    project.write("package/main.py", "import package.tool, reward; open('rows.txt')")
    project.sweep("""
    stages:
      all: {cmd: [python, -m, package.main], version: 1}
      some: {cmd: [python, -m, package.main], version: 1, version_covers: [package]}
    """)
    project.run("+sweep=s")
    for name, expected in (("package/tool.py", set()), ("reward.py", {"some"}), ("rows.txt", {"all", "some"})):
        project.write(name, "# edited")
        assert set(to_run(graph_of(None))) == expected


def test_it_follows_a_hydra_app_and_a_python_path_that_the_command_sets(project, graph_of):
    project.write("app/conf/config.yaml", "lr: 1")
    project.write("app/main.py", "import hydra\nhydra.main('conf', 'config', version_base=None)(lambda _: None)()")
    project.write("src/model.py", "")
    project.write("site/sitecustomize.py", "import os; os.environ['OURS'] = 'ran'")
    project.sweep("""
    stages:
      app: {cmd: [python, app/main.py]}
      path: {cmd: [bash, -c, "PYTHONPATH=src python -c 'import model'"]}
      site: {cmd: [python, -c, "import os; os.environ['OURS']"], env: {PYTHONPATH: site}}
    """)
    project.env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), project.env["PATH"]])
    project.run("+sweep=s")
    project.write("app/conf/config.yaml", "lr: 2")
    project.write("src/model.py", "# edited")
    assert to_run(graph_of(None)) == {"app": "app/conf/config.yaml has changed", "path": "src/model.py has changed"}


def test_an_edit_while_it_runs_is_not_taken_for_what_it_read(project, graph_of):
    project.write("helper.py", "")
    project.sweep("""stages: {a: {cmd: [python, -c, "import helper, os; os.system('bash -c \\"hold a\\"')"]}}""")
    launch = project.start("+sweep=s")
    project.wait_held("a")
    project.write("helper.py", "# edited")
    project.release("a")
    assert "helper.py changed while a ran" in launch.expect(0)
    assert to_run(graph_of(None)) == {"a": "helper.py changed while it ran"}


def test_what_a_failed_attempt_read_counts_for_the_one_that_resumes(project, graph_of):
    project.write("rows.txt", "old")
    project.write(
        "train.py",
        """
        import pathlib, sys
        checkpoint = pathlib.Path(sys.argv[1], "checkpoint")
        if not checkpoint.exists():
            checkpoint.write_text(open("rows.txt").read())
            sys.exit(1)
        """,
    )
    project.sweep('stages: {a: {cmd: [python, train.py, "${out:}"]}}')
    project.run("+sweep=s", code=1)
    assert to_run(graph_of(None)) == {"a": "it has not finished"}
    project.write("rows.txt", "new")
    assert to_run(graph_of(None)) == {"a": "rows.txt has changed, so it starts afresh"}
    project.run("rerun", "s")
    assert to_run(graph_of(None)) == {"a": "rows.txt has changed"}


def test_an_upgraded_library_is_mentioned_and_reruns_nothing(project, tmp_path):
    site = tmp_path / "site"
    for distribution, package in (("Fancy_Loss-1.0", "losses"), ("unused-1.0", "unused")):
        for name, text in ((f"{package}/__init__.py", ""), (f"{distribution}.dist-info/RECORD", f"{package}/a.py,,")):
            project.write(site / name, text)
    project.sweep(f"stages: {{a: {{cmd: [python, -c, import losses], env: {{PYTHONPATH: {site}}}}}}}")
    project.run("+sweep=s")
    for info in site.glob("*.dist-info"):
        info.rename(site / info.name.replace("1.0", "2.0"))
    output = project.run("+sweep=s")
    assert "0 to run" in output
    assert "made with fancy_loss 1.0 (now 2.0)." in output


@pytest.mark.slow
def test_a_stage_is_keyed_on_the_files_that_it_uses_and_on_others_that_it_reads(project):
    project.sweep("""
    train: 1
    extra: 1
    test: 1
    stages:
      split: {cmd: [bash, -c, "cd $0; echo ${train} > train; echo ${extra} > extra; echo ${test} > test", "${out:}"]}
      fit:
        cmd: [python, -c, "import sys; open(sys.argv[1] + '/train'); open(sys.argv[1] + '/extra')", "${out:split}"]
        uses: {split: [train]}
    """)
    fits = []
    for overrides in ([], ["test=2"], ["extra=2"], ["train=2"]):
        output = project.run("+sweep=s", *overrides)
        fits.append(len(project.rows("fit")))
    assert fits == [1, 1, 2, 3]
    assert "fit runs again only if what it uses of split comes out different" in output


@pytest.mark.slow
def test_a_stage_that_grows_starts_from_the_nearest_shorter_result(project):
    project.write(
        "count.py",
        """
        import json, pathlib, sys
        file = pathlib.Path(sys.argv[1], "result.json")
        stops = json.loads(file.read_text())["stops"] if file.exists() else []
        file.write_text(json.dumps({"stops": [*stops, sys.argv[2:][-1:]]}))
        """,
    )
    project.sweep('stages: {a: {cmd: [python, count.py, "${out:}"], args: {lr: 1, steps: 1}, grows: steps}}')
    for settings, stops in (
        (["steps=2"], "2"),
        (["steps=10"], "2 10"),
        (["steps=5"], "2 5"),
        (["steps=null"], "2 10 1"),
        (["steps=20", "lr=2"], "20"),
    ):
        project.run("+sweep=s", *(f"stages.a.args.{setting}" for setting in settings))
        assert " ".join(words[0] for words in project.stage("a")["result"]["stops"]) == stops
    first = project.rows("a")[0]
    assert json.loads((project.root / f"stages/a-{first['key']}/result.json").read_text()) == {"stops": [["2"]]}
    assert list(project.root.glob("notes/*")) == []


@pytest.mark.slow
def test_links_labels_cd_and_another_sweeps_trials_hide_no_file(project, graph_of, tmp_path):
    outside = {"data/rows.txt": "1", "lib/tool.py": "import sibling", "lib/sibling.py": ""}
    for name, text in outside.items():
        project.write(tmp_path / "elsewhere" / name, text)
    for name in ("data", "lib"):
        (project.folder / name).symlink_to(tmp_path / "elsewhere" / name)
    other = "outputs/sweeps/other/trials/default/train/model"
    for name in ("mine/model.py", "mine/words.txt", "sub/c.txt", "hub/blob", other):
        project.write(name, "")
    project.sweep(f"""
    stages:
      resolved: {{cmd: [python, -c, "import os; open(os.path.realpath('data' + '/rows.txt'))"]}}
      linked: {{cmd: [python, lib/tool.py]}}
      moved: {{cmd: [bash, -c, "cd sub && cat c.txt"]}}
      chained: {{cmd: [cat, {other}]}}
      labelled:
        cmd: [python, -c, "import mine.model; open('mine' + '/words.txt'); open('hub' + '/blob')"]
        args: {{wandb_project: mine, cache_dir: hub}}
        unkeyed: [wandb_project, cache_dir]
    """)
    project.run("+sweep=s")
    for name in ("data/rows.txt", "lib/sibling.py", "sub/c.txt", "mine/model.py", "mine/words.txt", "hub/blob", other):
        project.write(name, "# edited")
    assert {name: set(why.split(", ")) for name, why in to_run(graph_of(None)).items()} == {
        "resolved": {"data/rows.txt has changed"},
        "linked": {"lib/sibling.py has changed"},
        "moved": {"sub/c.txt has changed"},
        "chained": {f"{other} has changed"},
        "labelled": {"mine/model.py has changed", "mine/words.txt has changed"},
    }


@pytest.mark.slow
def test_an_edit_between_two_stages_is_said_and_a_config_saved_during_a_slow_import_counts(project, graph_of):
    for name in ("helper.py", "b.cfg"):
        project.write(name, "")
    project.sweep("""
    stages:
      a: {cmd: [python, -c, import helper]}
      b: {cmd: [python, -c, "import os, sys; os.system('bash -c \\"hold b\\"'); open(sys.argv[1])", b.cfg], needs: [a]}
    """)
    launch = project.start("+sweep=s")
    project.wait_held("b")
    for name in ("helper.py", "b.cfg"):
        project.write(name, "# edited")
    project.release("b")
    warning = "Warning: a is out of date already: helper.py has changed."
    assert warning in launch.expect(0)
    assert warning in project.run("results", "s")
    project.write("helper.py", "")
    assert to_run(graph_of(None)) == {}
    project.write("b.cfg", "# edited again")
    assert to_run(graph_of(None)) == {"b": "b.cfg has changed"}


@pytest.mark.slow
def test_trials_that_save_and_load_one_file_at_the_same_time_are_noticed(project):
    script = """
        import os, sys
        os.system(f"echo {sys.argv[1]} > best.pt")  # As torch.save does, unseen by Python.
        os.system(f"bash -c 'hold {sys.argv[1]}'")
        open("best.pt").read()
    """
    project.write("train.py", script)
    project.sweep("lr: 1\nsweep: {params: {lr: [1, 2]}}\nstages: {train: {cmd: [python, train.py, '${lr}']}}")
    running = project.start("+sweep=s")
    project.wait_held("1", "2")
    project.release("1", "2")
    running.expect(0)
    [notice] = project.manifest()["notices"]
    assert all(words in notice for words in ("train may have wrong results", "best.pt", "--force train cluster.cpus=1"))
    assert "wrong results" not in project.run("rerun", "s", "--force", "train", "cluster.cpus=1")
