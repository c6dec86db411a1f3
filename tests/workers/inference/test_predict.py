"""`workers.predict` with real miniature models. test_files.py has the formats."""

import csv
import fcntl
import json
import shutil
import sys

import pytest

from tests.hub_stand_in import COMMIT
from tests.orchestrator.harness import REPOSITORY
from tests.workers.inference.trial import PROMPT, SYSTEM, TEMPLATE_KWARGS, TEST_ROWS, TOOLS, command
from workers.data.records import UnusableRow
from workers.inference.prompting import read_prompting
from workers.inference.questions import as_row, question_of
from workers.inference.replier import Replier
from workers.models.tokenizer import load_renderer
from workers.publishing.privacy import Scrubber
from workers.publishing.promotion import _files_to_upload
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl

pytestmark = pytest.mark.slow
TEXTS = [line.partition(",")[0] for line in TEST_ROWS.splitlines()[1:]]


@pytest.fixture
def predict(tmp_path):
    def run(model, *words, texts=TEXTS):
        (tmp_path / "new.csv").write_text("\n".join(["text", *texts, ""]))
        files = ["--input", tmp_path / "new.csv", "--output", tmp_path / "out.jsonl"]
        command("predict", "--model", model, *files, "--device", "cpu", *words)
        return list(read_jsonl(tmp_path / "out.jsonl"))

    return run


def evaluated(best):
    rows = read_jsonl(best.parent / "evaluate/predictions/test.jsonl")
    return {row["conversation"][1]["content"]: row["conversation"][-1]["content"] for row in rows}


def test_a_column_that_training_read_is_required_however_it_is_spelt(best):
    prompting = read_prompting(best)
    assert prompting.fields == ["text"]
    odd = prompting.model_copy(update={"prompts": ["{text}: {body (raw)} in \\boxed{x+1}"], "fields": ["body (raw)"]})
    assert question_of({"text": "a", "Body (raw)": "b"}, odd).messages[-1]["content"] == "a: b in \\boxed{x+1}"
    assert as_row("a", odd) is None
    with pytest.raises(UnusableRow, match=r"body \(raw\)"):
        question_of({"text": "a", "body": "b"}, odd)


@pytest.mark.parametrize(
    ("options", "inside", "words"),
    [
        ({"merges": True}, "", []),
        ({"merges": True}, "adapter", []),
        ({"merges": True}, "model", []),
        ({"tuning": "full", "tools": TOOLS}, "", []),
        ({"tuning": "full", "tools": TOOLS}, "", ["--tools", TOOLS]),
    ],
)
def test_the_token_ids_the_limit_and_the_replies_are_the_evaluations(trained, options, inside, words, predict, asked):
    best, by_evaluation = trained(**options)
    asked.clear()
    rows = predict(best / inside, *words)
    assert sorted(asked) == sorted(request for request in by_evaluation if request in asked)
    assert len(set(asked)) == len(TEXTS)
    assert [row["text"] for row in rows] == TEXTS
    assert {PROMPT.format(**row): row["reply"] for row in rows} == evaluated(best)
    shown = load_renderer(best.parent / "base", None).tokenizer.decode(asked[0][0])
    assert (SYSTEM in shown, "Say: " in shown, shown[-1], "Of both" in shown) == (True, True, "~", "tools" in options)


def test_a_bare_adapter_says_what_it_assumes_and_flags_prompt_it_as_training_did(trained, predict, asked, capsys):
    best, by_evaluation = trained(merges=True)
    adapter = best.parent / "sft/adapter"
    predict(adapter, "--max-tokens", 3)
    said = capsys.readouterr().out
    assert all(words in said for words in ("no record of how it was prompted", "--system", "the only column, text"))
    assert set(asked[-len(TEXTS) :]).isdisjoint(by_evaluation)
    flags = ["--prompt", PROMPT, "--system", SYSTEM, "--chat-template-kwargs", json.dumps(TEMPLATE_KWARGS)]
    predict(adapter, *flags, "--max-tokens", 3)
    assert set(asked[-len(TEXTS) :]) <= set(by_evaluation)
    assert "no record" not in capsys.readouterr().out


def test_what_the_first_release_stored_is_prompted_from_its_root_or_says_what_to_pass(predict, asked, tmp_path, capsys):
    root = shutil.copytree(REPOSITORY / "tests/released/rehearsal/outputs", tmp_path / "outputs", symlinks=True)
    [row, *_] = read_jsonl(next(root.glob("stages/evaluate-*/predictions/test.jsonl")))
    *opening, reply = row["conversation"]
    wanted = tuple(load_renderer(next(root.glob("stages/fetch-*/model")), None).prompt(opening))
    text, best = json.dumps(opening[-1]["content"]), root / "sweeps/qwen_sizes/best"
    for model in (best, next(root.glob("stages/rl-*"))):
        [found] = predict(model, "--prompt", "text", texts=[text])
        assert (asked[-1], found["reply"]) == ((wanted, 16), reply["content"])
    said = capsys.readouterr().out
    assert "no record" not in said
    assert "this is a rehearsal's miniature" in said

    predict(shutil.copytree(best, tmp_path / "far/away/from/any/root/of/ours"), "--max-tokens", 1, texts=[text])
    said = capsys.readouterr().out
    assert all(words in said for words in ("(--system)", "README.md shows what training used", "the merged model"))


@pytest.fixture
def stopped(best, predict, asked, monkeypatch, tmp_path):
    """A run that saved two of its four replies, and was killed while it saved the next two."""
    replies = Replier.replies
    with monkeypatch.context() as patch:
        patch.setattr(Replier, "replies", lambda *given: replies(*given) if len(asked) < 2 else sys.exit(137))
        asked.clear()
        with pytest.raises(SystemExit):
            predict(best, "--sample-batch-size", 2)
    with next(tmp_path.glob(".out.unfinished/.journal-*")).open("a") as journal:
        journal.write('{"torn": [{"status": "o')
    assert not (tmp_path / "out.jsonl").exists()
    asked.clear()


def test_a_stopped_run_goes_on_where_it_was(stopped, best, predict, asked, tmp_path):
    assert {PROMPT.format(**row): row["reply"] for row in predict(best)} == evaluated(best)
    assert len(asked) == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["new.csv", "out.jsonl"]


@pytest.mark.parametrize("change", ["weights", "input", "--system=Other", "--max-tokens=2", "--temperature=1"])
def test_a_stopped_runs_replies_serve_no_other_model_input_or_settings(stopped, change, best, predict, asked, tmp_path):
    if change == "weights":
        best = shutil.copytree(best, tmp_path / "best")
        weights = best / "adapter/adapter_model.safetensors"
        weights.write_bytes(weights.read_bytes()[:-4] + b"\1\0\0\0")
    predict(best, *[change] * change.startswith("--"), texts=[*TEXTS[:3], "other"] if change == "input" else TEXTS)
    assert len(asked) == len(TEXTS)


def test_two_runs_never_share_an_output(stopped, best, predict, tmp_path):
    with (tmp_path / ".out.unfinished/lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(StageError, match="another run is writing"):
            predict(best)


def test_a_row_that_gets_no_reply_keeps_its_place_and_equal_rows_are_asked_once(best, asked, tmp_path, capsys):
    (tmp_path / "new.csv").write_text(f"ID,Text\n007,y a\n2,\n3,{'long ' * 300}\n4,y a\n")
    asked.clear()
    command("predict", "--model", best, "--input", tmp_path / "new.csv", "--output", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open(newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["ID", "Text", "reply", "reply_status"]
    assert [row[0] for row in rows] == ["007", "2", "3", "4"]
    assert [row[2:] for row in rows[1:]] == [["", "empty"], ["", "too_long"], rows[0][2:]]
    assert len(asked) == 1
    assert "raise --max-length (first at" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("content", "output", "words"),
    [
        ("text\na\n", "new.csv", "is also the input"),
        ("text,Reply\na,b\n", "out.csv", "has a column Reply already"),
        ("body,id\na,b\n", "out.csv", "has the columns body, id. Give the file the column text"),
        ("text\n", "out.csv", "has no rows"),
        ("text,id\na,1\nb,c,2\n", "out.csv", "line 3: the row has 3 cell"),
    ],
)
def test_a_file_that_cannot_be_labelled_is_refused_and_nothing_is_written(best, content, output, words, tmp_path):
    (tmp_path / "new.csv").write_text(content)
    with pytest.raises(StageError, match=words):
        command("predict", "--model", best, "--input", tmp_path / "new.csv", "--output", tmp_path / output)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("new.csv", content)]


@pytest.mark.parametrize(("record", "words"), [("[", "is damaged"), ('{"schema_version": 2}', "a newer release")])
def test_a_record_that_cannot_be_read_is_not_passed_over(best, predict, record, words, tmp_path):
    (shutil.copytree(best, tmp_path / "best") / "prompting.json").write_text(record)
    with pytest.raises(StageError, match=words):
        predict(tmp_path / "best")


@pytest.mark.parametrize("options", [{"merges": True}, {"tuning": "full", "tools": TOOLS}])
def test_an_upload_is_prompted_as_its_best_was_by_its_hub_id(trained, options, predict, asked, tmp_path, monkeypatch):
    best, by_evaluation = trained(**options)
    repository = tmp_path / "hub/models--me--model"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(COMMIT)
    for name, content in _files_to_upload(best, Scrubber({})).items():
        (snapshot / name).write_bytes(content if isinstance(content, bytes) else content.read_bytes())
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    asked.clear()
    if "merges" in options:  # An adapter, whose base was a folder.
        with pytest.raises(StageError, match="Name it with --base"):
            predict("me/model")
    rows = predict("me/model", *["--base", best.parent / "base"] * ("merges" in options))
    assert set(asked) <= set(by_evaluation)
    assert {PROMPT.format(**row): row["reply"] for row in rows} == evaluated(best)
