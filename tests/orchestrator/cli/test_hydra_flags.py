"""`--cfg`, `--info`, `--help` and Hydra's other flags."""

import importlib.metadata
import signal

import pytest
import yaml

from orchestrator.cli.main import main

SWEEP = """
    defaults: [{/optimizer: sgd}, _self_]
    lr: 0
    steps: 5
    label: run ${trial.id} at ${lr}
    data: ???
    home: ${oc.env:DATA_HOME}
    hook: ${oc.env:HOOK}
    sweep:
      params: {lr: [0.1, 0.3]}
      cases: [{when: {lr: 0.3}, set: {steps: 7}}]
    stages:
      a:
        cmd: [echo]
        args: {lr: '${lr}', data: '${data}', out: '${first_out:a}', optimizer: '${optimizer}'}
        env: {URL: '${hook}', KEY: '${oc.env:MY_API_KEY}'}
"""


@pytest.fixture
def cli(project, monkeypatch, capsys):
    monkeypatch.chdir(project.folder)
    for name, value in {"DATA_HOME": "/data", "HOOK": "hush-hush", "MY_API_KEY": "hush-again"}.items():
        monkeypatch.setenv(name, value)
    project.sweep(SWEEP)
    for name in ("sgd", "adam"):
        project.write(f"conf/optimizer/{name}.yaml", f"name: {name}")
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}

    def cli(line, code=0):
        assert main(line.split()) == code
        return "".join(capsys.readouterr())

    yield cli
    for number, handler in handlers.items():
        signal.signal(number, handler)
    assert not project.root.exists()


def test_cfg_shows_the_first_trial_as_yaml_and_says_so(cli):
    text = cli("+sweep=s --cfg job")
    config = yaml.safe_load(text)
    assert text.startswith("# The first trial: lr=0.1.")
    assert (config["lr"], config["steps"], config["stages"]["a"]["args"]["lr"]) == (0.1, 5, "${lr}")
    other = yaml.safe_load(cli("-c job +sweep=s lr=0.3 optimizer=adam,sgd"))
    assert (other["steps"], other["optimizer"]) == (7, {"name": "adam"})


def test_resolve_leaves_secrets_folders_and_missing_values_as_written(cli):
    text = cli("+sweep=s --cfg job --resolve")
    config = yaml.safe_load(text)
    arguments = {"lr": 0.1, "data": "${data}", "out": "${out:a}", "optimizer": {"name": "sgd"}}
    assert config["stages"]["a"]["args"] == arguments
    assert (config["home"], config["hook"]) == ("/data", "${oc.env:HOOK}")
    assert "hush" not in text
    assert config["label"] == "run ${trial.id} at 0.1"
    assert [line for line in text.splitlines() if line.startswith("# Not")] == [
        "# Not resolved: stages.a.args.data: data has no value. Give it one: data=VALUE"
    ]
    assert "${stepz} names no setting. Did you mean steps" in cli("+sweep=s label=${stepz} -c job --resolve")


def test_a_secret_that_is_written_out_is_not_printed(cli, project):
    project.sweep("password: hush1234\nstages: {a: {cmd: [echo]}}")
    for flags in ("--cfg job", "--info"):
        text = cli(f"+sweep=s {flags}", code=2)
        assert "password looks like a secret" in text
        assert "hush" not in text
    project.sweep("sweep: {notify: 'json://localhost/hush'}\nstages: {a: {cmd: [echo]}}")
    assert "hush" not in cli("+sweep=s --cfg job --resolve") + cli("+sweep=s sweep.notify=json://localhost/hush -i")


def test_package_shows_a_section_or_a_setting(cli):
    assert yaml.safe_load(cli("+sweep=s --cfg job -p optimizer")) == {"name": "sgd"}
    assert yaml.safe_load(cli("+sweep=s --cfg job --resolve --package stages.a.args.lr")) == 0.1
    assert "Did you mean optimizer?" in cli("+sweep=s --cfg job -p optimiser", code=2)


def test_info_names_the_files_that_count_in_their_order(cli, project):
    text = cli("--info +sweep=s optimizer=adam")
    assert str(project.folder / "conf") in text
    assert text.index("conf/config.yaml") < text.index("conf/optimizer/adam.yaml") < text.index("sweeps/s.yaml")
    assert "sgd" not in text
    tree = cli("+sweep=s --info defaults-tree")
    assert tree.index("\n  sweep/s ") < tree.index("\n    optimizer/sgd ")
    assert str(project.folder / "sweeps") in cli("--info")


def test_help_lists_the_users_sweeps_and_groups_beside_the_shipped_ones(cli, project, capsys):
    project.write("sweeps/100%s.yaml", "")
    with pytest.raises(SystemExit):
        cli("--help")
    text = " ".join(capsys.readouterr().out.split())
    assert all(words in text for words in ("./sweeps 100%s, s ", "quickstart", "optimizer adam, sgd", "budget full"))


def test_version(cli):
    assert cli("--version").startswith(f"sweep-orchestrator {importlib.metadata.version('sweep-orchestrator')} (")


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--cfg hydra", "Use --cfg job"),
        ("--cfg=all", "Use --cfg job"),
        ("--info plugins", "Stages run on Ray"),
        ("-cn other", "+sweep=NAME"),
        ("--config-dir=there", "./conf"),
        ("--run", "Take it out"),
        ("--hydra-help", "--help lists"),
        ("--resolve", "--cfg job"),
        ("-p optimizer", "--cfg job"),
        ("--cfg job --detach", "do not go together"),
        ("-sc", "install=bash"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused_with_advice(cli, flags, advice):
    assert advice in cli(f"+sweep=s {flags}", code=2)
