"""The bootstrap and corpus stages together, from files to splits."""

import itertools
import json
import subprocess
import sys
from collections import Counter

import pytest

from workers import bootstrap, corpus
from workers.data.problem import read_split
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings
from workers.stage.command import BadSettings, parse
from workers.stage.errors import StageError
from workers.stage.files import read_result


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    numbers = itertools.count()

    def build(sources, **settings):
        folder = tmp_path / f"run{next(numbers)}"
        bootstrap.run(bootstrap.Settings(output_dir=folder / "raw", **sources))
        corpus.run(corpus.Settings(data=folder / "raw", output_dir=folder, **settings))
        return folder

    return build


@pytest.fixture
def table(tmp_path):
    def table(name, rows):
        (tmp_path / name).write_text("prompt,answer\n" + "".join(f"{prompt},{answer}\n" for prompt, answer in rows))
        return name

    return table


def numbered(word, count):
    return [(f"{word} {number}", word) for number in range(count)]


def prompts(folder, split):
    return [problem.messages[-1]["content"] for problem in read_split(folder, split)]


def test_duplicates_and_test_prompts_leave_the_training_rows_and_are_counted(build, table):
    train = table("train.csv", [*numbered("a", 20), ("a 3", "a"), ("SECRET  question", "other"), ("", "a")])
    folder = build({"train": [train], "test": [table("test.csv", [("secret question", "b")])]})
    report = read_result(folder)
    assert report["dropped"] == {"empty_prompt": 1, "duplicate": 1, "matches_test": 1}
    assert report["dropped_at"]["matches_test"] == ["train.csv, line 23"]
    assert (report["rows_read"], report["rows_kept"], report["carved"]) == (24, 21, ["validation"])
    assert sorted(prompts(folder, "sft") + prompts(folder, "validation")) == sorted(p for p, _ in numbered("a", 20))


@pytest.mark.parametrize(
    ("sizes", "wanted"),
    [({}, (10, 10)), ({"sft_rows": 4}, (4, 16)), ({"sft_rows": 99}, (10, 10)), ({"rl_rows": 3}, (17, 3))],
)
def test_a_disjoint_corpus_shares_its_rows_out_between_sft_and_rl(build, table, sizes, wanted):
    given = {split: [table(f"{split}.csv", numbered(split, 20))] for split in ("train", "validation", "test")}
    folder = build(given, disjoint=True, **sizes)
    sft, rl = prompts(folder, "sft"), prompts(folder, "rl")
    assert ((len(sft), len(rl)), len({*sft, *rl})) == (wanted, 20)


def test_a_disjoint_corpus_keeps_a_prompt_with_two_answers_on_one_side(build, table):
    given = {split: [table(f"{split}.csv", numbered(split, 2))] for split in ("validation", "test")}
    train = table("train.csv", [(f"q {number}", answer) for number in range(5) for answer in "ab"])
    folder = build(given | {"train": [train]}, disjoint=True, sft_rows=3)
    assert not {*prompts(folder, "sft")} & {*prompts(folder, "rl")}
    assert read_result(folder)["dropped"] == {"matches_sft": 1}


def test_a_disjoint_corpus_sets_rows_aside_for_sft_that_have_no_demonstration_yet(build, tmp_path):
    (tmp_path / "train.jsonl").write_text("".join(f'{{"prompt": "q {number}"}}\n' for number in range(20)))
    assert read_result(build({"train": ["train.jsonl"]}, disjoint=True, sft_rows=5))["splits"]["sft"] == 5


def test_notes_leave_the_demonstration_and_nothing_else(build, table):
    rows = [(f"q <<{number}>>", "4/2 = <<4/2=2>>2 and <<2+1=3>>3 #### 3") for number in range(20)]
    train = table("train.csv", [*rows, ("only a note", "<<#### 1>>")])
    folder = build({"train": [train], "answer_pattern": "#### (.+)", "demonstration_remove": "<<[^<>]*>>"})
    problem = read_split(folder, "sft")[0]
    assert (problem.demonstration[0]["content"], problem.answer) == ("4/2 = 2 and 3 #### 3", "3")
    assert "<<" in problem.messages[0]["content"]
    kept = [row for split in ("rl", "validation", "test") for row in read_split(folder, split)]
    assert [(row.answer, row.demonstration) for row in kept if row.answer != "3"] == [("1>>", [])]
    assert read_result(folder)["dropped"] == {}


@pytest.mark.parametrize("system", [None, "Be brief."])
def test_a_system_message_on_one_side_does_not_hide_a_test_prompt(build, tmp_path, system):
    others = "".join(f"Story {number},Who?,a\n" for number in range(9))
    (tmp_path / "train.csv").write_text(f"system,prompt,answer\nHelp.,one,a\n,two,a\n{others}")
    (tmp_path / "test.csv").write_text("system,prompt,answer\n,one,a\nHelp.,two,a\nAnother story,Who?,a\n")
    folder = build({"train": ["train.csv"], "test": ["test.csv"]}, system=system)
    assert read_result(folder)["dropped"] == {"matches_test": 2}
    assert prompts(folder, "rl") == ["Who?"] * 8


def test_a_carved_prompt_is_not_trained_on_under_a_system_message(build, tmp_path):
    rows = "".join(f"{system},q {number},a\n" for number in range(50) for system in ("", "Help."))
    (tmp_path / "train.csv").write_text(f"system,prompt,answer\n{rows}")
    folder = build({"train": ["train.csv"]})
    assert not {*prompts(folder, "rl")} & {*prompts(folder, "test"), *prompts(folder, "validation")}


def test_carved_splits_share_no_prompt_even_when_a_prompt_has_two_answers(build, table):
    rows = [(f"q {number}", answer) for number in range(100) for answer in "xyz"]
    folder = build({"train": [table("train.csv", rows)]}, test_rows=10)
    train, validation, test = ({*prompts(folder, split)} for split in ("rl", "validation", "test"))
    assert len(train) + len(validation) + len(test) == len(train | validation | test) == 100
    assert read_result(folder)["conflicting_prompts"] == 99  # the cut to 10 test rows leaves one prompt one answer


def test_splits_follow_the_seed_and_not_the_order_of_rows(build, table):
    forward, backward = table("a.csv", numbered("a", 100)), table("b.csv", numbered("a", 100)[::-1])
    first, second, other = (
        build({"train": [forward]}),
        build({"train": [backward]}),
        build({"train": [forward]}, seed=1),
    )
    for split in ("sft", "rl", "validation", "test"):
        assert read_split(first, split) == read_split(second, split) != read_split(other, split)


def test_a_size_caps_each_split_and_rl_gets_the_rows_that_sft_did_not(build, table):
    folder = build({"train": [table("a.csv", numbered("a", 2000))]}, size="small", rl_rows=500)
    report = read_result(folder)
    assert report["splits"] == {"sft": 128, "rl": 500, "validation": 64, "test": 128}
    assert report["dropped"] == {"beyond_size": 2000 - 820}
    assert not {*prompts(folder, "sft")} & {*prompts(folder, "rl")}


def test_sources_are_mixed_by_weight(build, table):
    mix = [{"path": table("a.csv", numbered("a", 300)), "weight": 3}, {"path": table("b.csv", numbered("b", 300))}]
    held = {"validation": [table("v.csv", numbered("v", 2))], "test": [table("t.csv", numbered("t", 2))]}
    folder = build({"train": mix, **held}, sft_rows=40)
    assert Counter(problem.answer for problem in read_split(folder, "sft")) == {"a": 30, "b": 10}
    assert Counter(problem.answer for problem in read_split(folder, "rl")) == {"a": 300, "b": 100}
    assert read_result(folder)["sources"][1]["dropped"] == {"beyond_weight": 200}


def test_files_and_generators_mix_and_keep_their_own_system_messages(build, table):
    folder = build({"train": [table("a.csv", numbered("a", 20)), {"generator": "support", "rows": 20}]}, system="Hi.")
    openings = {(p.answer == "a", p.messages[0]["content"] == "Hi.") for p in read_split(folder, "rl")}
    assert openings == {(True, True), (False, False)}


def test_a_named_split_is_written_and_held_out(build, table):
    folder = build({"train": [table("a.csv", numbered("a", 30))], "splits": {"hard": table("h.csv", numbered("a", 5))}})
    assert sorted(prompts(folder, "hard")) == [f"a {number}" for number in range(5)]
    assert not {*prompts(folder, "hard")} & {*prompts(folder, "rl")}


def test_one_file_for_training_and_test_is_refused(build, table):
    name = table("a.csv", numbered("a", 30))
    with pytest.raises(StageError, match="no rows are left for training"):
        build({"train": [name], "test": [name]})


def test_a_file_with_no_usable_row_is_refused_with_the_reason(build, table):
    with pytest.raises(StageError, match=r"a\.csv has no usable rows\s+1 left out as empty_answer"):
        build({"train": [table("a.csv", [("a", "")])]})


@pytest.mark.parametrize(("generator", "reward"), [("arithmetic", "numeric"), ("rewriting", "rewrite_check")])
def test_a_rehearsal_reads_no_source_and_its_demonstrations_are_correct(build, generator, reward):
    folder = build({"train": [{"hub": "acme/sums"}], "rehearsal": generator})
    env = load_env(EnvSettings(reward=reward))
    for split in ("sft", "validation", "test"):
        assert {env.step(p, p.messages + p.demonstration).correct for p in read_split(folder, split)} == {True}


def test_reasoning_gym_tasks_are_scored_by_their_own_verifiers(build):
    pytest.importorskip("reasoning_gym")
    source = {"reasoning_gym": "chain_sum", "rows": 30, "args": {"min_terms": 4}}
    folder = build({"train": [source, {"reasoning_gym": "countdown", "rows": 5}], "test": [source]})
    assert read_result(folder)["dropped"] == {}
    env = load_env(EnvSettings(reward="reasoning_gym"))
    for problem in read_split(folder, "rl"):
        replies = (problem.answer, f"So: <answer>{problem.answer}</answer>", "no idea")
        verdicts = [env.step(problem, [{"role": "assistant", "content": reply}]).correct for reply in replies]
        assert verdicts == [True, True, False]


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "task.train=train.csv"),
        (["--train", "trian.csv"], "names no data file. Did you mean train.csv"),
        (["--train", '{"generator": "suport"}'], "Did you mean support"),
        (["--train", '{"path": "train.csv", "hub": "a/b"}'], "exactly one of"),
        (["--train", '{"path": "train.csv", "revision": "v1"}'], "belongs to a hub source"),
        (["--train", '{"path": "train.csv", "weight": 0}'], "greater than 0"),
        (["--train", '{"path": "train.csv", "encoding": "ansi-ish"}'], "not a text encoding"),
        (["--train", "train.csv", "--splits", '{"sft": "train.csv"}'], "cannot name a split"),
        (["--train", "train.csv", "--answer-pattern", "("], "not a regular expression"),
    ],
)
def test_bad_sources_are_found_before_anything_runs(build, table, argv, message):
    table("train.csv", [])
    with pytest.raises(BadSettings, match=message):
        parse(bootstrap.Settings, ["--output-dir", "out", *argv])


def test_a_file_that_another_stage_will_write_need_not_exist_yet():
    settings = parse(bootstrap.Settings, ["--output-dir", "out", "--train", "${out:prepare}/rows.csv"])
    assert settings.train[0].path == "${out:prepare}/rows.csv"


def test_checking_the_settings_imports_nothing_heavy():
    code = "import json, sys, workers.bootstrap, workers.corpus, workers.envs.load; print(json.dumps([*sys.modules]))"
    loaded = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    assert not {"torch", "datasets", "pyarrow", "numpy", "huggingface_hub", "reasoning_gym"} & {*loaded}


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path.name


def test_rows_that_differ_only_in_tools_calls_marks_or_rejected_replies_are_all_kept(build, table, tmp_path):
    ask, reply = {"role": "user", "content": "Go"}, {"role": "assistant", "content": "Done"}
    calls = [reply | {"tool_calls": [{"name": "walk", "arguments": {"steps": steps}}]} for steps in (1, 2)]
    rows = [
        *({"messages": [ask, reply], "tools": [{"name": name}]} for name in ("walk", "run")),
        *({"messages": [ask, call]} for call in calls),
        *({"messages": [ask, call, ask, reply], "answer": "Done"} for call in calls),
        *({"messages": [ask, reply, ask, reply | {"weight": weight}]} for weight in (0, 1)),
        *({"prompt": "Go", "chosen": "Done", "rejected": text} for text in ("No", "Later")),
    ]
    given = {split: [table(f"{split}.csv", numbered(split, 2))] for split in ("validation", "test")}
    folder = build(given | {"train": [jsonl(tmp_path / "train.jsonl", rows + rows[:1])]})
    assert read_result(folder)["dropped"] == {"duplicate": 1}
    assert sorted(turn["content"] for row in read_split(folder, "sft") for turn in row.rejected) == ["Later", "No"]
    assert "rejected" not in (folder / "test.jsonl").read_text()


@pytest.mark.parametrize("disjoint", [False, True])
@pytest.mark.parametrize("prompted", [0, 8])
def test_plain_text_is_deduplicated_and_split_and_never_goes_to_rl(build, table, tmp_path, disjoint, prompted):
    train = [jsonl(tmp_path / "train.jsonl", [{"text": f"Page {number}"} for number in (0, *range(21))])]
    train += [table("train.csv", numbered("a", prompted))] * bool(prompted)
    test = [jsonl(tmp_path / "test.jsonl", [{"text": "PAGE  20"}])]
    folder = build({"train": train, "test": test}, system="Be brief.", disjoint=disjoint)
    assert read_result(folder)["dropped"] == {"duplicate": 1, "matches_test": 1}
    assert sum(not row.messages for split in ("sft", "validation") for row in read_split(folder, split)) == 20
    assert {bool(row.messages) for row in read_split(folder, "rl")} == ({True} if prompted else set())


def test_a_guessed_layout_says_what_it_took_and_what_it_left(build, tmp_path, capsys):
    row = {"Setting": "Three gulls sit on a wall and one leaves.", "Answer": 2, "id": 7, "note": ""}
    folder = build({"train": [jsonl(tmp_path / "a.jsonl", [{"Question": f"Left {n}?"} | row for n in range(9)])]})
    said, result = capsys.readouterr().out, read_result(folder / "raw")
    assert "9 rows with prompt: Question; answer: Answer; demonstration: Answer" in said
    assert "Setting (long text), id\n" in said
    taken = {"prompt": "Question", "answer": "Answer", "demonstration": "Answer"}
    assert result["sources"][0]["layouts"] == [{"rows": 9, "columns": taken}]
    assert result["sources"][0]["unused_columns"] == ["Setting", "id"]
    assert "never sees the text in Setting" in result["alerts"][0]
