import os

import pytest

from benchmarks.report_scale import chromium, find_chromium, wait_until_drawn
from orchestrator.cli.main import build_parser
from orchestrator.cli.report import report as report_verb

TRACES = "chart => chart.data.map(({x, y, name, connectgaps, hoverinfo}) => ({x, y, name, connectgaps, hoverinfo}))"


class Shown:
    """A report that is open in the browser."""

    def __init__(self, page):
        self.page = page

    def text(self, selector="main"):
        return "\n".join(self.page.locator(selector).all_text_contents())

    def rows(self, selector):
        rows = self.page.locator(f"{selector} tbody tr:not([hidden])")
        return rows.evaluate_all("rows => rows.map(row => [...row.cells].map(cell => cell.textContent))")

    def chart(self, selector):
        wait_until_drawn(self.page)
        return self.page.locator(f"{selector} .chart").first

    def traces(self, selector):
        """Those that stand for data, and not the aids to the eye."""
        return [trace for trace in self.chart(selector).evaluate(TRACES) if trace["hoverinfo"] != "skip"]

    def drag(self, selector, start, end):
        """Between two points of a chart, in its own coordinates. With no way to go, it is a click."""
        (chart := self.chart(selector)).evaluate("chart => chart.scrollIntoView({block: 'center'})")
        box = chart.locator(".nsewdrag").bounding_box()
        (left, right), (low, high) = chart.evaluate("({layout}) => [layout.xaxis.range, layout.yaxis.range]")
        for (x, y), act in ((start, self.page.mouse.down), (end, self.page.mouse.up)):
            across, down = (x - left) / (right - left), (high - y) / (high - low)
            self.page.mouse.move(box["x"] + across * box["width"], box["y"] + down * box["height"], steps=3)
            if start == end and act == self.page.mouse.down:  # Plotly clicks on what it has seen hovered.
                chart.locator(".hovertext").wait_for(state="attached")
            act()

    def lines(self):
        """The trials that the parallel coordinates show, but for those that are brushed away."""
        texts = "({data}) => data.flatMap(trace => trace.hoverinfo === 'skip' ? [] : trace.hovertext)"
        return {text.partition("<br>")[0] for text in self.chart(".parallel").evaluate(texts) if text}

    def curves(self, query):
        self.page.fill("[name=metric]", query)
        return self.traces("#curves")


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        (pytest.fail if os.environ.get("REQUIRE_CHROMIUM") else pytest.skip)("needs chromium on PATH")
    with chromium() as browser:
        yield browser


@pytest.fixture
def show(browser):
    """Opens a file or a URL. The test fails if the page logs, opens a dialog, asks for more or scrolls sideways."""
    faults, pages = [], []

    def show(path, *, phone=False):
        url = path if isinstance(path, str) else path.as_uri()
        size = {"width": 390, "height": 844} if phone else {"width": 1366, "height": 800}
        pages.append(page := browser.new_page(viewport=size, has_touch=phone))
        page.set_default_timeout(120_000)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith((url, "blob:")) or faults.append(request.url))
        page.goto(url)
        wait_until_drawn(page)
        return Shown(page)

    yield show
    for page in pages:
        wait_until_drawn(page)
        if page.evaluate("document.documentElement.scrollWidth") > page.viewport_size["width"]:
            faults.append("the page is wider than the screen")
        page.close()
    # A followed page goes on asking after its server has ended.
    assert [fault for fault in faults if "net::ERR_CONNECTION" not in fault] == []


@pytest.fixture
def report(tmp_path):
    """Runs the verb in this process, and gives the page's path."""

    def report(*words):
        output = tmp_path / "report.html"
        arguments = ["--root", tmp_path / "outputs", "--output", output, *words]
        assert report_verb(build_parser("report").parse_intermixed_args(list(map(str, arguments)))) == 0
        return output

    return report
