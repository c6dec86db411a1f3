import threading

import pytest

from workers.data.problem import Problem
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings
from workers.envs.user_code import load_reference
from workers.stage.errors import StageError

CODE = '''
import sqlite3, threading, time

begun, events = threading.Event(), []

class Store:
    def reset(self):
        self.db = sqlite3.connect(":memory:")

    def slow(self) -> int:
        """Takes a while."""
        begun.set()
        time.sleep(0.3)
        events.append("called")
        return 1

    def close(self):
        self.db.close()
        events.append("closed")

def peek(completions, environments=None, **kwargs):
    return [0.0] * len(completions)
'''


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store.py").write_text(CODE)
    return tmp_path / "store.py"


def test_a_stop_during_a_call_closes_the_instance_in_its_own_thread_and_begins_no_other_call(store):
    problem = Problem("p", [{"role": "user", "content": "Go"}])
    session = load_env(EnvSettings(tools=f"{store}:Store", reward="exact")).session(problem)
    session.open(problem.messages)
    reply = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "slow", "arguments": {}}}] * 2}
    stepping = threading.Thread(target=pytest.raises, args=(RuntimeError, session.step, [reply]))
    stepping.start()
    load_reference(f"{store}:begun").wait()
    session.close()
    stepping.join()
    assert load_reference(f"{store}:events") == ["called", "closed"]


def test_a_reward_that_expects_trls_environments_is_refused(store):
    with pytest.raises(StageError, match="peek takes `environments`"):
        load_env(EnvSettings(tools=f"{store}:Store", reward=f"{store}:peek"))
