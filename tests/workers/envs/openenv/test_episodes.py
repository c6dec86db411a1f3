"""Episodes on real OpenEnv servers, played through the rollout by a scripted policy."""

import re
import socket
from contextlib import closing
from dataclasses import replace

import pytest
from pydantic import ValidationError

from workers.envs.load import load_env, load_opening
from workers.envs.openenv.client import Server
from workers.envs.openenv.problems import seeded
from workers.envs.settings import EnvSettings
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.sampler import Completion
from workers.stage.errors import StageError


@pytest.fixture(scope="module")
def renderer(miniature):
    from transformers import AutoTokenizer

    from workers.chat.renderer import Renderer

    return Renderer(AutoTokenizer.from_pretrained(miniature("qwen2")))


class Scripted:
    """`policy` is the replies of the one episode, or a function of an episode's text."""

    def __init__(self, policy, renderer):
        self._replies = iter(policy) if isinstance(policy, list) else None
        self._policy, self._renderer, self.batches = policy, renderer, []

    def sample(self, requests, temperature):
        self.batches.append(len(requests))
        texts = [self._renderer.tokenizer.decode(request.prompt) for request in requests]
        replies = [next(self._replies) if self._replies else self._policy(text) for text in texts]
        return [Completion(tokens, [0.0] * len(tokens), "stop") for tokens in map(self._renderer.reply_tokens, replies)]


def settings(url, episodes=None, **options):
    return EnvSettings(reward="environment", environment={"openenv": url, **options}, episodes=episodes)


def problems(count=1, **reset):
    return [replace(problem, id=str(n)) for n, problem in enumerate(seeded("train", count, 0, reset))]


@pytest.fixture
def play(renderer):
    def episodes_of(task, policy, rows=None, **how):
        rows, sampler = rows or problems(), Scripted(policy, renderer)
        with closing(load_env(task)) as env:
            groups = rollout(rows, env, sampler, renderer, Limits(200, 8000), seeds=[p.id for p in rows], **how)
        episodes_of.batches = sampler.batches
        return [episode for group in groups for episode in group]

    return episodes_of


def by_the_key(text):
    return re.findall(r"Your key is (\w+)", text)[-1]


def said(episode):
    return [message["content"] for message in episode.conversation if message["role"] != "assistant"]


def call(name, arguments):
    return f"<call>{name} {arguments}</call>"


@pytest.mark.parametrize("rooms", [1, 3])
def test_a_group_shares_its_seed_and_only_the_replies_carry_loss(play, url, renderer, rooms, monkeypatch):
    for name in ("http_proxy", "https_proxy", "ws_proxy"):
        monkeypatch.setenv(name, f"{url}/no-proxy")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    episodes = play(settings(f"{url}/doors"), by_the_key, problems(2, rooms=rooms), group_size=2)
    assert said(episodes[0]) == said(episodes[1]) != said(episodes[2]) == said(episodes[3])
    for episode in episodes:
        assert [text[:6] for text in said(episode)] == ["Doors:"] * rooms
        assert (episode.reward.value, episode.reward.correct, episode.reward.valid) == (pytest.approx(1), None, True)
        replies = [token for text in said(episode) for token in renderer.reply_tokens(by_the_key(text))]
        assert [episode.tokens[at] for at in episode.sampled] == replies


def test_invalid_actions_are_answered_and_counted_and_a_cut_off_episode_keeps_its_rewards(play, url, games):
    [episode] = play(settings(f"{url}/count", {"max_turns": 4}), ["two", "-1", " 2 ", "1"])
    assert said(episode) == [
        "at: 0\ngoal: 5",
        "Invalid action. number: Input should be a valid integer, unable to parse string as an integer",
        "Invalid action. There is a wall.",
        "at: 2\ngoal: 5",
        "at: 3\ngoal: 5",
    ]
    assert (episode.stop_reason, episode.reward.correct) == ("max_turns", None)
    assert episode.reward.parts == {"environment": 0.5, "actions": 4, "invalid_actions": 2}
    assert not games.Walk.open_now


@pytest.mark.parametrize(("penalty", "earned"), [(None, -1), (-3, -7)])
def test_where_steps_cost_invalid_actions_need_a_price(play, url, games, monkeypatch, capsys, penalty, earned):
    monkeypatch.setattr(games.Walk, "pay", -1)
    [episode] = play(settings(f"{url}/count", {"max_turns": 3}, invalid_reward=penalty), ["two", "-1", "2"])
    assert episode.reward.value == earned
    assert ("Set task.environment.invalid_reward" in capsys.readouterr().out) == (penalty is None)


def test_a_richer_action_is_asked_for_as_json_or_as_a_call(play, url):
    replies = ["six", '{"steps": 0}', 'So: ```json\n{"steps": 6}\n```', '{"steps": 1, "backwards": true}']
    [episode] = play(settings(f"{url}/walk", observation="at"), replies)
    opening, *answers = said(episode)
    assert opening.startswith("0\n\nReply with one JSON object")
    assert ("backwards" in opening, "metadata" in opening) == (True, False)
    assert [answer[:22] for answer in answers] == ["Invalid action. The re", "Invalid action. steps:", "6"]
    assert (episode.reward.value, episode.reward.valid) == (1.5, False)

    replies = ["five", call("act", '{"steps": 2}'), call("act", '{"steps": 3}')]
    [episode] = play(settings(f"{url}/walk", action="tool"), replies)
    assert episode.conversation[0]["tools"][0]["function"]["description"] == "Walk along the line."
    assert [message["role"] for message in episode.conversation[::2]] == ["user", "user", "tool"]
    assert episode.reward.parts == {"environment": 1.5, "actions": 3, "invalid_actions": 1}


def test_an_action_that_makes_the_server_hang_up_ends_the_episode_with_what_it_earned(play, url):
    [episode] = play(settings(f"{url}/walk"), ['{"steps": 1}', '{"steps": 13}'])
    assert episode.reward.parts == {"environment": 0.25, "actions": 2, "invalid_actions": 1}


def test_mcp_tools_are_offered_and_called(play, url):
    rows = [replace(row, messages=[{"role": "user", "content": "Buy a pen."}]) for row in problems()]
    replies = [call("price", '{"item": "cat"}'), call("price", "{"), call("price", '{"item": "pen"}')]
    [episode] = play(settings(f"{url}/shop"), [*replies, call("pay", '{"amount": 3}')], rows)
    opening, failed, malformed, answered = episode.conversation[::2]
    assert (opening["content"], [tool["function"]["name"] for tool in opening["tools"]]) == (
        "Buy a pen.",
        ["price", "pay"],
    )
    assert (failed["role"], failed["content"][:6], malformed["role"]) == ("tool", "Error:", "user")
    assert answered == {"role": "tool", "name": "price", "content": "3"}
    assert episode.reward.parts == {"environment": 1, "actions": 4, "invalid_actions": 2}
    assert play(settings(f"{url}/shop"), ["I would rather not."], rows)[0].reward.value == 0
    with pytest.raises(StageError, match="nothing tells the model what to do"):
        play(settings(f"{url}/shop"), [])


def test_the_users_functions_make_the_text_and_the_action(play, url, tmp_path):
    (hooks := tmp_path / "hooks.py").write_text(
        "def show(observation):\n"
        "    return f\"{observation['goal'] - observation['at']} to go\"\n"
        "def act(reply, observation):\n"
        "    if reply != 'run':\n"
        "        raise ValueError('Say run.')\n"
        "    return {'steps': observation['goal']}\n"
    )
    [episode] = play(settings(f"{url}/walk", action=f"{hooks}:act", observation=f"{hooks}:show"), ["sit", "run"])
    assert (said(episode), episode.reward.value) == (["5 to go", "Invalid action. Say run."], 1.25)


@pytest.mark.parametrize(("prompt", "shown"), [("Walk.", "Walk.\n\n5"), ("Walk.\n5", "Walk.\n5"), ("25", "25\n\n5")])
def test_a_rows_prompt_comes_before_the_observation_unless_it_holds_it(url, prompt, shown):
    row = replace(problems()[0], messages=[{"role": "user", "content": prompt}])
    assert load_opening(settings(f"{url}/count", observation="goal"))(row) == [{"role": "user", "content": shown}]


@pytest.mark.parametrize(
    ("game", "room", "lockstep", "distinct"),
    [("one", 1, False, False), ("one", 1, True, False), ("two", 2, False, True)],
)
def test_episodes_take_turns_on_a_full_server(play, url, capsys, game, room, lockstep, distinct):
    task = settings(f"{url}/{game}", {"lockstep": lockstep})
    episodes = play(task, by_the_key, problems(2), group_size=3, distinct=distinct)
    assert [episode.reward.value for episode in episodes] == [1] * 6
    assert distinct or max(play.batches) == room
    assert capsys.readouterr().out.count(f"full at {room} session(s)") == 1


def test_a_server_that_others_fill_is_waited_for_but_not_for_ever(url):
    other, ours = Server(f"{url}/one", 60, 60), Server(f"{url}/one", 60, 0.1)
    with closing(other.connect(0)):
        assert ours.connect(0) is None
        with pytest.raises(StageError, match="no free session"):
            [ours.connect(0.3) for _ in range(3)]
    with closing(ours.connect(0.3)) as connection:
        assert connection.ask("reset", {"seed": 1})["done"] is False


def test_a_server_that_dies_or_is_absent_fails_the_stage(play, own_server):
    def stops_it(text):
        own_server.stop()
        return by_the_key(text)

    with pytest.raises(StageError, match=f"no OpenEnv server answers at {own_server.url}"):
        play(settings(f"{own_server.url}/doors"), stops_it)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(StageError, match=r"refused.*Start it"):
            play(settings(f"http://127.0.0.1:{unused.getsockname()[1]}"), [])


def test_a_reset_that_fails_loses_its_episode_and_one_that_always_does_fails_the_stage(play, url):
    lost, kept = play(settings(f"{url}/count"), ["5"], problems(broken=True) + problems())
    assert (lost.reward.value, "no such level" in lost.reward.error, kept.reward.value) == (None, True, 1.25)
    with pytest.raises(StageError, match="in a row failed, the last with: no such level"):
        play(settings(f"{url}/count"), [], problems(broken=True), group_size=70)


def test_an_environment_that_ignores_its_seed_is_pointed_out(play, url, capsys):
    play(settings(f"{url}/count", {"max_turns": 1}), lambda _: "1", problems(goal=0), group_size=2)
    assert "one seed gave two first observations" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [
        ("nothing", {}, "/schema: Not Found"),
        ("unbuilt", {}, "cannot start a session"),
        ("walk", {"observation": "gaol"}, "Did you mean goal"),
        ("shop", {"action": "json"}, "calls of MCP tools"),
    ],
)
def test_settings_that_do_not_suit_the_server_fail_the_stage(play, url, path, options, words):
    with pytest.raises(StageError, match=words):
        play(settings(f"{url}/{path}", **options), [])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"openenv": "localhost:8000"}, "no server's URL"),
        ({"action": "xml"}, "not one of auto"),
        ({"observation": "absent.py:show"}, "no file absent.py"),
    ],
)
def test_bad_settings_are_refused_without_a_server(options, words):
    with pytest.raises(ValidationError, match=words):
        settings("http://127.0.0.1:0", **options)
