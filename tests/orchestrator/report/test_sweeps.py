"""Reports on sweeps, as a browser shows them."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from benchmarks.report_scale import make_sweep
from orchestrator.report import write_sweep_report
from orchestrator.report.axes import ScoredTrial, axis_charts, is_logarithmic
from orchestrator.report.evaluations import before_and_after
from orchestrator.report.model_size import parameter_count
from orchestrator.report.sweep import Sweep
from orchestrator.store.layout import Root
from tests.orchestrator.harness import Project

HOSTILE = (
    "<b>bold</b></script><script>alert(1)</script><img src=//x.invalid onerror=alert(2)><!--"
    '<a href="//x.invalid">link</a> &lt; %{x} \'"'
)
STAGE = """
    import json, os, pathlib, sys
    stage, out, size, tag = sys.argv[1], pathlib.Path(sys.argv[2]), float(sys.argv[3]), sys.argv[4]
    hostile = pathlib.Path("hostile").read_text()

    def write(name, *rows):
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("".join(json.dumps(row) + "\\n" for row in rows))

    if stage == "before" and not (out / "tried").exists():
        (out / "tried").touch()
        sys.exit("ValueError: " + hostile)
    if size == 1000:
        sys.exit("torch.OutOfMemoryError: CUDA out of memory.")
    score = 0.25 if stage == "before" else 0.5 + size / 400
    write("result.json", {"accuracy": score, "accuracy_interval": [score - 0.1, score + 0.1]} | (
        {"parameters": size * 1e6, "improved": size > 1, "failures": [hostile]} if stage == "train" else {}))
    write("predictions/validation.jsonl", *(
        {"id": n, "prompt": f"question {n}", "reply": f"{stage} {hostile}", "correct": (n > 0) == (stage == "train")}
        for n in range(9)))
    if stage == "train":
        write("metrics.jsonl", *({"step": n, "loss": None if n == 2 else size / n, hostile: n} for n in range(1, 5)))
"""
SWEEP = """
    size: 1
    tag: plain
    sweep:
      params: {size: [1, 10, 100, 1000]}
      metric: train.accuracy
    stages:
      before: {cmd: [python, stage.py, before, "${out:}", 0, none], retries: 1}
      train: {cmd: [python, stage.py, train, "${out:}", "${size}", "${tag}"], needs: [before]}
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """`s` has a retry, a failure and a failed gate. `again` reuses one of its results, under two tags."""
    project = Project(tmp_path_factory.mktemp("project"))
    project.write("hostile", HOSTILE)
    project.write("stage.py", STAGE)
    project.sweep(SWEEP)
    project.sweep(SWEEP.replace("size: [1, 10, 100, 1000]", f"tag: [plain, {json.dumps(HOSTILE)}]"), "again")
    try:
        project.run("+sweep=s", code=1)
        project.run("+sweep=again")
        assert project.run("report", "s") == "Report: outputs/sweeps/s/report.html\n"
    finally:
        project.clean_up()
    return Root(project.root)


def manifest_of(root, name="s"):
    return json.loads(root.sweep(name).manifest.read_text())


def test_a_sweep_shows_its_ranking_curves_axes_failures_samples_and_timeline(root, show):
    shown = show(root.sweep("s").report)
    assert [row[:6] for row in shown.rows("#ranking")] == [
        ["1", "size-100", "0.750[0.650, 0.850]", "ok", "passed", "100"],
        ["2", "size-10", "0.525[0.425, 0.625]", "ok", "passed", "10"],
        ["3", "size-1", "0.502[0.402, 0.602]", "ok", "failed", "1"],
        ["", "size-1000", "", "failed", "–", "1000"],  # noqa: RUF001
    ]
    curves = {trace["name"]: trace for trace in shown.curves("train loss")}
    assert sorted(curves) == ["size-1", "size-10", "size-100"]
    assert (curves["size-100"]["y"], curves["size-100"]["connectgaps"]) == ([100, None, 33.3333, 25], False)

    assert shown.page.locator("#axes figcaption").all_text_contents() == ["size", "model size (parameters)"]
    assert shown.chart("#axes").evaluate("chart => chart.layout.xaxis.type") == "log"
    sizes = shown.traces("#axes figure:nth-child(2)")[1]
    assert (sizes["x"], sizes["y"]) == ([1e6, 1e7, 1e8], [0.5025, 0.525, 0.75])

    diagnosis = next(stage for stage in manifest_of(root)["stages"] if stage["state"] == "failed")["failure_analysis"]
    for words in ("train oom", "CUDA out of memory", diagnosis, "train: improved", "1 earlier attempt failed"):
        assert words in shown.text("#failures")

    best = "#before-and-after > details[open]"
    assert shown.rows(best) == [["before", "0.250[0.150, 0.350]"], ["train", "0.750[0.650, 0.850]"]]
    assert "8 better, 1 worse" in shown.text(best)
    assert shown.page.locator(f"{best} .prompt").all_text_contents()[:3] == ["question 1", "question 0", "question 2"]
    assert {trace["name"]: len(trace["y"]) for trace in shown.traces("#timeline")} == {"ok": 4, "failed": 2, "retry": 1}


def test_hostile_text_stays_text_beside_another_sweep_and_a_file_on_a_phone(root, report, show, tmp_path):
    older = tmp_path / "<b>older<a href='x'>.jsonl"
    older.write_text('{"step": 1, "loss": 7}\n{"step": 2, "loss": 6}\n')
    shown = show(report("s", root.sweep("again").folder, older, "--root", root.folder), phone=True)
    page = shown.page
    assert [row[1].partition("/")[0] for row in shown.rows("#ranking")] == ["s", "s", "s", "again", "again", "s"]
    assert {trace["name"]: len(trace["y"]) for trace in shown.traces("#timeline .grid >> nth=1 >>")} == {
        "ok": 1,
        "reused": 2,
    }
    for section in ("#ranking", "#failures", "#before-and-after", "#curves figcaption"):
        assert HOSTILE in shown.text(section)
    assert [trace["y"] for trace in shown.curves("train loss") if "older" in trace["name"]] == [[7, 6]]

    page.fill("[name=metric]", "loss | script")
    page.check("[name=together]")
    assert "<b>older" in shown.chart("#curves").locator(".legend").text_content()
    hover_one = """async (chart, wanted) => {
        const curveNumber = chart.data.findIndex((trace) => [].concat(trace.hovertext).join().includes(wanted));
        const pointNumber = chart.data[curveNumber].hovertext.findIndex((text) => text.includes(wanted));
        Plotly.Fx.hover(chart, [{curveNumber, pointNumber}]);
        await new Promise((done) => setTimeout(done, 100));
        return chart.querySelector(".hoverlayer").textContent;
    }"""
    assert "tag made no difference" in shown.text(".findings")
    for selector in ("#curves", "#timeline", ".parallel", "#axes figure:has(figcaption:text-is('tag'))"):
        assert "<b>bold</b></script><script>alert(1)" in shown.chart(selector).evaluate(hover_one, "script&gt;")
    assert (
        page.locator("main a:not(.modebar-btn), main img, main svg tspan[style*=bold], main b:text-is('bold')").count()
        == 0
    )


def test_each_stages_tool_calls_and_results_are_shown_under_the_question_as_text(root, show, tmp_path):
    def call(name, **arguments):
        calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
        return {"role": "assistant", "content": "", "tool_calls": calls, "token_ids": [1]}

    prompt = [
        {"role": "user", "content": "Hello", "tools": [{"type": "function", "function": {"name": "find"}}]},
        {"role": "assistant", "content": "How can I help?"},
        {"role": "user", "content": "Where is order 7?"},
    ]
    failed = {"role": "tool", "name": HOSTILE[:60], "content": "Error: no such tool", "failure": "unknown"}
    answered = [{"role": "tool", "name": "find", "content": HOSTILE}, {"role": "assistant", "content": "In Oslo"}]
    played = {
        "before": ("", [call(HOSTILE[:60]), failed] * 30),
        "train": ("In Oslo", [call("find", order="<b>bold</b>"), *answered]),
    }
    manifest = manifest_of(root)
    for stage in manifest["stages"]:
        (reply, turns), folder = played[stage["stage"]], tmp_path / stage["stage"]
        (folder / "predictions").mkdir(parents=True, exist_ok=True)
        row = {"id": 1, "reply": reply, "conversation": [*prompt, *turns]}
        (folder / "predictions/validation.jsonl").write_text(json.dumps(row))
        stage.update(path=str(folder), metrics=None)
    shown = show(write_sweep_report(Root(tmp_path), manifest), phone=True)
    sample = "#before-and-after > details[open] .sample"
    before, after = (
        shown.page.locator(f"{sample} .replies > div:nth-child({n}) :is(li > small, pre)").all_text_contents()
        for n in (1, 2)
    )
    assert shown.text(f"{sample} .prompt") == "Where is order 7?"
    assert shown.text(f"{sample} > details pre") == "tools: find\n\nuser: Hello\n\nassistant: How can I help?"
    assert after == ["call find", '{"order": "<b>bold</b>"}', "result of find", HOSTILE, "In Oslo"]
    assert before[:3] == [f"call {HOSTILE[:60]}", "{}", f"result of {HOSTILE[:60]}, failed: unknown"]
    assert "20 more steps" in before
    assert shown.page.locator(".steps :is(a, b, img, script)").count() == 0


def test_seeds_are_shown_as_a_mean_with_its_spread(root, tmp_path):
    manifest = manifest_of(root) | {"average_over": ["size"]}
    for trial in manifest["trials"][:3]:
        trial["rank"] = 1
    html = write_sweep_report(Root(tmp_path), manifest).read_text()
    for words in (
        ">0.592</dd><dd>mean of size-100 and 2 more<",
        "<span>0.592</span>",
        "± 0.137, n = 3",
        "3 ok, 1 failed",
    ):
        assert words in html


def test_a_pruned_trial_is_no_failure_and_says_where_it_stopped(root, tmp_path):
    manifest = manifest_of(root) | {"pruned": [{"trials": ["size-1000"], "step": 3}]}
    for item in (*manifest["trials"], *manifest["stages"], *manifest["commands"]):
        item.update({name: "pruned" for name in ("state", "reason") if item.get(name) in ("failed", "oom")})
    html = write_sweep_report(Root(tmp_path), manifest).read_text()
    assert "pruned at step 3" in html
    assert '"outcome":"stopped"' in html
    assert "<pre>Exit code 1: torch.OutOfMemoryError" not in html


@pytest.mark.parametrize(
    "content",
    [
        b"\xff\x00 not JSON\n[1]\nnull\n" + b"[" * 100_000,
        b'{"step": 1, "a": 1e999, "b": NaN, "c": "x", "d": {"e": [1]}, "\\ud800": 1, "f": 1' + b"0" * 400 + b"}\n",
        b'{"id": [], "reply": "\\ud800", "conversation": [3, {}], "correct": "yes", "reward": {}, "answer": {}}\n',
        b'{"reply": "", "conversation": [{"tools": [1]}, {"role": "assistant", "tool_calls": [1, {"function": 2}]}]}',
        b'{"run": {"environments": 3, "eval_config": [], "started_at": 1}, "schema_version": "x"}',
        b'{"epochs": [1, {"api": 3, "accuracy": "x"}], "api": {"_total": [], "a": null}, "schema_version": 99}',
        "pipe",
        "folder",
    ],
    ids=["noise", "numbers", "replies", "calls", "run", "router", "pipe", "folder"],
)
def test_nothing_that_a_stage_wrote_stops_the_report(root, tmp_path, content):
    manifest = manifest_of(root)
    for name in (
        "metrics.jsonl",
        "predictions/validation.jsonl",
        "run.json",
        "report.json",
        "model/a.safetensors",
    ):
        (path := tmp_path / "stage" / name).parent.mkdir(parents=True, exist_ok=True)
        {"pipe": os.mkfifo, "folder": Path.mkdir}.get(content, lambda path: path.write_bytes(content))(path)
    odd = {
        "accuracy_interval": ["a", None],
        "parameters": "many",
        "warnings": 3,
        "failures": {},
        "note": [],
        "improved": 1,
    }
    for stage in manifest["stages"]:
        stage.update(path=str(tmp_path / "stage"), metrics=None, result=(stage["result"] or {}) | odd)
        stage["stage"] = stage["stage"].replace("before", "fetch")
    assert "0.750" in write_sweep_report(Root(tmp_path), manifest).read_text()


def test_a_models_size_is_counted_from_the_weights_that_were_fetched(tmp_path):
    (tmp_path / "model").mkdir()
    for name, shape in {"a": (3, 4), "b": (5,)}.items():
        save_file({name: np.zeros(shape, np.float16)}, tmp_path / "model" / f"{name}.safetensors", {"format": "pt"})
    assert parameter_count({"fetch": {"result": {}, "path": str(tmp_path)}}) == 17


def test_a_hub_models_size_is_counted_in_the_cache_if_fetch_did_not_record_it(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (snapshot := tmp_path / "models--maker--small/snapshots" / ("c" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    for name in ("model", "consolidated"):
        save_file({"w": np.zeros((3, 7), np.float16)}, snapshot / f"{name}.safetensors")
    result = {"source": "hub", "model": "maker/small", "revision": "c" * 40, "files": ["model.safetensors"]}
    assert parameter_count({"fetch": {"result": result, "path": "elsewhere"}}) == 21
    assert parameter_count({"fetch": {"result": result | {"model": "maker/gone"}, "path": "elsewhere"}}) is None


def test_without_rl_before_and_after_sets_sft_against_the_base_model(tmp_path):
    stages = {}
    for name in ("evaluate", "evaluate_sft", "baselines"):
        trained = name != "baselines"
        (tmp_path / name / "predictions").mkdir(parents=True)
        (tmp_path / name / "predictions/test.jsonl").write_text(json.dumps({"id": 1, "reply": "", "correct": trained}))
        result = {"accuracy": int(trained), "recipe": {"adapter": trained}}
        stages[name] = {"state": "ok", "path": str(tmp_path / name), "result": result}
    table, note, _ = before_and_after(stages, "accuracy")
    assert [row[0].text for row in table.rows] == ["base model", "after SFT"]
    assert "“base model” to “after SFT”" in note.text
    assert "1 better" in note.text


def test_labels_keep_what_tells_them_apart(tmp_path, report, show):
    models = [f"a-maker/family-of-models-{size}-instruct" for size in ("0.5B", "7B")]
    chart = axis_charts("m", [ScoredTrial("t", {"model": model}, 1, None, None) for model in models])[0]
    assert [label for _, label in chart["ticks"]] == ["…0.5B-…", "…7B-…"]

    rows = [{"step": n, "loss": n, "run_id": "long_" * 20 + end} for end in ("first", "other") for n in (1, 2)]
    (tmp_path / "m.json").write_text(json.dumps(rows))
    shown = show(report(tmp_path / "m.json"), phone=True)
    chips = shown.page.locator(".curves > .legend > button")
    assert chips.evaluate_all("all => all.map(chip => chip.scrollWidth <= chip.clientWidth)") == [True, True]
    shown.page.check("[name=together]")
    assert "long_other" in shown.chart("#curves").locator(".legend").text_content()


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1e-5, 1e-4, 1e-3], True),
        ([4, 8, 16, 32, 64], True),
        ([0.01, 0.3, 0.5, 0.7, 1], False),
        ([0, 1, 10, 100], False),
    ],
)
def test_an_axis_is_logarithmic_where_its_values_are(values, expected):
    assert is_logarithmic(values) is expected


def test_values_that_lie_close_together_get_no_label_each():
    def ticks(*values):
        return axis_charts("m", [ScoredTrial("t", {"x": x}, 1, None, None) for x in values])[0]["ticks"]

    assert ticks(1, 10, 100) == [(1, "1"), (10, "10"), (100, "100")]
    assert ticks(0.1, 0.28, 0.287) == []


def test_curves_that_do_not_fit_are_the_worst_trials_and_are_owned_up_to(root):
    size = Path(next(s for s in manifest_of(root)["stages"] if s["run_ids"] == ["size-100"])["metrics"]).stat().st_size
    source = Sweep(manifest_of(root), "s", alone=True).source(metrics_bytes=size)
    assert [line.name for line in source.lines] == ["size-100"]
    assert "2 stages are left out" in source.sections["Curves"][0].text


def test_a_root_of_the_first_release_and_its_manifest_alone_have_a_report(report, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "store/format_1/outputs", tmp_path / "outputs", symlinks=True)
    for source in ("old", tmp_path / "outputs/sweeps/old/status.json"):
        html = report(source).read_text()
        assert "<span>lr-0.2</span>" in html
        assert "Exit code 1, with no output." in html


def test_five_hundred_trials_can_be_sorted_filtered_and_highlighted(tmp_path, show):
    root = Root(tmp_path)
    manifest = make_sweep(root, trials=500, steps=16, metrics=4)
    shown = show(write_sweep_report(root, manifest))
    ranked = sorted((trial for trial in manifest["trials"] if trial["rank"]), key=lambda trial: trial["rank"])
    assert [row[1] for row in shown.rows("#ranking")] == [trial["id"] for trial in ranked[:20]]
    grey, *bright = shown.curves("train reward")
    assert {trace["name"] for trace in bright} == {trial["id"] for trial in ranked[:5]}
    assert grey["y"].count(None) == 495

    shown.page.click("#ranking th:nth-child(3)")
    assert shown.rows("#ranking")[0][1] == ranked[-1]["id"]
    shown.page.fill("#ranking [type=search]", ranked[300]["id"])
    assert [row[0] for row in shown.rows("#ranking")] == ["301"]
    shown.page.locator("#ranking .light:visible").check()
    assert ranked[300]["id"] in {trace["name"] for trace in shown.traces("#curves")}
    assert "oom, 10 times" in shown.text("#failures")
    assert len(shown.traces("#timeline")[-1]["y"]) == 10
    assert "1,500 of 1,980 attempts" in shown.text("#timeline")
