"""The corpus of a task whose problems come from an environment."""

import json

import pytest
from pydantic import ValidationError

from workers import bootstrap, corpus
from workers.chat.offering import runs_tools
from workers.data.problem import Problem, read_split
from workers.envs.verifiers.settings import VerifiersOptions
from workers.stage.errors import StageError
from workers.stage.files import result_if_any

VERIFIERS = {"verifiers": "me/game"}


@pytest.fixture
def splits_of(tmp_path):
    def build(**settings):
        data, folder = tmp_path / "data", tmp_path / "corpus"
        bootstrap.run(bootstrap.Settings(output_dir=data, **settings))
        corpus.run(corpus.Settings(data=data, output_dir=folder))
        return {name: read_split(folder, name) for name in result_if_any(folder)["splits"]}

    return build


@pytest.fixture
def write(tmp_path):
    def saved(name, rows):
        (tmp_path / name).write_text(rows if isinstance(rows, str) else "\n".join(map(json.dumps, rows)))
        return [str(tmp_path / name)]

    return saved


def user(text):
    return [{"role": "user", "content": text}]


def demonstration(text):
    return {"messages": [*user(text), {"role": "assistant", "content": "red"}]}


def played(splits):
    return [row for name in ("rl", "validation", "test") for row in splits[name]]


def test_seeds_are_disjoint_and_demonstrations_serve_sft_alone(splits_of, write):
    hard = {"hard": {"seeds": 3, "reset": {"rooms": 5}}}
    splits = splits_of(openenv=True, train=write("shown.jsonl", map(demonstration, "ab")), splits=hard)
    sizes = {name: len(rows) for name, rows in splits.items()}
    assert sizes == {"sft": 2, "rl": 4096, "validation": 256, "test": 512, "hard": 3}
    assert len({row.info["reset"]["seed"] for row in played(splits)}) == 4096 + 256 + 512
    assert {row.info["reset"]["rooms"] for row in splits["hard"]} == {5}


def test_a_demonstrations_tools_are_an_agents_and_an_alert_says_that_nothing_is_added(splits_of, write, tmp_path):
    tools = [{"type": "function", "function": {"name": "move"}}]
    rows = [demonstration("a") | {"tools": tools}, demonstration("b")]
    shown = splits_of(openenv=True, train=write("shown.jsonl", rows))["sft"]
    assert {row.messages[0]["content"]: runs_tools(row.messages) for row in shown} == {"a": True, "b": False}
    assert "are trained as written" in result_if_any(tmp_path / "data")["alerts"][0]


@pytest.mark.parametrize("prompt", ["", "Play."])
def test_rows_with_a_seed_or_arguments_are_the_problems_even_if_they_share_a_prompt(splits_of, write, prompt):
    lines = [f"{seed}.0;;{prompt}" for seed in (*range(19), 7)] + [f';"{{""level"": 2}}";{prompt}']
    table = write("rows.csv", "\n".join([f"Seed;reset;{'prompt' if prompt else 'note'}", *lines]))
    splits = splits_of(openenv=True, train=table + write("shown.jsonl", map(demonstration, "abcdefghijklmnop")))
    assert {name: len(rows) for name, rows in splits.items()} == {"sft": 16, "rl": 16, "test": 2, "validation": 2}
    *plain, level = sorted((row.info["reset"] for row in played(splits)), key=lambda reset: reset["seed"])
    assert (plain, sorted(level)) == ([{"seed": seed} for seed in range(19)], ["level", "seed"])


@pytest.mark.parametrize(
    ("split", "row", "words"),
    [
        ("train", {"seed": "x"}, "line 1: the seed is 'x'"),
        ("train", {"reset": "hard"}, "not an object"),
        ("train", {"prompt": "Play."}, "no column seed or reset"),
        ("test", demonstration("a"), "no column seed or reset"),
    ],
)
def test_a_row_that_is_of_no_use_is_refused(splits_of, write, split, row, words):
    with pytest.raises(StageError, match=words):
        splits_of(openenv=True, **{split: write("rows.jsonl", [row])})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"train": [{"seeds": 4}]}, "seeds are for an OpenEnv server"),
        ({"train": [VERIFIERS]}, "needs 'task.environment"),
        ({"openenv": True, "prompt": "text"}, "set task.system"),
        ({"verifiers": VERIFIERS, "test": [VERIFIERS | {"arg": {}}]}, "verifiers me/game: arg"),
        ({"verifiers": VERIFIERS, "test": [{"verifiers": "me/other"}]}, "plays only the tasks of me/game"),
    ],
)
def test_sources_that_do_not_suit_the_environment_are_refused_at_once(tmp_path, settings, words):
    with pytest.raises(ValidationError, match=words):
        bootstrap.Settings(output_dir=tmp_path, **settings)


def test_verifiers_tasks_are_carved_and_kept_apart_from_a_named_split(splits_of, write, monkeypatch):
    def tasks(options):
        assert (options.python, options.args["level"]) == ("python3", 2)
        return [Problem(str(n), user(f"question {n}")) for n in range(1 if "split" in options.args else 41)]

    monkeypatch.setattr(VerifiersOptions, "problems", tasks)
    shown = write("shown.jsonl", map(demonstration, ("another", "question 0")))
    task = VERIFIERS | {"python": "python3", "args": {"level": 2}}
    splits = splits_of(verifiers=task, train=shown, splits={"other": VERIFIERS | {"args": {"split": "test"}}})
    sizes = {name: len(rows) for name, rows in splits.items()}
    assert sizes == {"sft": 1, "rl": 32, "validation": 4, "test": 4, "other": 1}
    assert len({row.id for row in played(splits)}) == 40
    assert not any(row.demonstration for row in played(splits))
