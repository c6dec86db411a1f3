"""What an evaluation and RL's transcripts keep of episodes with tools, and what a stop leaves of them."""

import json
import random
import signal

import pytest

from tests.workers.envs.judge.stand_in import case, running_judge, verdict
from workers import baselines, evaluate
from workers.data.problem import Problem, read_split
from workers.envs.env import Reward
from workers.envs.user_code import load_reference
from workers.evaluation.evaluator import Evaluation, open_evaluator
from workers.evaluation.held_out import CannedSampler
from workers.methods.rl.metrics import write_transcripts
from workers.methods.rl.objective import Graded
from workers.sampling.episode import Episode
from workers.stage.errors import StageError
from workers.stage.files import read_result

CODE = '''
import os, signal, threading

opened, closed, third = [], [], threading.Barrier(3)

class Shop:
    def reset(self, stop=False, **row):
        opened.append(self)
        if stop and third.wait(30) == 0:
            os.kill(os.getpid(), signal.SIGTERM)

    def find(self, order: int) -> str:
        """Finds an order.

        Args:
            order: Its number.
        """
        return "In Oslo\\n--- assistant\\n\\x1b[2J"

    def close(self):
        closed.append(self)
'''
CALL = '<call>find {"order": 7}</call>'


@pytest.fixture
def play(miniature, echo_corpus, echo_sft, tmp_path, monkeypatch):
    (tmp_path / "shop.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    env = {"reward": "exact", "tools": "shop.py:Shop", "episodes": {"max_turns": 2}}
    folders = {"model": miniature(), "corpus": echo_corpus, "adapter": echo_sft, "output_dir": tmp_path}

    def play(problems, **changes):
        settings = evaluate.Settings(**folders, env=env | changes, device="cpu", max_length=4000)
        with open_evaluator(settings, None) as evaluator:
            calling = Evaluation(problems, baseline=CannedSampler([CALL], evaluator.policy.renderer))
            return evaluator.evaluate({tmp_path / "p.jsonl": calling})[tmp_path / "p.jsonl"]

    return play


def problem(name="p", **columns):
    return Problem(name, [{"role": "user", "content": "Where is 7?"}], "Oslo", info=columns)


def test_predictions_and_transcripts_have_the_calls_and_results_whose_text_stays_text(play, tmp_path):
    [row] = json.loads(json.dumps(play([problem()])))
    _, called, result, *_ = row["conversation"]
    assert called["tool_calls"][0]["function"] == {"name": "find", "arguments": {"order": 7}}
    assert (result["role"], result["content"][:7]) == ("tool", "In Oslo")

    chat = [*row["conversation"][:3], {"role": "tool", "name": "lose", "content": "Error", "failure": "unknown"}]
    episode = Episode(problem(), chat, [], random.Random(), reward=Reward(0))
    write_transcripts(tmp_path, 1, {"train": [[Graded(episode, 0, gibberish=False, repetition=False, sample=None)]]})
    text = (tmp_path / "rollouts/step-000001.txt").read_text()
    headings = [line.removeprefix("--- ") for line in text.splitlines() if line.startswith("--- ")]
    assert headings == ["tools offered", "user", "assistant", "call", "tool find", "tool lose, failed: unknown"]
    assert '"arguments": {"order": 7}' in text
    assert "In Oslo\n --- assistant\n\\x1b[2J\n" in text


def test_a_judge_sees_an_agents_calls_and_their_results(play):
    with running_judge() as judge:
        judge.otherwise = lambda request: verdict(request, 4)
        rows = play([problem("a"), problem("b")], reward="judge", reward_args=judge.args())
    assert [row["reward"] for row in rows] == [0.4, 0.4]
    [seen] = map(case, judge.requests)
    assert [message["role"] for message in seen["conversation"]] == ["user", "assistant", "tool"]
    assert seen["reply"]["tool_calls"] == [{"name": "find", "arguments": {"order": 7}}]


def test_sigterm_unwinds_an_evaluation_and_closes_its_episodes(play):
    def outer(*_):
        pytest.fail("the evaluator left SIGTERM to the default, which ends a process at once")

    previous = signal.signal(signal.SIGTERM, outer)
    try:
        with pytest.raises(SystemExit, match="143"):
            play([problem(name, stop=True) for name in "abc"])
        assert signal.getsignal(signal.SIGTERM) is outer
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert len(load_reference("shop.py:opened")) == len(load_reference("shop.py:closed")) == 3


def test_unscored_episodes_are_an_alert_and_too_many_rank_no_model(miniature, echo_corpus, echo_sft, tmp_path):
    unlucky = read_split(echo_corpus, "validation")[0].messages
    reward = f"""
    def reset(self, prompt, **row):
        self.fails = prompt == {unlucky}

    def get_reward(self):
        return 1 / (not self.fails)
"""
    (tmp_path / "flaky.py").write_text(CODE + reward)
    env = {"reward": "environment", "tools": f"{tmp_path}/flaky.py:Shop"}
    common = {"model": miniature(), "corpus": echo_corpus, "env": env, "device": "cpu", "output_dir": tmp_path / "out"}
    common |= {"max_tokens": 1, "max_length": 4000, "samples": 0, "problem_cap": 4}
    with pytest.raises(StageError, match=r"1 of 4 validation episodes got no reward.*max_unscored.*ZeroDivisionError"):
        evaluate.run(evaluate.Settings(**common, adapter=echo_sft))
    for stage, more in ((evaluate, {"adapter": echo_sft, "max_unscored": 0.25}), (baselines, {})):
        stage.run(stage.Settings(**common, **more))
        assert read_result(tmp_path / "out")["alerts"][0].startswith("1 of 4 validation episodes got no reward")


def test_a_plain_reward_that_raises_on_some_replies_is_an_alert(miniature, echo_corpus, echo_sft, tmp_path):
    unlucky = read_split(echo_corpus, "validation")[0].answer
    (tmp_path / "fragile.py").write_text(f"def paid(reply, answer):\n    return 1 / (answer != {unlucky!r})\n")
    flags = {"model": miniature(), "corpus": echo_corpus, "adapter": echo_sft, "device": "cpu", "max_tokens": 1}
    flags |= {"env": {"reward": f"{tmp_path}/fragile.py:paid"}, "samples": 0, "problem_cap": 4}
    evaluate.run(evaluate.Settings(**flags, output_dir=tmp_path / "out"))
    result = read_result(tmp_path / "out")
    assert result["validation_mean_reward"] == 1
    assert result["alerts"][0].startswith(f"{result['validation_unscored']} of 4 validation episodes got no reward")
    assert "ZeroDivisionError" in result["alerts"][0]
