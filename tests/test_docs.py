"""The docs are current, and their links lead somewhere."""

import re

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
