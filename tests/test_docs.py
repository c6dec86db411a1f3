"""The docs are current, their links lead somewhere, and the guides' examples work as written."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from docs import generate_cli
from orchestrator.plan.resolution import RESOLVERS
from orchestrator.plan.settings import SWEEP_FIELDS, ClusterSection, PruneSettings, SearchSettings
from orchestrator.plan.stage import RESOURCE_FIELDS, SERVICE_FIELDS, STAGE_FIELDS
from tests.orchestrator.harness import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *DOCS.rglob("*.md")]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def links(page):
    """Each local link, as a file and an anchor."""
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page)):
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def write_files(project, guide):
    """A whole file is a code block that follows a line with only its name."""
    files = re.findall(r"^`(\S+)`:\n\n```\w*\n(.*?)```", (DOCS / "guides" / guide).read_text(), re.M | re.DOTALL)
    assert files
    for name, text in files:
        project.write(name, text)


def commands(guide):
    """The words after `python -m orchestrator`, and the lines of output that the guide shows."""
    text = (DOCS / "guides" / guide).read_text()
    for words, output in re.findall(r"^\$ python -m orchestrator (.*)\n((?:(?!\$|```).*\n)*)", text, re.MULTILINE):
        yield shlex.split(words), [line for line in output.splitlines() if line.strip() not in ("", "...")]


def comparable(text):
    """Without what differs from run to run: times, keys, and the padding of tables."""
    return " ".join(re.sub(r"\d\d:\d\d:\d\d|[\d.]+s\b|[0-9a-f]{16}|segments/\d+", "_", text).split())


def assert_shown(lines, output):
    assert [line for line in lines if comparable(line) not in comparable(output)] == [], output


def test_the_command_line_reference_is_current():
    assert generate_cli.PAGE.read_text() == generate_cli.page(), "run `make generate`"


def test_every_field_and_resolver_of_a_sweep_file_is_in_the_reference():
    reference = "".join(page.read_text() for page in (DOCS / "reference").glob("*.md"))
    names = [f"${{{name}:" for name in RESOLVERS]
    names += [f"`{name}`" for name in (*STAGE_FIELDS, *SERVICE_FIELDS, *RESOURCE_FIELDS, *SWEEP_FIELDS)]
    for section, model in {"cluster": ClusterSection, "search": SearchSettings, "prune": PruneSettings}.items():
        names += [f"`{section}.{name}`" for name in model.model_fields]
    assert [name for name in names if name not in reference] == []


def test_every_link_leads_to_a_file_and_a_heading():
    found = [(page.name, file, anchor) for page in PAGES for file, anchor in links(page)]
    assert any(anchor for _, _, anchor in found)
    assert [link for link in found if not link[1].exists() or (link[2] and link[2] not in anchors(link[1]))] == []


def test_every_page_is_in_the_index():
    index = DOCS / "README.md"
    assert set(DOCS.rglob("*.md")) - {file for file, _ in links(index)} == {index}


def test_every_page_that_the_source_names_exists():
    folders = ("orchestrator", "workers", "benchmarks", "conf")
    sources = [path for folder in folders for kind in ("*.py", "*.yaml") for path in (REPOSITORY / folder).rglob(kind)]
    named = {(path, page) for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [(path, page) for path, page in named if not (REPOSITORY / page).exists()] == []


def test_the_first_sweep_plans_as_its_guide_shows(project):
    write_files(project, "first-sweep.md")
    project.write("train.csv", "text,category\nWhere is my card?,card_arrival\n")
    words, shown = next(command for command in commands("first-sweep.md") if command[0][0] == "plan")
    assert_shown(shown, project.run(*words, "cluster.gpus=0"))


@pytest.mark.slow
def test_the_guides_on_own_scripts_and_failures_print_what_they_show(project):
    write_files(project, "own-scripts.md")
    for words, shown in [*commands("own-scripts.md"), *commands("after-a-failure.md")]:
        fails = "lr=0.001,0.01,0.1,1.0" in words
        assert_shown(shown, project.run(*words, code=int(fails)))
    assert [trial["state"] for trial in project.manifest("fit")["trials"]] == ["ok"] * 4


@pytest.mark.slow
def test_the_guides_model_stage_and_method_are_planned_and_the_method_trains(project):
    for folder in ("workers", "conf"):
        shutil.copytree(REPOSITORY / folder, project.folder / folder)
    write_files(project, "extending.md")
    [entry] = re.findall(r"```yaml\n(  focal:.*?)```", (DOCS / "guides/extending.md").read_text(), re.DOTALL)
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
