"""What `init` guesses from a data file."""

import json

import pytest
from omegaconf import OmegaConf

from workers import bootstrap, corpus
from workers.data.problem import read_split
from workers.stage.errors import StageError
from workers.suggestion.sizes import sizes_for
from workers.suggestion.sweep_file import sweep_text
from workers.suggestion.task import Kind, guess_task

LONG_REPLY = "Open the app, choose the card, and follow the steps that it shows you, number"


def saved(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def tickets(count, label="category"):
    return [{"id": n, "text": f"Where is my card number {n}?", label: f"kind_{n % 3}"} for n in range(count)]


def written(path, has_gpu=False):
    task = guess_task(path)
    return OmegaConf.create(sweep_text(task, sizes_for(task, has_gpu=has_gpu), has_gpu=has_gpu))


def chat(n):
    return [{"role": "user", "content": f"Help me with {n}"}, {"role": "assistant", "content": f"{LONG_REPLY} {n}"}]


@pytest.mark.parametrize(
    ("row", "kind", "settings"),
    [
        (lambda n: tickets(n + 1)[n], Kind.LABELS, {"prompt": "text", "answer": "category", "reward": "exact"}),
        (lambda n: {"stars": n % 5, "words": f"It was fine on day {n}"}, Kind.LABELS, {"answer": "stars"}),
        (lambda n: {"question": f"{n} + 1?", "answer": f"Add one. #### {n + 1}"}, Kind.NUMBERS, {"reward": "numeric"}),
        (lambda n: {"question": f"{n} km?", "answer": f"{n + 1},000"}, Kind.NUMBERS, {"reward": "numeric"}),
        (lambda n: {"question": f"{n} + 1/8?", "answer": f"{n},125"}, Kind.SHORT_ANSWERS, {"reward": "exact"}),
        (
            lambda n: {"messages": [chat(n)[0], {"role": "assistant", "content": "ab"[n % 2]}]},
            Kind.LABELS,
            {"prompt": None, "answer": "messages", "reward": "exact"},
        ),
        (
            lambda n: {"instruction": "Classify.", "input": f"Card {n} is late", "output": "ab"[n % 2]},
            Kind.LABELS,
            {"prompt": None, "answer": "output", "reward": "exact"},
        ),
        (
            lambda n: {"question": f"Which is {n}?", "A": n % 7, "B": f"x{n}", "answer": "AB"[n % 2]},
            Kind.LABELS,
            {"prompt": "question: {question}\nA: {A}\nB: {B}", "answer": "answer"},
        ),
        (
            lambda n: {
                "question": f"Is it {n}?",
                "options": [n, 0],
                "answer": n % 2,
                "explanation": LONG_REPLY + str(n),
            },
            Kind.LABELS,
            {"prompt": "question: {question}\noptions: {options}", "answer": "answer"},
        ),
        (
            lambda n: {"text": f"It was day {n}", "label": ("good", "bad")[n % 2], "good": 1 - n % 2, "bad": n % 2},
            Kind.LABELS,
            {"prompt": "text", "answer": "label"},
        ),
        (lambda n: {"sms": f"Call me at {n}", "spam": ("spam", "ham")[n % 2]}, Kind.LABELS, {"answer": "spam"}),
        (lambda n: {"messages": chat(n)}, Kind.REPLIES, {"reward": None, "prompt": None}),
        (lambda n: {"prompt": f"Say {n}", "chosen": f"It is {n}", "rejected": "No"}, Kind.PREFERENCES, {}),
        (
            lambda n: {"premise": f"A man owns {n} big dogs", "hypothesis": f"He has {n} pets", "label": n % 3},
            Kind.LABELS,
            {"prompt": "premise: {premise}\nhypothesis: {hypothesis}", "answer": "label"},
        ),
    ],
)
def test_the_task_is_guessed_from_the_rows(tmp_path, row, kind, settings):
    path = saved(tmp_path / "rows.jsonl", map(row, range(60)))
    sweep = written(path)
    assert guess_task(path).kind is kind
    assert {name: sweep.task.get(name) for name in settings} == settings
    assert (sweep.get("training_mode") == "preference") == (kind is Kind.PREFERENCES)


def test_a_small_file_gets_more_epochs_and_a_large_one_is_cut_only_without_a_gpu(tmp_path):
    small, large = saved(tmp_path / "small.jsonl", tickets(100)), saved(tmp_path / "large.jsonl", tickets(20_000))
    task = guess_task(large)
    on_a_cpu, on_a_gpu = sizes_for(task, has_gpu=False), sizes_for(task, has_gpu=True)
    assert written(small).sft.epochs == 8
    assert (on_a_cpu.epochs, on_a_cpu.trials, on_a_gpu.sft_rows, on_a_gpu.trials) == (1, 1, None, 3)
    assert 5000 < on_a_cpu.sft_rows < 19_000


def test_a_test_file_beside_it_is_used_only_if_it_has_answers(tmp_path):
    train = saved(tmp_path / "train.jsonl", tickets(40))
    saved(tmp_path / "dev.jsonl", tickets(8))
    saved(tmp_path / "test.jsonl", [{"text": "Where is it?"}])
    assert (written(train).task.validation, written(train).task.get("test")) == (str(tmp_path / "dev.jsonl"), None)
    saved(tmp_path / "test.jsonl", [{"text": "Where is it?", "category": -1}])
    assert "test" not in guess_task(train).held_out


@pytest.mark.parametrize(
    ("column", "marks", "wanted"),
    [
        ("split", ["train", "Train", "dev", "test"], {"sft": {0, 1}, "validation": {2}, "test": {3}}),
        ("Set", ["train", "unlabelled", "train", "TEST"], {"sft": {0, 2}, "validation": {0, 2}, "test": {3}}),
        ("split", [None, None, None, "test"], {"sft": {0, 1, 2}, "validation": {0, 1, 2}, "test": {3}}),
    ],
)
def test_a_column_of_splits_keeps_its_held_out_rows_out_of_training(tmp_path, monkeypatch, column, marks, wanted):
    monkeypatch.setattr("workers.suggestion.task.MOST_ROWS", 60)  # The test rows come after these.
    path = saved(tmp_path / "rows.jsonl", (row | {column: marks[row["id"] // 40]} for row in tickets(160)))
    task = OmegaConf.to_container(written(path).task)
    sources = {split: [task[split]] for split in ("train", "validation", "test") if split in task}
    bootstrap.run(
        bootstrap.Settings(**sources, prompt=task["prompt"], answer=task["answer"], output_dir=tmp_path / "a")
    )
    corpus.run(corpus.Settings(data=tmp_path / "a", output_dir=tmp_path / "b"))
    found = {split: {row.info["id"] // 40 for row in read_split(tmp_path / "b", split)} for split in wanted}
    assert found == wanted
    assert f"The column {column.lower()} gives the splits." in " ".join(guess_task(path).notes)


def test_plain_text_may_have_a_column_of_splits_and_rows_that_are_all_one_split_have_none(tmp_path):
    notes = ({"text": f"A note on day {n}", "split": ("train", "test")[n % 2]} for n in range(20))
    task = guess_task(saved(tmp_path / "notes.jsonl", notes))
    assert (task.kind, len(task.problems), list(task.held_out)) == (Kind.TEXT, 10, ["test"])
    task = guess_task(saved(tmp_path / "rows.jsonl", (row | {"split": "test"} for row in tickets(20))))
    assert (len(task.problems), task.held_out) == (20, {})
    assert "The column split decides nothing" in " ".join(task.notes)


def test_a_table_with_no_header_is_refused(tmp_path):
    path = tmp_path / "rows.tsv"
    path.write_text("".join(f"{('ham', 'spam')[n % 2]}\tCall me at {n} today\n" for n in range(20)))
    with pytest.raises(StageError, match="Add a row of names"):
        guess_task(path)


@pytest.mark.parametrize("name", ["no", "1e3", "${oc.env:HOME}", "a: b # c"])
def test_a_columns_name_stays_text(tmp_path, name):
    assert written(saved(tmp_path / "rows.jsonl", tickets(30, name))).task.answer == name


def test_rows_with_nothing_to_learn_are_refused(tmp_path):
    with pytest.raises(StageError, match="no replies or answers to learn from"):
        guess_task(saved(tmp_path / "rows.jsonl", [{"prompt": f"Question {n}"} for n in range(9)]))
