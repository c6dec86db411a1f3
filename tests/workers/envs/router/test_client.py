"""Calls to an endpoint that misbehaves, and to a real one."""

import os
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.orchestrator.harness import until
from tests.workers.provider import HANG, TRICKLE, completion, running_provider
from workers import check_workers
from workers.envs.env import concurrently
from workers.envs.router.account import open_account
from workers.envs.router.client import Client, Reply
from workers.envs.router.ledger import Ledger
from workers.envs.router.settings import ApiOptions, Worker
from workers.preflight.context import Context
from workers.stage.errors import StageError
from workers.stage.files import read_jsonl, read_result
from workers.validate import Review

QUESTION = [{"role": "user", "content": "What is 2 plus 2?"}]
KEY = "sk-0123456789abcdef"


@pytest.fixture
def connect(provider, tmp_path):
    def make(worker=None, **options):
        return Client("@a", worker or provider.worker(), ApiOptions(**options), Ledger(tmp_path), lambda: False)

    return make


def total(folder):
    return Ledger(folder).by_tag()["_total"]


def test_a_429_is_tried_again_no_sooner_than_retry_after_says_and_paid_once(provider, connect, tmp_path):
    provider.script = [(429, {}, ("Retry-After", "1"))]  # The client's own first pause is 0.5 s at most.
    assert connect().ask(QUESTION) == Reply("Answer: 4")
    first, second = provider.requests
    assert second["at"] - first["at"] >= 1
    usage = {"calls": 1, "in_tok": 100, "out_tok": 10, "failed_calls": 0, "estimated_calls": 0, "cost_usd": 0.0003}
    assert total(tmp_path) == usage


@pytest.mark.parametrize(
    ("outcome", "error"),
    [((500, {}), "HTTP 500"), ((429, {}), "HTTP 429"), ((502, b"<html>"), "HTTP 502"), (HANG, "timed out")],
)
def test_a_fault_that_outlasts_the_retries_is_a_failed_call(provider, connect, tmp_path, outcome, error):
    provider.script = [outcome] * 2
    client = connect(retries=1, timeout=0.3 if outcome == HANG else 60)
    assert client.ask(QUESTION) == Reply(error=error)
    until(lambda: len(provider.requests) == 2)
    assert [total(tmp_path)[name] for name in ("calls", "failed_calls", "cost_usd")] == [1, 1, 0]


def test_a_reply_that_trickles_for_ever_times_out(provider, connect):
    provider.script = [TRICKLE]
    assert connect(timeout=0.3, retries=0).ask(QUESTION) == Reply(error="timed out")


def test_a_server_that_is_gone_is_a_failed_call(connect):
    with running_provider() as gone:
        worker = gone.worker()
    assert connect(worker, retries=0).ask(QUESTION) == Reply(error="no connection")


@pytest.mark.parametrize(
    "body", [b"", b"<html>", b'{"choices": [{"mess', b"\xff\xfe", [], {"choices": []}, {"choices": [{"message": 3}]}]
)
def test_a_malformed_reply_is_a_failed_call(provider, connect, body):
    provider.script = [(200, body)]
    assert connect().ask(QUESTION) == Reply(error="malformed reply")


def test_a_reply_with_no_text_is_still_paid_for_and_odd_text_is_read(provider, connect, tmp_path):
    provider.script = [completion(text) for text in (None, " ", [{"type": "text", "text": "4"}], "a\ud83d")]
    client = connect()
    replies = [client.ask(QUESTION) for _ in range(4)]
    assert replies == [Reply(error="malformed reply"), Reply(error="empty reply"), Reply("4"), Reply("a?")]
    assert total(tmp_path)["cost_usd"] == pytest.approx(4 * 0.0003)


@pytest.mark.parametrize(
    ("usage", "tokens"), [(None, (5, 3)), ((None, 7), (5, 7)), (("many", -1), (5, 3)), ((0, 0, 0), (5, 3))]
)
def test_missing_usage_is_estimated_and_counted_as_such(provider, connect, tmp_path, usage, tokens):
    provider.script = [completion("Answer: 4", usage)]
    assert connect().ask(QUESTION).text == "Answer: 4"
    assert [total(tmp_path)[name] for name in ("in_tok", "out_tok", "estimated_calls")] == [*tokens, 1]


@pytest.mark.parametrize(
    ("text", "usage", "out_tok"),
    [("4", (100, 10, 110), 10), ("4", (100, 10, 900), 800), (None, (100, 0, 612), 512), (None, (100, 0, 100), 0)],
)
def test_thinking_that_shows_only_in_the_total_is_paid_for(provider, connect, tmp_path, text, usage, out_tok):
    provider.script = [completion(text, usage)]
    connect().ask(QUESTION)
    assert [total(tmp_path)[name] for name in ("in_tok", "out_tok", "estimated_calls")] == [100, out_tok, 0]


@pytest.mark.parametrize("hangs", [False, True])
def test_a_stage_that_is_stopped_counts_a_call_under_way_unless_it_hangs(provider, tmp_path, monkeypatch, hangs):
    def stopped_stage():
        with open_account(tmp_path, ApiOptions(retries=0, timeout=3600)) as account:
            provider.otherwise = lambda _: until(account.exhausted) and (HANG if hangs else completion("4"))
            client = account.clients({"a": provider.worker()})["@a"]
            threading.Thread(target=client.ask, args=[QUESTION], daemon=True).start()
            until(lambda: provider.requests)
            raise SystemExit

    monkeypatch.setattr("workers.envs.router.account._LAST_CALLS_SECONDS", 0.1 if hangs else 60)
    with pytest.raises(SystemExit):
        stopped_stage()
    assert [row["cost_usd"] for path in tmp_path.glob("metrics.jsonl") for row in read_jsonl(path)] == (
        [] if hangs else [0.0003]
    )


def test_calls_run_side_by_side_up_to_the_limit(provider, connect):
    three, inside, most = threading.Barrier(3, timeout=30), [], []

    def answer(request):
        inside.append(None)
        three.wait()
        most.append(len(inside))
        three.wait()
        inside.pop()
        return completion("4")

    provider.otherwise = answer
    assert concurrently(connect(concurrency=3).ask, [QUESTION] * 12, 12) == [Reply("4")] * 12
    assert max(most) == 3


@pytest.mark.parametrize(
    ("status", "words", "message"),
    [
        (401, "", "refused the key"),
        (403, "", "refused the key"),
        (400, "API key not valid", "refused the key"),
        (402, "", "no credit"),
        (404, "", "has no model m"),
        (400, "model_not_available", "does not serve the model m"),
        (400, "dedicated_endpoint_not_running", "does not serve the model m"),
    ],
)
def test_what_no_call_can_mend_fails_at_once_and_without_the_key(
    provider, connect, monkeypatch, status, words, message
):
    monkeypatch.setenv("MY_KEY", KEY)
    provider.otherwise = lambda request: (status, {"error": {"message": f"{words}: {KEY}"}})
    client = connect(provider.worker(api_key_env="MY_KEY"))
    for _ in range(2):
        with pytest.raises(StageError, match=message) as caught:
            client.ask(QUESTION)
        assert KEY not in str(caught.value)
    assert len(provider.requests) == 1


def test_a_403_from_a_worker_that_has_answered_is_about_one_request(provider, connect):
    provider.script = [completion("4"), (403, {})]
    client = connect()
    assert [client.ask(QUESTION).error for _ in range(3)] == [None, "HTTP 403", None]


def test_a_worker_gets_only_its_own_key_and_cannot_echo_it(provider, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-of-another-provider")
    monkeypatch.setenv("MY_KEY", f"{KEY}\n")
    provider.otherwise = lambda request: completion(f"You sent {KEY}")
    assert connect(provider.worker(api_key_env="MY_KEY")).ask(QUESTION).text == "You sent [key]"
    connect(provider.worker(request={"max_completion_tokens": 5})).ask(QUESTION)
    sent = [(request["key"], request.get("max_tokens")) for request in provider.requests]
    assert sent == [(f"Bearer {KEY}", 512), ("Bearer none", None)]


def test_the_headers_of_an_openai_account_reach_no_other_worker(provider, connect, monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "authorization: Bearer private-1\nX-Gateway-Key: private-2")
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, f"private-{name}")
    monkeypatch.setenv("MY_KEY", KEY)
    for name in ("MY_KEY", None, "OPENAI_API_KEY"):
        connect(provider.worker(api_key_env=name)).ask(QUESTION)
    sent = [(request["key"], request["headers"].count("private-")) for request in provider.requests]
    assert sent == [(f"Bearer {KEY}", 0), ("Bearer none", 0), ("Bearer private-OPENAI_API_KEY", 4)]


@pytest.mark.parametrize(
    "fault", ['"api_key_env": "sk-secret1"', '"api_key": "sk-secret1"', '"base_url": "http://me:sk-secret1@127.0.0.1"']
)
def test_a_key_written_into_the_config_is_refused_and_not_repeated(provider, fault):
    worker = provider.worker().model_dump_json()[:-1] + f", {fault}}}"
    argv = ["-m", "workers.check_workers", "--output-dir", "o", "--router", f'{{"workers": {{"a": {worker}}}}}']
    (complaint,) = Review([argv], Context()).findings_about(argv)
    assert complaint["argument"].startswith("router.workers.a.")
    assert "sk-secret1" not in complaint["message"]


def test_the_check_of_the_workers_names_a_missing_key_before_any_call_and_a_worker_that_fails(provider, tmp_path):
    def check(**workers):
        check_workers.run(check_workers.Settings(router={"workers": workers}, api={"retries": 0}, output_dir=tmp_path))

    with pytest.raises(StageError, match="@b needs a key, and UNSET_KEY is not set"):
        check(a=provider.worker(), b=provider.worker(api_key_env="UNSET_KEY"))
    assert provider.requests == []
    provider.script = [completion("ready"), (500, {})]
    with pytest.raises(StageError, match=r"@b .* does not answer: HTTP 500"):
        check(a=provider.worker(), b=provider.worker())
    check(a=provider.worker(), b=provider.worker())
    assert read_result(tmp_path)["cost_usd"] == pytest.approx(3 * 0.0003)


def test_transformers_serve_answers_and_its_token_counts_are_the_ones_paid_for(connect, miniature, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    model, log = str(miniature()), tmp_path / "server.log"
    command = [Path(sys.executable).with_name("transformers"), "serve", model, "--device", "cpu"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    env = os.environ | offline | {"HF_HOME": str(tmp_path / "hub"), "OMP_NUM_THREADS": "1"}
    with log.open("w") as file:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", f"--port={port}"], env=env, stdout=file, stderr=file
        )
    try:
        until(lambda: server.poll() is not None or "running on" in log.read_text(), seconds=240)
        assert server.poll() is None, log.read_text()
        url = f"http://127.0.0.1:{port}/v1"
        worker = Worker(model=model, provider="local", base_url=url, price_in=1, price_out=2, max_tokens=6)
        replies = concurrently(
            connect(worker.model_copy(update={"request": {"temperature": 0}})).ask, [QUESTION] * 2, 2
        )
    finally:
        server.kill()
        server.wait()
    assert replies[0] == replies[1]
    assert replies[0].text
    # The miniature has a token for each byte, and its template adds 19.
    usage = {"calls": 2, "in_tok": 72, "out_tok": 12, "failed_calls": 0, "estimated_calls": 0, "cost_usd": 0.000096}
    assert total(tmp_path) == usage
