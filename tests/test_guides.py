"""The commands of the README and the guides, from the pages. Quick ones run; the rest are parsed and planned."""

import importlib
import json
import re
import shutil
import subprocess
import sys

import pytest

from orchestrator.cli import operations
from orchestrator.cli.launch import sweep_of
from orchestrator.cli.main import VERBS, build_parser
from orchestrator.errors import UsageError
from orchestrator.plan.plan import Invocation
from orchestrator.plan.planner import Planner
from tests.guides import GUIDES, assert_shown, files, mentions, transcript, words_of, write_files
from tests.orchestrator.harness import REPOSITORY
from tests.test_gpu_machine import with_a_t4  # noqa: F401
from workers.stage.command import BadSettings, parse

TICKETS = "text,category\n" + "".join(f"Where is card {n}?,{'ab'[n % 2]}\n" for n in range(60))
PLANS_COMPARED_BELOW = {"first-sweep.md", "own-scripts.md", "gpus-and-clusters.md"}
# Only the shell's syntax is checked for these.
OTHER_PROGRAMS = {"source", "export", "head", "ssh", "pip", "sbatch", "salloc", "srun", "squeue", "scancel", "torchrun"}


@pytest.fixture
def reader(project, monkeypatch):
    """A reader who follows all the guides in one folder, offline and without a GPU."""
    project.env |= {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    for name in ("HF_HUB_OFFLINE", "PYTHONPATH"):
        monkeypatch.setenv(name, project.env[name])
    for name in ("RAY_ADDRESS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(project.folder)
    for guide in GUIDES:
        for name, text in files(guide).items():
            if not name.startswith("workers/") and not (project.folder / name).exists():
                project.write(name, text)
    project.write("train.csv", TICKETS)
    project.write("lines.txt", "A line.\n")
    return project


def run(project, words):
    argv = [sys.executable, *words[1:]]
    done = subprocess.run(argv, cwd=project.folder, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def parsed(words):
    verb = words[0] if words and words[0] in VERBS else "run"
    return verb, build_parser(verb).parse_intermixed_args(words[verb != "run" :])


def check(words, plans):
    """Raises if the command is wrong. The overrides that it leaves to be planned go into `plans`."""
    match words:
        case ["python", "-m", "orchestrator", *rest]:
            verb, arguments = parsed(rest)
            if verb in ("run", "plan") and arguments.overrides:
                plans.add(tuple(arguments.overrides))
            elif verb in ("rerun", "add") and arguments.overrides:
                plans.add((f"+sweep={arguments.name.replace('NAME', 'quickstart')}", *arguments.overrides))
        case ["python", "-m", module, *rest] if module.startswith("workers."):
            command = importlib.import_module(module)
            if hasattr(command, "__path__"):
                command = importlib.import_module(f"{module}.__main__")
            parse(command.Settings, rest)
        case ["make", *_]:
            subprocess.run([*words, "--dry-run"], cwd=REPOSITORY, check=True, capture_output=True)
        case ["ray", "job", "submit", *rest]:
            from ray.dashboard.modules.job.cli import submit

            *_, script = submit.make_context("submit", rest).params["entrypoint"]
            check(words_of(script.rpartition("&& ")[2]), plans)
        case _:
            assert words[0] in OTHER_PROGRAMS, f"nothing here checks {words}"


def plan_here(plans):
    """Commands on one sweep share a plan, which takes seconds, unless they give one key different values."""
    shared = []
    for words in sorted(plans):
        # A plan for another cluster would contact it, so that cluster's settings are only composed.
        elsewhere = [word for word in words if re.match(r"\+*cluster(=|\.address|\.slurm)|hydra[./]launcher", word)]
        if elsewhere:
            sweep = sweep_of(build_parser("plan").parse_args(words))
            Planner(Invocation(sweep.name, list(sweep.overrides)))
            elsewhere += [word for word in words if ".resources." in word]
        own = dict(word.split("=", 1) for word in words if word not in elsewhere)
        agreeing = (other for other in shared if all(other.get(key, own[key]) == own[key] for key in own))
        if other := next(agreeing, None):
            other |= own
        else:
            shared.append(own)
    for overrides in shared:
        gpus = int(overrides["+sweep"] == "long")  # Its stage asks for one outright.
        words = [f"{key}={value}" for key, value in ({"cluster.gpus": gpus} | overrides).items()]
        assert operations.plan(sweep_of(build_parser("plan").parse_args(words))).refusals == (), words


def test_every_command_is_parsed_and_every_launch_and_shipped_sweep_is_planned(reader):
    plans = {(f"+sweep={path.stem}",) for path in (REPOSITORY / "sweeps").glob("*.yaml")}
    for guide in GUIDES:
        commands = [*transcript(guide), *mentions(guide)]
        assert commands, guide
        subprocess.run(["bash", "-n"], input="\n".join(command.line for command in commands), text=True, check=True)
        for command in commands:
            words = command.words
            is_script = words[0] == "python" and words[1] in files(guide)
            writes_sweep = words[3:4] == ["init"] and not (reader.folder / f"sweeps/{words[4]}.yaml").exists()
            if is_script or writes_sweep:
                run(reader, words)
            elif not (words[3:4] == ["plan"] and command.shown and guide in PLANS_COMPARED_BELOW):
                check(words, plans)
    plan_here(plans)


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("orchestrator status fit --wacth", SystemExit),
        ("orchestrator rerun fit clpi=0.1", UsageError),
        ("orchestrator +sweep=fit cluster.adress=head:6379", UsageError),
        ("python -m workers.predict --model M --in new.csv", BadSettings),
        ("make quickstrat", subprocess.CalledProcessError),
        ("curl example", AssertionError),
    ],
)
def test_a_wrong_or_unknown_command_in_a_guide_would_be_noticed(reader, line, error):
    def check_and_plan():
        check(words_of(line), plans := set())
        plan_here(plans)

    with pytest.raises(error):
        check_and_plan()


def test_the_plans_for_a_gpu_print_what_their_guide_shows(project, with_a_t4):  # noqa: F811
    project.env["HF_HUB_OFFLINE"] = "1"
    on_a_t4, anywhere = (command for command in transcript("gpus-and-clusters.md") if command.words[3:4] == ["plan"])
    # The warning names the card, if the machine has one.
    assert_shown([line.partition(" of a GPU")[0] for line in anywhere.shown], project.run(*anywhere.words[3:]))
    with_a_t4()
    assert_shown(on_a_t4.shown, project.run(*on_a_t4.words[3:]))


@pytest.mark.slow
def test_the_first_sweep_is_written_planned_and_rehearsed_as_its_guide_shows(reader):
    """The lines that count Banking77's rows are not compared."""
    init, plan, rehearse, logs, *_ = transcript("first-sweep.md")
    assert "budget=rehearsal" in rehearse.words
    sweep = reader.folder / "sweeps/intents.yaml"
    sweep.unlink()
    assert_shown(init.shown[1:3], run(reader, init.words))
    sweep.write_text(files("first-sweep.md")["sweeps/intents.yaml"])
    assert_shown(plan.shown, run(reader, plan.words))
    reader.run(*rehearse.words[3:])
    assert "60 rows read" in run(reader, logs.words)
    places = re.findall(r"^\| `(\S+)` \|", GUIDES["first-sweep.md"].read_text(), re.MULTILINE)
    assert places
    assert [place for place in places if not any(reader.root.glob(f"sweeps/intents/{place.replace('ID', '*')}"))] == []


@pytest.mark.slow
def test_the_guides_on_own_scripts_and_failures_print_what_they_show(project):
    write_files(project, "own-scripts.md")
    for command in [*transcript("own-scripts.md"), *transcript("after-a-failure.md")]:
        words = command.words[3:]
        if "+sweep=longer" not in words:  # tests/test_train_longer.py runs it, on a miniature
            assert_shown(command.shown, project.run(*words, code=int("lr=0.001,0.01,0.1,1.0" in words)))
    assert [trial["state"] for trial in project.manifest("fit")["trials"]] == ["ok"] * 4


@pytest.mark.slow
def test_the_guides_model_stage_and_method_are_planned_and_the_method_trains(project):
    for folder in ("workers", "conf"):
        shutil.copytree(REPOSITORY / folder, project.folder / folder)
    write_files(project, "extending.md")
    [entry] = re.findall(r"```yaml\n(  focal:.*?)```", GUIDES["extending.md"].read_text(), re.DOTALL)
    for name, after, added in (("wiring", "\nstages:\n", entry), ("pipeline/posttrain", "- sft\n", "      - focal\n")):
        path = project.folder / f"conf/{name}.yaml"
        path.write_text(path.read_text().replace(after, after + added))
    project.write("docs/reference/settings.md", "")
    subprocess.run([sys.executable, "-m", "workers.stage.generate"], cwd=project.folder, check=True)
    plan = project.run("plan", "--full", "+sweep=packed", "model=smollm2_1_7b", "focal.batch_size=2", "cluster.gpus=0")
    assert all(text in plan for text in ("SmolLM2-1.7B", "tar -chf", "python -m workers.focal", "--batch-size 2 "))

    stages = REPOSITORY / "tests/released/rehearsal/outputs/stages"
    folders = {"model": "fetch", "corpus": "corpus", "adapter": "sft"}
    flags = [f"--{flag}={next(stages.glob(f'{stage}-*'))}" for flag, stage in folders.items()]
    command = [sys.executable, "-m", "workers.focal", *flags, "--step-cap=1", "--batch-size=2", "--output-dir=focal"]
    subprocess.run(command, cwd=project.folder, check=True)
    assert json.loads((project.folder / "focal/result.json").read_text())["loss"] > 0
    assert json.loads((project.folder / "focal/artifact.json").read_text())["lineage"] == ["sft", "focal"]
