"""A worker's failures reach the user with their cause."""

import pytest

from tests.workers.provider import completion
from workers import check_workers
from workers.envs.router.client import Client, Reply
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import ApiOptions
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl

QUESTION = [{"role": "user", "content": "What is 2 plus 2?"}]
KEY = "sk-0123456789abcdef"


def finished(content, reason, **message):
    status, body = completion(content)
    body["choices"][0]["message"] |= message
    body["choices"][0]["finish_reason"] = reason
    return status, body


@pytest.fixture
def client(provider, tmp_path):
    return Client("@a", provider.worker(), ApiOptions(retries=0), Ledger(tmp_path), lambda: False)


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ((400, {"error": {"message": f"Too long for {KEY}"}}), r"HTTP 400: Too long for \[key\]"),
        ((422, {"detail": "No such\nfield"}), "HTTP 422: No such field"),
        ((500, [{"error": {"message": "Overloaded"}}]), "HTTP 500: Overloaded"),
        ((502, b"<html><h1>Bad Gateway</h1></html>"), "HTTP 502: Bad Gateway"),
        ((401, {"error": {"message": f"{KEY[:9]}***cdef has expired"}}), r"server says: \[key\] has expired"),
        ((400, {"error": {"message": "No temperature", "code": "unsupported_value"}}), "`request`.* No temperature"),
        ((200, {"error": {"message": f"Upstream refused {KEY}"}}), r"Upstream refused \[key\]"),
        (finished(None, "length"), r"raise router.workers.a.max_tokens \(512\)"),
        (finished("", "content_filter"), "content_filter"),
        (finished(None, "stop", refusal="I will not"), "refused: I will not"),
    ],
)
def test_the_check_of_the_workers_gives_the_cause_and_never_the_key(
    provider, tmp_path, monkeypatch, capsys, outcome, message
):
    monkeypatch.setenv("MY_KEY", KEY)
    provider.script, workers = [outcome], {"a": provider.worker(api_key_env="MY_KEY")}
    with pytest.raises(StageError, match=message) as caught:
        check_workers.run(check_workers.Settings(router={"workers": workers}, api={"retries": 0}, output_dir=tmp_path))
    written = "".join(path.read_text() for path in tmp_path.iterdir())
    assert KEY[:9] not in str(caught.value) + capsys.readouterr().out + written


def test_the_policy_sees_only_the_status_and_the_log_has_the_cause_once(provider, client, tmp_path, capsys):
    provider.otherwise = lambda _: (400, {"error": {"message": "max_tokens is too large"}})
    assert [client.ask(QUESTION).error for _ in range(2)] == ["HTTP 400"] * 2
    assert capsys.readouterr().out == "@a failed: HTTP 400: max_tokens is too large\n"
    assert [call["error"] for call in read_jsonl(tmp_path / "calls.jsonl")] == ["HTTP 400: max_tokens is too large"] * 2


def test_a_model_that_refuses_max_tokens_gets_the_limit_under_its_other_name(provider, client, tmp_path):
    refusal = 400, {"error": {"message": "'max_tokens' is not supported here", "code": "unsupported_parameter"}}
    provider.otherwise = lambda request: refusal if "max_tokens" in request else completion("4")
    assert [client.ask(QUESTION) for _ in range(2)] == [Reply("4")] * 2
    assert [request.get("max_completion_tokens") for request in provider.requests] == [None, 512, 512]
    assert Ledger(tmp_path).by_tag()["_total"]["failed_calls"] == 0


def test_a_server_that_refuses_either_name_is_not_asked_for_ever(provider, client):
    provider.otherwise = lambda _: (400, {"error": {"message": "max_tokens is not supported"}})
    assert (client.ask(QUESTION).error, len(provider.requests)) == ("HTTP 400", 2)


def test_a_reply_that_was_cut_off_is_kept_and_said(provider, client, tmp_path, capsys):
    provider.script = [finished("It is", "length"), finished("4", "stop")]
    assert [client.ask(QUESTION).text for _ in range(2)] == ["It is", "4"]
    assert "raise router.workers.a.max_tokens" in capsys.readouterr().out
    assert [call["cut_off"] for call in read_jsonl(tmp_path / "calls.jsonl")] == [True, False]
