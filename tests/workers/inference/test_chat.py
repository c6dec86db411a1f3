import io

import pytest

from tests.workers.inference.trial import command
from workers.models.tokenizer import load_renderer
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl

pytestmark = pytest.mark.slow


@pytest.fixture
def chat(best, asked, monkeypatch, capsys):
    def run(typed, *words):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        asked.clear()
        capsys.readouterr()
        command("chat.__main__", "--model", best, "--device", "cpu", *words)
        return capsys.readouterr()

    return run


def test_a_model_of_single_questions_gets_the_evaluations_tokens_and_only_replies_are_printed(chat, trained, asked):
    best, by_evaluation = trained(merges=True)
    said = chat("y a\n\nyy b\n/exit\nunread\n")
    assert len(set(asked) & set(by_evaluation)) == len(asked) == 2
    chats = (row["conversation"] for row in read_jsonl(best.parent / "evaluate/predictions/test.jsonl"))
    replies = {question["content"]: reply["content"] for _, question, reply in chats}
    assert said.out == f"{replies['Say: y a']}\n{replies['Say: yy b']}\n"
    assert "--history" in said.err


def test_with_history_it_sees_the_exchanges_that_fit_until_they_are_cleared(chat, best, asked):
    said = chat(f"one\ntwo\\\nlines\n/clear\nthree\n{'x' * 60}\n", "--history", "--max-length", 125)
    shown = [load_renderer(best.parent / "base", None).tokenizer.decode(prompt) for prompt, _ in asked]
    assert [(text.count("system"), text.count("Say: ")) for text in shown] == [(1, 1), (1, 2), (1, 1), (1, 1)]
    assert "Say: two\nlines" in shown[1]
    assert "first 1 exchanges are forgotten" in said.err


def test_a_template_of_several_columns_takes_json_and_a_piped_message_with_no_reply_fails(chat, best, asked, capsys):
    with pytest.raises(StageError, match="1 messages got no reply"):
        chat('plain\n{"a": "x", "b": "y"}\n', "--prompt", "{a} or {b}")
    [(prompt, _)] = asked
    assert "x or y" in load_renderer(best.parent / "base", None).tokenizer.decode(prompt)
    assert 'type {"a": "...", "b": "..."}' in capsys.readouterr().err
