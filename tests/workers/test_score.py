import json
import subprocess
import sys

import pytest

from tests.orchestrator.harness import REPOSITORY
from workers import score
from workers.stage.command import BadSettings, parse
from workers.stage.errors import StageError


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_on(rows, *flags, name="replies.jsonl"):
        data = rows if isinstance(rows, bytes) else "\n".join(map(json.dumps, rows)).encode()
        (tmp_path / name).write_bytes(data)
        score.run(parse(score.Settings, ["--replies", name, "--json", "--reward", *flags]))
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run_on


def verdicts(lines):
    return [(line["reward"], line["correct"]) for line in lines]


def test_each_row_gets_a_line_even_if_it_is_empty_or_cannot_be_scored(run):
    replies = [("12", "So 12."), (12, 13), ("12", ""), ("12", None), (r"2\pi", "2")]
    lines = run([{"answer": answer, "reply": reply} for answer, reply in replies], "numeric")
    assert verdicts(lines) == [(1, True), (0, False), (0, False), (0, False), (None, None)]
    assert "task.reward=math" in lines[-1]["error"]


def test_a_spreadsheets_table_is_read_with_the_rewards_args_and_a_check(run):
    table = "Reply;Answer\r\nÉté;été\r\n;été\r\n".encode("utf-16")
    assert verdicts(run(table, "exact", "--reward-args", "{ignore_case: true}", name="r.csv")) == [
        (1, True),
        (0, False),
    ]
    flags = ("--reward-args", '{"ignore_case": true}', "--check", "exact")
    assert verdicts(run(table, "exact", *flags, name="r.csv")) == [(1, False), (0, False)]


def test_a_function_gets_the_columns_the_prompt_and_the_parts_of_a_message(run, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def score(data_source, solution_str, ground_truth, prompt, tool_calls, reasoning):\n"
        "    print('noise')\n"
        "    seen = data_source, prompt, tool_calls[0]['function']['arguments'], reasoning\n"
        "    return {'score': solution_str == ground_truth, 'seen': seen == ('maps', 'Where?', {'q': 1}, 'Hm.')}\n"
    )
    row = {"data_source": "maps", "prompt": [{"role": "user", "content": "Where?"}], "reasoning": "Hm."}
    reply = {
        "role": "assistant",
        "content": "Graz",
        "tool_calls": [{"function": {"name": "f", "arguments": '{"q":1}'}}],
    }
    rows = [row | {"reply": reply, "reward_model": {"ground_truth": city}} for city in ("Graz", "Linz")]
    lines = run(rows, "[mine.py:score, exact]")
    assert verdicts(lines) == [(2, True), (0, False)]
    assert lines[0]["parts"] == {"score": 1, "score_seen": 1, "exact": 1}


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        ([{"replay": "1"}], ["exact"], "line 1: the row has no `reply`.* Did you mean replay"),
        (b'{"reply": "1"}\n{"reply": ', ["exact"], "line 2: not valid JSON"),
        (b"", ["exact"], "has no rows"),
        ([{"reply": "1"}], ["exact"], "none of 1 replies could be scored.* no answer"),
        ([{"reply": "1"}], ["maths"], "Did you mean math"),
        ([{"reply": "1"}], ["exact", "--reward-args", "{a"], "neither JSON nor YAML"),
        ([{"reply": "1"}], ["exact", "--reward-args", "{a: 1}"], "exact's argument a"),
    ],
)
def test_bad_input_is_refused_with_its_cause(run, rows, flags, message):
    with pytest.raises((StageError, BadSettings), match=message):
        run(rows, *flags)


def test_the_command_prints_a_table_and_imports_neither_torch_nor_sympy(tmp_path):
    (tmp_path / "r.csv").write_text("answer,reply\n\\frac{1}{2},0.5\n")
    command = [sys.executable, "-X", "importtime", "-m", "workers.score", "--replies", tmp_path / "r.csv"]
    done = subprocess.run([*command, "--reward", "math"], cwd=REPOSITORY, capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "1 replies: mean reward 1, 0 unscored, 1 of 1 correct"
    assert not {"torch", "sympy"} & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "Warning" not in done.stderr
