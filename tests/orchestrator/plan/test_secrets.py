import pytest

from orchestrator.errors import UsageError
from orchestrator.run.guard.diagnosis import last_lines
from orchestrator.store.metrics import read_result_file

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
        ("stages: {a: {cmd: [x], env: {WANDB_API_KEY: '${oc.env:UNSET,opensesame}'}}}", []),
        (f"stages: {{a: {{cmd: [x], env: {{AWS_SECRET_ACCESS_KEY: {'/opensesame1A':x<40}}}}}}}", []),
        ("stages: {a: {cmd: [x], args: {api_keys: [opensesame]}}}", []),
        ("stages: {a: {cmd: [x], args: {model_args: 'model=x,api_key=opensesame123,n=1'}}}", []),
        ("stages: {a: {cmd: [x, -H, 'Authorization: Bearer opensesame123']}}", []),
        ("stages: {a: {cmd: [x, 'https://host/v1?api_key=opensesame123']}}", []),
        ("""stages: {a: {cmd: [x, '{"api_key": "opensesame123"}']}}""", []),
        ("stages: {a: {cmd: [x], env: {DSN: host=db password=opensesame123}}}", []),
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
    cmd = """[x, --no-password, rows.csv, '${oc.env:EOS_TOKEN,end}', 'C(api_key=os.environ["KEY_2"])']"""
    assert graph_of(f"stages: {{a: {{cmd: {cmd}, args: {args}, env: {env}}}}}").plan.trials


def test_a_quoted_log_has_no_passwords(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "opensesame")
    monkeypatch.setenv("BROKER", "amqp://me:tr%40pdoor@host")
    log = tmp_path / "log"
    log.write_text("denied: opensesame, tr@pdoor\nredis://:p@ss@cache:6379/0 password=abc\nhttp://host:80/a@b\n")
    assert last_lines(log) == ["denied: ***, ***", "redis://:***@cache:6379/0 password=***", "http://host:80/a@b"]


def test_a_result_is_recorded_without_secrets_and_with_its_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("PGPASSWORD", "ubuntu")
    monkeypatch.setenv("MY_API_KEY", "opensesame0123456789")
    file = tmp_path / "result.json"
    file.write_text('{"failures": ["ubuntu at pg://me:pw@db"], "to": {"at": "/home/ubuntu opensesame0123456789"}}')
    assert read_result_file(file) == {"failures": ["*** at pg://me:***@db"], "to": {"at": "/home/ubuntu ***"}}
