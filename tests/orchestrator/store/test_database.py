import json
import re
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from click.testing import CliRunner
from sqlite_utils.cli import cli as sqlite_utils

from orchestrator.errors import UsageError
from orchestrator.store.database import VIEWS, ensure_database, index_sweep
from orchestrator.store.layout import Root
from orchestrator.store.metrics import metrics_rows
from tests.orchestrator.harness import REPOSITORY

DOCS = (REPOSITORY / "docs/reference/storage.md").read_text()


def query(root, sql):
    with closing(sqlite3.connect(root.database)) as database, database:
        return database.execute(sql).fetchall()


def test_the_documented_queries_give_the_right_answers(used):
    answers = []
    for command in re.findall(r"^\$ sqlite-utils (.*)", DOCS.replace("\\\n", ""), re.MULTILINE):
        outcome = CliRunner().invoke(sqlite_utils, [w for w in shlex.split(command) if w not in ("--table", "--csv")])
        assert outcome.exit_code == 0, outcome.output
        answers.append(json.loads(outcome.output))
    best, failures, curve, hours = answers
    assert [(row["sweep"], row["lr"], row["metric"]) for row in best] == [
        ("deep", 2, 22),
        ("wide", 2, 22),
        ("wide", 2, 20),
    ]
    assert sorted((row["sweep"], row["stage"], row["reason"]) for row in failures) == [
        ("deep", "train", "exit"),
        ("wide", "train", "exit"),
    ]
    assert [(row["step"], row["value"]) for row in curve if row["sweep"] == "deep"] == [(1, 9), (2, 2)]
    assert len(curve) == 10
    seconds = sum(row["elapsed_seconds"] for row in used.status("wide")["commands"] if row["stage"] == "train")
    assert {(r["sweep"], r["stage"]): r["gpu_hours"] for r in hours}["wide", "train"] == pytest.approx(seconds / 7200)


@pytest.mark.parametrize("view", VIEWS)
def test_every_column_of_a_view_is_documented(original, view):
    line = next(line for line in DOCS.splitlines() if line.startswith(f"| `{view}`"))
    columns = query(Root(original.root), f"select name from pragma_table_info('{view}')")
    assert columns
    assert [name for (name,) in columns if f"`{name}`" not in line] == []


def test_metrics_follow_their_file_without_nulls_or_repeated_steps(used):
    manifest, sql = (
        used.status("deep"),
        "select step, name, value from trial_metrics where sweep = 'deep' order by 1, 2",
    )
    index_sweep(used.root, manifest)
    assert query(used.root, sql) == [(1, "loss", 9), (2, "eval.reward", 0.5), (2, "loss", 2)]
    with (used.train("deep", lr=2) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "loss": 8}\n{"step": 2.5, "loss": NaN, "it\'s \\"odd\\"": 1}\n{"step": 3, "lo')
    index_sweep(used.root, manifest)
    assert query(used.root, sql) == [(1, "loss", 8), (2, "eval.reward", 0.5), (2, "loss", 2), (2.5, 'it\'s "odd"', 1)]


def test_only_whole_rows_with_a_step_are_metrics(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_bytes(
        b'\xef\xbb\xbf{"step": 0}\r\n\r\n[1]\n{"loss": 1}\n{"step": true}\n\xff\n{"step": 1, "x": 1e999}\n{"s'
    )
    assert list(metrics_rows(path)) == [{"step": 0}, {"step": 1, "x": None}]
    assert list(metrics_rows(tmp_path / "missing")) == []


def test_huge_numbers_and_broken_characters_are_indexed(used):
    manifest = used.status("deep")
    manifest["trials"][0]["metric"] = 10**20
    manifest["stages"][0].update(result={"sample": "cut \ud83d"}, error_message="\udcff")
    with (used.train("deep", lr=2) / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"step": 3, "\ud83d": 1, "flops": 10**20}) + "\n" + json.dumps({"step": 10**400}))
    index_sweep(used.root, manifest)
    assert query(used.root, "select max(metric) from trial_results") == [(1e20,)]
    sql = "select name, value from trial_metrics where sweep = 'deep' and step > 2 order by 1"
    assert query(used.root, sql) == [("?", 1), ("flops", 1e20)]


@pytest.mark.parametrize("damage", ["alter table stages drop column cost_usd", "drop view trial_metrics"])
def test_an_incomplete_database_is_rebuilt_even_beside_a_damaged_sweep(used, damage):
    query(used.root, damage)
    used.root.sweep("wide").segment(1).header.write_text("{")
    ensure_database(used.root)
    assert query(used.root, "select distinct sweep from trial_metrics") == [("deep",)]
    assert query(used.root, "select sum(cost_usd) from stages") == [(1.25,)]


def test_a_database_of_an_older_layout_is_rebuilt_and_keeps_the_users_own_tables(tmp_path):
    shutil.copytree(Path(__file__).parent / "format_1/outputs", tmp_path / "outputs", symlinks=True)
    root = Root.at(tmp_path / "outputs")
    assert query(root, "select name from sqlite_master where name = 'trial_results'") == []
    query(root, "create table notes as select 'mine' as text")
    query(root, "create view losers as select id from trials where rank > 1")
    ensure_database(root)
    assert query(root, "select trial, metric from trial_results order by rank") == [("lr-0.2", 0.2), ("lr-0.1", 0.1)]
    assert query(root, "select * from notes, losers") == [("mine", "lr-0.1")]
    assert query(root, "pragma user_version") == [(1,)]
    query(root, "pragma user_version = 2")
    with pytest.raises(UsageError, match="newer release"):
        ensure_database(root)
