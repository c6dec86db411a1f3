import pytest

from workers.data.problem import Problem
from workers.envs.probe import reward_alerts
from workers.envs.settings import EnvSettings

CODE = """
import pathlib, tempfile, urllib.request
from workers.envs.env import Env, Reward

def contained(reply, answer):
    print("scoring")
    with tempfile.TemporaryFile():
        return reply in answer
def wants_a_box(data_source, solution_str, ground_truth, extra_info):
    return solution_str == "\\\\boxed{%s}" % ground_truth
def judged(reply, url):
    try:
        urllib.request.urlopen(url, b"{}")
    except Exception:
        pass
    return 0
def logged(reply):
    pathlib.Path(__file__).with_name("log").write_text(reply)
    return 0
class Stateful(Env):
    def step(self, problem, conversation):
        return Reward(1)
"""


def alerts(answers=("3", "4"), **settings):
    problems = [Problem(answer, [{"role": "user", "content": "How many?"}], answer) for answer in answers]
    return reward_alerts(EnvSettings(**settings), problems)


@pytest.fixture(autouse=True)
def _with_the_code(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("reward", ["mine.py:contained", {"any": {"use": "regex", "args": {"pattern": r"\d*"}}}])
def test_a_reward_that_pays_silence_is_pointed_out(reward, capsys):
    [alert] = alerts(reward=reward)
    assert "pays an empty reply as much as the gold one on 2 of 2 problems tried (1 against 1)" in alert
    assert alert in capsys.readouterr().out


@pytest.mark.parametrize("reward", ["exact", "numeric", "mine.py:wants_a_box", "mine.py:Stateful", None])
def test_a_sound_reward_and_an_env_raise_no_alert(reward, capsys):
    assert alerts(reward=reward) == []
    assert capsys.readouterr().out == ""


def test_answers_that_a_rule_cannot_use_are_pointed_out():
    [alert] = alerts(["3", r"2\pi"], reward="numeric")
    assert "cannot score 1 of 2" in alert
    assert "task.reward=math" in alert


def test_the_probe_calls_no_server_and_writes_no_file(provider, tmp_path, capsys):
    assert alerts(reward="mine.py:judged", reward_args={"url": provider.worker().base_url}) == []
    assert alerts(reward="mine.py:logged") == []
    assert alerts(reward="exact", router={"workers": {"a": provider.worker()}}) == []
    assert (provider.requests, (tmp_path / "log").exists()) == ([], False)
    said = capsys.readouterr().out
    assert "it calls a server" in said
    assert "it writes to" in said


def test_answers_with_decimal_commas_are_pointed_out():
    [alert] = alerts(("1,125", "0,125"), reward="numeric")
    assert "misreads decimal commas" in alert
    assert alerts(("1,125", "2,000,000"), reward="numeric") == alerts(("0,125", "1,5"), reward="exact") == []
