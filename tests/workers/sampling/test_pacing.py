import random
import threading
import time
from concurrent.futures import Future

import pytest

from workers.data.problem import Problem
from workers.envs.agent import AgentEnv
from workers.envs.answers import Exact
from workers.envs.env import Env, Reward
from workers.envs.episode_settings import EnvironmentReward, EpisodeOptions
from workers.envs.rubric import RubricEnv, RubricPart, by_answers, by_reward, by_scorer
from workers.envs.session import Session, SessionFactory
from workers.envs.user_env import GuardedEnv, guarded
from workers.methods.rl.environments import Environment, Mixture
from workers.sampling import rollout as rolling
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.transformers_sampler import TransformersSampler
from workers.stage.errors import StageError

MORE = [{"role": "user", "content": "More"}]
OWN = RubricPart("environment", EnvironmentReward(), 1, False)


class World(SessionFactory):
    """Its episodes take `turns` replies. `act` is called with the problem's id and each event."""

    def __init__(self, act=lambda *_: None, turns=3):
        self.act, self.turns, self.events = act, turns, []

    def session(self, problem):
        return Visit(self, problem.id)

    def count(self, event):
        return sum(each[1] == event for each in self.events)


class Visit(Session):
    def __init__(self, world, name):
        self.world, self.name, self.steps = world, name, 0

    def note(self, event):
        self.world.events.append((self.name, event, threading.current_thread()))
        self.world.act(self.name, event)

    def open(self, opening):
        self.note("open")
        return [{"role": "user", "content": f"Begin {self.name}"}]

    def step(self, conversation):
        self.steps += 1
        self.note(self.steps)
        return Reward(self.steps) if self.steps == self.world.turns else MORE

    def cut_off(self, conversation, limit):
        return Reward(-self.steps)

    def metrics(self):
        return {"steps": self.steps}

    def close(self):
        self.note("close")


class Streaming:
    def __init__(self, sampler):
        self.sample = sampler.sample

    def submit(self, request, temperature):
        future = Future()
        threading.Timer(random.random() / 50, future.set_result, self.sample([request], temperature)).start()
        return future


def agent(world, *parts, **options):
    return AgentEnv(world, RubricEnv([OWN, *parts], by_answers), EpisodeOptions(**options))


def problems(count):
    return [Problem(str(number), [{"role": "user", "content": "Go"}], "More") for number in range(count)]


@pytest.fixture
def play(make_policy):
    policy = make_policy()

    def play(env, given=4, streams=False, max_length=500, **options):
        given = problems(given) if isinstance(given, int) else given
        sampler = Streaming(TransformersSampler(policy)) if streams else TransformersSampler(policy)
        options |= {"seeds": [each.id for each in given], "temperature": 1.0}
        groups = rollout(given, env, sampler, policy.renderer, Limits(3, max_length), **options)
        return [episode for group in groups for episode in group]

    return play


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(rolling, "_PATIENCE_SECONDS", 0.001)


@pytest.mark.parametrize("streams", [False, True])
def test_others_finish_while_one_episode_waits_for_its_tool(play, impatient, streams):
    others = threading.Semaphore(0)

    def act(name, event):
        if (name, event) == ("0", 1):
            assert all(others.acquire(timeout=30) for _ in range(3))
        elif event == "close":
            others.release()

    episodes = play(agent(World(act)), streams=streams)
    assert [(each.reward.value, each.reward.parts["steps"]) for each in episodes] == [(3, 3)] * 4
    assert [each.conversation[0]["content"] for each in episodes] == [f"Begin {number}" for number in range(4)]


@pytest.mark.parametrize("how", [{}, {"streams": True}])
def test_draws_do_not_depend_on_timing_or_on_how_many_are_open(play, impatient, how):
    expected = play(agent(World(), lockstep=True), group_size=2)
    episodes = play(agent(World(lambda *_: time.sleep(random.random() / 30)), max_open=3), group_size=2, **how)
    assert len({tuple(each.tokens) for each in expected}) == 8
    for episode, wanted in zip(episodes, expected, strict=True):
        assert (episode.tokens, episode.sampled) == (wanted.tokens, wanted.sampled)
        assert episode.logprobs == pytest.approx(wanted.logprobs, abs=1e-4)


def test_lockstep_gives_the_same_bits_whatever_the_timing(play, impatient):
    worlds = World(), World(lambda *_: time.sleep(random.random() / 30))
    quick, slow = (play(agent(world, lockstep=True, max_open=5), group_size=2) for world in worlds)
    assert [each.logprobs for each in quick] == [each.logprobs for each in slow]


def test_no_more_are_open_than_allowed_and_each_lives_in_one_thread(play):
    play(agent(world := World(), max_open=2), 5)
    now = most = 0
    for _, event, _ in world.events:
        now += (event == "open") - (event == "close")
        most = max(most, now)
    assert (now, most, world.count("close")) == (0, 2, 5)
    assert len({(name, thread) for name, _, thread in world.events}) == len({each[2] for each in world.events}) == 5


@pytest.mark.parametrize("when", ["open", 2])
def test_an_exception_costs_its_episode_alone_which_is_closed(play, when):
    def act(name, event):
        if (name, event) == ("1", when):
            raise KeyError("gone")

    episodes = play(agent(world := World(act)))
    assert [each.reward.value for each in episodes] == [3, None, 3, 3]
    assert "KeyError: 'gone'" in episodes[1].reward.error
    assert world.count("close") == 4


def test_a_failure_to_close_is_said_and_keeps_the_reward(play, capsys):
    episodes = play(agent(World(lambda _, event: event == "close" and 1 / 0)), 1)
    assert episodes[0].reward.value == 3
    assert "failed to close: ZeroDivisionError" in capsys.readouterr().out


def test_an_episode_that_hangs_is_unscored_and_closed(play, impatient):
    never = threading.Event()
    world = World(lambda name, event: (name, event) == ("0", 2) and never.wait())
    hung, other = play(agent(world, timeout=1), 2)
    assert (hung.stop_reason, hung.reward.value, other.reward.value, world.count("close")) == ("timeout", None, 3, 2)
    assert "task.episodes.timeout" in hung.reward.error
    never.set()


@pytest.mark.parametrize("error", [StageError("no server"), KeyboardInterrupt()])
def test_all_are_closed_when_the_stage_fails(play, impatient, error):
    never = threading.Event()

    def act(name, event):
        if (name, event) == ("0", 1):
            never.wait()
        if (name, event) == ("1", 2):
            raise error

    with pytest.raises(type(error)):
        play(agent(world := World(act)))
    assert sorted(name for name, event, _ in world.events if event == "close") == ["0", "1", "2", "3"]
    never.set()


def test_a_cut_off_episode_is_scored_on_its_own_last_reply(play):
    # The environment's last message is the very answer.
    (episode,) = play(agent(World(), RubricPart("exact", Exact(), 10, False), max_turns=2), 1)
    reward = episode.reward
    assert (episode.stop_reason, reward.value, reward.correct, reward.valid) == ("max_turns", -2, False, False)


def test_an_opening_with_no_room_is_not_played(play):
    (episode,) = play(agent(world := World()), 1, max_length=3)
    assert (episode.stop_reason, episode.reward.value, episode.reward.correct) == ("max_length", None, None)
    assert [event for _, event, _ in world.events] == ["open", "close"]


def test_a_slow_judge_holds_no_place_and_other_parts_get_one_batch_in_this_thread(play):
    everyone, batches = threading.Barrier(4, timeout=30), []

    def function(turns):
        batches.append(([problem.id for problem, _ in turns], threading.current_thread()))
        return [Reward(100)] * len(turns)

    judge = RubricPart("judge", lambda _: [Reward(10 + 0 * everyone.wait())], 1, False, overlaps=True)
    episodes = play(agent(World(), judge, RubricPart("function", function, 1, False), max_open=1))
    assert [each.reward.value for each in episodes] == [113] * 4
    assert batches == [(["0", "1", "2", "3"], threading.current_thread())]


class Twice(Env):
    concurrency, max_turns = 2, 2

    def __init__(self):
        self.inside, self.most, self.elsewhere, self.done = [], 0, set(), threading.Event()

    def step(self, problem, conversation):
        self.inside.append(problem)
        self.most = max(self.most, len(self.inside))
        time.sleep(0.002)
        self.inside.pop()
        return Reward(1) if len(conversation) > 2 and problem.id != "3" else MORE

    def cut_off(self, problem, conversation, limit):
        self.elsewhere.add(threading.current_thread())
        return Reward(-1)


def test_a_users_env_keeps_its_concurrency_and_its_other_calls_stay_in_this_thread(play):
    env = Twice()

    def check(turns):
        env.elsewhere.add(threading.current_thread())
        return [Reward(1)] * len(turns)

    paced, bulk = play(guarded(env, 2, by_scorer(check)), 6), play(GuardedEnv(Twice(), 2, by_scorer(check)), 6)
    assert [each.reward.value for each in paced] == [2, 2, 2, -2, 2, 2]
    assert [(e.reward, e.tokens, e.stop_reason) for e in paced] == [(e.reward, e.tokens, e.stop_reason) for e in bulk]
    assert env.most <= 2
    assert env.elsewhere == {threading.current_thread()}


def test_a_slow_step_of_a_users_env_holds_up_no_other(play, impatient):
    class Waiting(Twice):
        def step(self, problem, conversation):
            if problem.id == "0":
                return Reward(self.done.wait(30))
            if isinstance(outcome := super().step(problem, conversation), Reward):
                self.done.set()
            return outcome

    assert [each.reward.value for each in play(guarded(Waiting(), 1, by_reward), 2)] == [1, 1]


@pytest.mark.parametrize("streams", [False, True])
def test_episodes_in_bulk_stay_together_beside_paced_ones(play, impatient, streams):
    class InBulk(Twice):
        def step_all(self, turns):
            self.inside.append(len(turns))
            return [Reward(7) if len(chat) > 2 else MORE for _, chat in turns]

    env, given = InBulk(), problems(5)
    owners = [
        Environment("bulk", guarded(env, 1, by_reward), given[::2]),
        Environment("own", agent(World()), given[1::2]),
    ]
    assert [each.reward.value for each in play(Mixture(owners), given, streams)] == [7, 3, 7, 3, 7]
    assert env.inside == [3, 3]
