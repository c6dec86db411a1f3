import threading

import pytest
from pydantic import ValidationError

from workers.data.problem import Problem
from workers.envs.env import concurrently
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings
from workers.envs.user_code import load_reference
from workers.stage.errors import StageError

CODE = """
import asyncio, functools, sys, threading
from workers.envs.env import Env

three = asyncio.Barrier(3)  # Like an async client, it belongs to the loop that first uses it.
inside, most, threads = [], [], set()

async def meets(reply):
    inside.append(reply)
    most.append(len(inside))
    await asyncio.wait_for(three.wait(), 30)
    inside.remove(reply)
    return float(reply)
async def trl(completions, **kwargs): return [await meets(reply) for reply in completions]
class Meets:
    async def __call__(self, reply): return await meets(reply)
@functools.wraps(meets)
def decorated(reply): return meets(reply)

async def alone(reply):
    threads.add(threading.current_thread())
    inside.append(reply)
    await asyncio.sleep(0)
    most.append(len(inside))
    return float(inside.pop())
queue = asyncio.Queue()
async def has_a_client(reply):
    asyncio.get_running_loop().call_soon(queue.put_nowait, reply)
    return float(await queue.get())
async def faulty(reply):
    if reply == "exit":
        sys.exit(3)
    if reply == "cancel":
        raise asyncio.CancelledError
    return 1 / int(reply)
def plain(reply): return 1
assigned = plain
class Game(Env):
    def step(self, problem, conversation): ...
"""


@pytest.fixture(autouse=True)
def _with_the_code(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)


def turns(replies):
    return [
        (Problem("p", [{"role": "user", "content": "Go"}]), [{"role": "assistant", "content": reply}])
        for reply in replies
    ]


def load(name, concurrency=3):
    return load_env(EnvSettings(reward=f"mine.py:{name}", reward_concurrency=concurrency))


@pytest.mark.parametrize("name", ["meets", "trl", "Meets", "decorated"])
def test_so_many_calls_overlap_on_one_loop_over_batches_environments_and_episodes_threads(name):
    env = load(name)
    for each in (env, load(name)):
        assert [reward.value for reward in each.step_all(turns("012345"))] == [0, 1, 2, 3, 4, 5]
    alone = concurrently(env.overlapping_scores, turns("012345"), 6)
    assert [scores[name].value for scores in alone] == [0, 1, 2, 3, 4, 5]
    assert max(load_reference("mine.py:most")) == 3


def test_without_it_calls_come_one_by_one_in_the_callers_thread_and_nothing_new_is_recorded():
    assert [reward.value for reward in load("alone", None).step_all(turns("012"))] == [0, 1, 2]
    assert load_reference("mine.py:most") == [1, 1, 1]
    assert load_reference("mine.py:threads") == {threading.current_thread()}
    assert "concurrency" not in EnvSettings(reward="mine.py:alone", check="exact").model_dump_json()
    assert '"concurrency":2' in EnvSettings(reward="mine.py:alone", reward_concurrency=2).model_dump_json()


def test_without_it_a_modules_async_client_serves_every_call_too():
    assert [reward.value for reward in load("has_a_client", None).step_all(turns("012"))] == [0, 1, 2]


def test_a_failure_costs_its_own_episode_and_an_exit_reaches_the_caller():
    env = load("faulty")
    with pytest.raises(SystemExit):
        env.step_all(turns(["exit"]))
    rewards = env.step_all(turns(["2", "0", "cancel"]))
    assert [reward.value for reward in rewards] == [0.5, None, None]
    assert "ZeroDivisionError" in rewards[1].error


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": {"a": {"use": "exact", "concurrency": 2}}}, "exact is none"),
        ({"reward": "mine.py:plain", "reward_concurrency": 2}, "Write async def"),
        ({"reward": ["mine.py:meets", "exact"], "reward_concurrency": 2}, "give a part its concurrency"),
        ({"reward": "exact", "check": {"use": "reward", "concurrency": 2}}, "reward is none"),
    ],
)
def test_what_cannot_overlap_is_refused_with_the_settings(settings, message):
    with pytest.raises(ValidationError, match=message):
        EnvSettings(**settings)


@pytest.mark.parametrize("name", ["assigned", "Game"])
def test_or_else_when_it_is_loaded(name):
    with pytest.raises(StageError, match=f"{name} is none"):
        load(name)
