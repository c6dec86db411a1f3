import pytest

from orchestrator.errors import UsageError
from orchestrator.run.guard.diagnosis import last_lines

S = "k: x\nstages: {a: {cmd: [x, '${k}'], args: {n: 1}}}"


@pytest.mark.parametrize(
    ("sweep", "overrides"),
    [
        (S, ["+stages.a.args.api_key=opensesame"]),
        (S, ["api_key=opensesame"]),
        (S, ["stages.a.env.HF_TOKEN=opensesame"]),
        (S, ["k=postgres://me:opensesame@db/x"]),
        (S, ["k=opensesame0123456789"]),
        ("stages: {a: {cmd: [x], env: {PGPASSWORD: opensesame}}}", []),
        ("k: opensesame\nstages: {a: {cmd: [x], env: {DB_PASS: '${k}'}}}", []),
        ("stages: {a: {cmd: [x, --token, opensesame123]}}", []),
        ("stages: {a: {cmd: x --api-key=opensesame}}", []),
    ],
)
def test_a_secret_that_is_written_out_is_refused_and_not_repeated(graph_of, monkeypatch, sweep, overrides):
    monkeypatch.setenv("SERVICE_TOKEN", "opensesame0123456789")
    with pytest.raises(UsageError, match="looks like a secret") as error:
        graph_of(sweep, *overrides)
    assert "opensesame" not in str(error.value)


def test_what_only_has_a_secrets_name_passes(graph_of, monkeypatch):
    monkeypatch.setenv("MINE", "opensesame")
    args = "{eos_token: '</s>', token: the, answer_key: gold_answer_v2, api_key_env: MINE, max_tokens: 5}"
    env = "{OPENAI_API_KEY: EMPTY, HF_TOKEN: '${oc.env:MINE}', TOKEN_FILE: t.txt, URL: 'pg://me:${oc.env:MINE}@db'}"
    assert graph_of(f"stages: {{a: {{cmd: [x], args: {args}, env: {env}}}}}").plan.trials


def test_a_quoted_log_has_no_passwords(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "opensesame")
    monkeypatch.setenv("BROKER", "amqp://me:tr%40pdoor@host")
    log = tmp_path / "log"
    log.write_text("denied: opensesame, tr@pdoor\nredis://:p@ss@cache:6379/0 password=abc\nhttp://host:80/a@b\n")
    assert last_lines(log) == ["denied: ***, ***", "redis://:***@cache:6379/0 password=***", "http://host:80/a@b"]
