"""Reports on other runs' files."""

import copy
import json

import pytest

from orchestrator.errors import UsageError
from orchestrator.report import curves, files, series
from orchestrator.report.blocks import Line
from orchestrator.report.curves import curve_blocks
from orchestrator.report.files import file_source, read_file
from orchestrator.report.page import render
from orchestrator.report.series import series_of

USAGE = {"model": "maker/small", "provider": "host", "calls": 1200, "in_tok": 9000, "out_tok": 300, "cost_usd": 1.5}
API = {"@small": USAGE, "_total": {"calls": 1200, "cost_usd": 1.5}}
FILES = {
    "steps.json": {
        "metrics": [
            {"step": 0, "run_id": "r", "eval/main/avg@1": 0.25, "reward/all/mean": 0.0, "never": None},
            {"step": 1, "run_id": "r", "eval/main/avg@1": None, "reward/all/mean": 0.5, "never": None},
            {"step": 2, "run_id": "r", "eval/main/avg@1": 0.875, "reward/all/mean": None, "never": None},
            {"step": 3, "run_id": "r", "eval/main/avg@1": None, "reward/all/mean": 0.75, "never": None},
            {"step": 4, "run_id": "r", "eval/main/avg@1": 0.75},
        ]
    },
    "run.json": {
        "run": {
            "name": "<b>night</b>",
            "status": "FAILED",
            "base_model": "maker/base",
            "environments": [{"id": "maker/sums", "name": "sums", "args": {"digits": 3}}],
            "eval_config": {"interval": 2, "environments": [{"id": "maker/products"}]},
            "started_at": "2025-03-01 10:00:00.500000",
            "completed_at": "2025-03-01 10:30:00.500000",
            "error_message": "The loss was not finite.",
            "failure_analysis": None,
        }
    },
    "log.json": {
        "status": "ok",
        "started_at": 1000.0,
        "finished_at": 1100.0,
        "commands": [
            {"args": ["python", "jobs/train.py", "--note", "a b"], "returncode": 0, "elapsed_seconds": 75.0},
            {"args": ["reuse_artifact", "adapter", "/old"], "returncode": 0, "elapsed_seconds": 0.0},
            {"args": ["python", "-m", "jobs.test"], "returncode": "3", "elapsed_seconds": "25"},
        ],
        "model_sweep": ["maker/base"],
        "improved": True,
        "anti_hacking_passed": False,
        "completed_run_ids": ["base"],
    },
    "catalog.json": {
        "schema_version": 1,
        "experiments": [
            {"experiment_id": "first", "kind": "rl_training", "segments": 3, "path": "/runs/first"},
            {"experiment_id": "second", "kind": "rl_training", "segments": 1, "path": "/runs/second"},
        ],
        "reference_experiments": ["second"],
        "archive_bundle": "/bundles/spring",
    },
    "router.json": {
        "config": {"group_size": 4},
        "rewards": {"correct": 2.0},
        "epochs": [
            {"epoch": n, "avg_reward": n / 2, "avg_loss": 0.5, "accuracy": 20.25 * n, "api": API} for n in (1, 2)
        ],
        "api": API,
        "peak_vram_gb": "11.5",
        "stopped_early": True,
        "stop_reason": "The reward stood still.",
    },
}


def saved(folder, name):
    (folder / name).write_text(json.dumps(FILES[name]))
    return folder / name


def test_all_five_formats_render_side_by_side(report, show, tmp_path):
    shown = show(report(*(saved(tmp_path, name) for name in FILES)), phone=True)
    for words in ("0.250 → 0.750", "<b>night</b>", "30.0 min", "although the gate anti_hacking_passed failed", "$1.50"):
        assert words in shown.text("header")
    assert shown.rows("#evaluations") == [["eval/main/avg@1", "0.250at step 0", "0.750at step 4", "0.875at step 2"]]
    assert [(t["x"], t["y"]) for t in shown.traces("#curves")] == [([0, 1, 2, 3, 4], [0.25, None, 0.875, None, 0.75])]
    assert [trace["y"] for trace in shown.curves("reward/all")] == [[0, 0.5, None, 0.75]]
    assert [trace["y"] for trace in shown.curves("accuracy")] == [[20.25, 40.5]]
    assert shown.rows("#commands") == [
        ["1", "train.py", "ok", "75.0 s", "75.0%", "python jobs/train.py --note 'a b'"],
        ["2", "adapter", "reused", "0.0 s", "0.0%", "reuse_artifact adapter /old"],
        ["3", "jobs.test", "exit code 3", "25.0 s", "25.0%", "python -m jobs.test"],
    ]
    assert [trace["name"] for trace in shown.traces("#timeline")] == ["ok", "failed", "failed", "reused"]
    assert "The loss was not finite." in shown.text("#failures")
    assert [row[:4] for row in shown.rows("#experiments")] == [
        ["first", "", "rl_training", "3"],
        ["second", "reference", "rl_training", "1"],
    ]
    assert [row[2] for row in shown.rows("#run")] == ["maker/sums", "maker/products"]
    assert shown.rows("#router")[-1] == ["@small", "maker/small", "host", "1,200", "9,000", "300", "$1.50"]


def test_smoothing_and_a_log_scale_leave_gaps_as_gaps_and_no_button_uploads(report, show, tmp_path):
    shown = show(report(saved(tmp_path, "steps.json")))
    shown.page.fill("[name=smoothing]", "0.5")
    shown.page.check("[name=log]")
    assert shown.curves("reward")[0]["y"] == [0, pytest.approx(1 / 3), None, pytest.approx(4 / 7)]
    assert shown.chart("#curves").evaluate("chart => chart.layout.yaxis.type") == "log"
    buttons = shown.page.locator(".modebar-btn").evaluate_all("buttons => buttons.map(button => button.dataset.title)")
    assert [title.split()[0] for title in buttons] == ["Download", "Reset"]
    with shown.page.expect_download() as picture:
        shown.page.locator(".modebar-btn").first.click()
    assert picture.value.path().read_bytes().startswith(b"\x89PNG")


def places(value, path=()):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield (*path, key)
        yield from places(item, (*path, key))


@pytest.mark.parametrize("name", FILES)
def test_a_value_of_the_wrong_kind_anywhere_gives_a_page_or_names_the_file(name, tmp_path):
    sources = []
    for *parents, key in places(FILES[name]):
        for odd in (None, "x", -(10**400), float("nan"), [[]], {"a": {}}):
            owner = document = copy.deepcopy(FILES[name])
            for parent in parents:
                owner = owner[parent]
            owner[key] = odd
            try:
                sources.append(file_source(document, tmp_path / name, "odd"))
            except UsageError:
                assert not parents
    shared = {"Curves": curve_blocks([line for source in sources for line in source.lines], set())}
    assert render(sources, shared).html.count("<h1>odd") == len(sources) > 50


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["document", "list", "lines", "torn lines"])
def test_step_metrics_read_alike_however_they_were_saved(tmp_path, encoding, form):
    rows = FILES["steps.json"]["metrics"]
    lines = "".join(f"{json.dumps(row)}\r\n\r\n" for row in rows)
    forms = {"document": json.dumps({"metrics": rows}, indent=2), "list": json.dumps(rows), "lines": lines}
    (tmp_path / "m").write_text(forms.get(form, lines + '{"step": 5, "rew'), encoding=encoding)
    source = file_source(read_file(tmp_path / "m"), tmp_path / "m", "m")
    assert source.lines[0].series == series_of(rows)
    assert [note.text[:15] for note in source.notes] == (["Left out: 1 row"] if form == "torn lines" else [])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ('{\n"metrics": [\n{"step": 1}\n', "is not JSON.*line 4"),
        ('{"loss": 3}', "is in no format"),
        ('{"metrics": [{"loss": 3}]}', "no row with a number under `step`"),
        ('{"experiments": [], "schema_version": 2}', "newer release"),
        ('{"commands": [], "trials": [], "stages": []}', "has been changed"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_file_that_cannot_be_shown_is_named_and_the_last_report_is_kept(report, tmp_path, content, message):
    (tmp_path / "report.html").write_text("kept")
    (tmp_path / "bad.json").write_text(content)
    with pytest.raises(UsageError, match=f"bad.json .*{message}"):
        report(tmp_path / "bad.json")
    assert (tmp_path / "report.html").read_text() == "kept"


def test_the_verb_says_where_it_wrote_and_overwrites_no_data(project):
    for folder in ("a", "b"):
        project.write(f"{folder}/m.jsonl", '{"step": 1, "loss": 2}\n')
    assert project.run("report", "a/m.jsonl", "b/m.jsonl", "a/m.jsonl") == "Report: outputs/report.html\n"
    assert "<title>a/m.jsonl, b/m.jsonl ·" in (project.root / "report.html").read_text()
    assert "is not an .html file" in project.run("report", "a/m.jsonl", "--output", "b/m.jsonl", code=2)
    assert "There is no file c.json" in project.run("report", "c.json", code=2)
    assert "No sweep named 'c'" in project.run("report", "c", code=2)


def test_a_resumed_stage_has_each_step_once_and_a_missing_key_is_no_gap():
    rows = [{"step": 1, "a": 1}, {"step": 2, "a": 9}, {"step": 2, "a": 2}, {"step": 2, "a": None, "b": {"c": 5}}]
    rows += [{"step": 3}, {"step": 4, "a": 4}, {"step": 5, "a": None}, {"step": 6, "a": None}, {"step": 7, "a": 7}]
    assert series_of(rows) == {"a": ([1, 2, 4, 5, 7], [1, 2, 4, None, 7]), "b.c": ([2], [5])}


def test_thinning_keeps_the_ends_a_spike_and_a_gap(monkeypatch):
    monkeypatch.setattr(curves, "_MOST_POINTS", 100)
    values = {0: 3, 777: 50, 4000: None, 9999: 2}
    series = series_of({"step": step, "loss": values.get(step, 1)} for step in range(10_000))
    chart, note = curve_blocks([Line("a", ["a"], "train", series)], set())
    kept = dict(zip(chart.data["steps"][0], chart.data["charts"][0]["series"][0][2], strict=True))
    assert values.items() <= kept.items()
    assert len(kept) <= 103
    assert "thinned" in note.text


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_long_file_is_streamed_and_keeps_its_ends_spikes_and_gaps(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(files, "_STREAMED_FROM_BYTES", 0)
    monkeypatch.setattr(series, "_MOST_HELD", 150)
    rows = [{"step": n, "loss": {77: 50, 1500: None, 2222: -50}.get(n, n % 7)} for n in range(1, 3001)]
    (tmp_path / "m").write_text("".join(f"{json.dumps(row)}\n" for row in rows) + "{", encoding=encoding)
    document = read_file(tmp_path / "m")
    assert not isinstance(document["metrics"], list)
    source = file_source(document, tmp_path / "m", "m")
    kept = dict(zip(*source.lines[0].series["loss"], strict=True))
    assert [kept[step] for step in (1, 77, 1500, 2222, 3000)] == [1, 50, None, -50, 4]
    assert 20 < len(kept) / 3 < sum(step <= 1500 for step in kept) < len(kept) < 160
    assert source.notes[0].text.startswith("Left out: 1 row")


@pytest.mark.parametrize("text", ['{"metrics": [\nROWS\n]}', "[\nROWS\n]"])
@pytest.mark.parametrize("count", [1, 2, 50])
def test_a_document_with_a_row_on_each_line_is_not_taken_for_json_lines(tmp_path, monkeypatch, text, count):
    monkeypatch.setattr(files, "_STREAMED_FROM_BYTES", 0)
    rows = [{"step": n} for n in range(count)]
    (tmp_path / "m").write_text(text.replace("ROWS", ",\n".join(map(json.dumps, rows))))
    assert read_file(tmp_path / "m") == {"metrics": rows}
