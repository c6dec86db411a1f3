import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.orchestrator.harness import REPOSITORY, command_line, is_alive, until
from workers.envs.load import load_env, load_opening
from workers.envs.settings import EnvSettings
from workers.envs.verifiers.settings import VerifiersOptions
from workers.sampling.episode import Limits
from workers.sampling.rollout import rollout
from workers.sampling.sampler import Completion
from workers.stage.errors import StageError

STAGE = """
import os, sys
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings

task = EnvSettings(reward="environment", environment={"verifiers": "stock-lookup", "python": sys.argv[1]})
problem = task.environment.problems()[0]
session = load_env(task).session(problem)
session.open(problem.messages)
call = {"type": "function", "function": {"name": "stock_count", "arguments": {"item": "bolts"}}}
session.step([{"role": "assistant", "content": "", "tool_calls": [call]}])
print(session.step([{"role": "assistant", "content": "41"}]).value, flush=True)
sys.stdin.read()
os.kill(os.getpid(), 9)
"""


class Scripted:
    """Spells its replies a character at a time, which is not how their text would be encoded."""

    def __init__(self, renderer, say):
        self.renderer, self.say, self.drawn = renderer, say, []

    def sample(self, requests, temperature):
        tokenizer, replies = self.renderer.tokenizer, []
        for request in requests:
            text = self.say(tokenizer.decode(request.prompt))
            tokens = [token for each in text for token in tokenizer.encode(each, add_special_tokens=False)]
            tokens = [*tokens, self.renderer.end_id][: request.max_tokens]
            replies.append(Completion(tokens, [-1.0] * len(tokens), "stop" if len(tokens) > len(text) else "length"))
            self.drawn.append(request.prompt + tokens)
        return replies


@pytest.fixture
def policy(make_policy):
    return make_policy()


@pytest.fixture
def play(python, policy):
    """Returns each problem's episode, having checked that it trains exactly what was sampled."""

    def play(name, say, problems=None, limits=(80, 2000), episodes=None, **options):
        environment = {"verifiers": name, "python": python} | options
        task = EnvSettings(reward="environment", environment=environment, episodes=episodes)
        env, sampler = load_env(task), Scripted(policy.renderer, say)
        stack.callback(env.close)
        problems = problems or task.environment.problems()
        groups = rollout(problems, env, sampler, policy.renderer, Limits(*limits), seeds=[each.id for each in problems])
        for [episode] in groups:
            sample = episode.as_sample(1.0)
            assert [sample.tokens[at] for at in episode.sampled] == [t for r in episode.replies for t in r.tokens]
            assert sample.tokens[: episode.sampled[-1] + 1] in sampler.drawn
        return [episode for [episode] in groups]

    with ExitStack() as stack:
        yield play


def bridges():
    return [each for each in psutil.Process().children() if "bridge_main" in command_line(each)]


def test_one_turn_is_scored_by_the_environment_also_when_it_is_reworded(play, python):
    first, second, third = VerifiersOptions(verifiers="examples/pick-word", python=python, tasks=3).problems()
    third = replace(third, messages=[third.messages[0], {"role": "user", "content": "Reworded"}])
    right = first.info["right"]
    episodes = play("examples/pick-word", lambda _: right, [first, second, third], tasks=3)
    assert [each.reward.value for each in episodes] == [float(each.problem.info["right"] == right) for each in episodes]
    assert episodes[0].reward.parts == {"environment": 1, "environment_picked": 1, "environment_characters": len(right)}
    assert (episodes[0].reward.correct, episodes[1].reward.correct) == (True, False)
    assert [each.conversation[:2] for each in episodes] == [each.messages for each in (first, second, third)]
    assert len(bridges()) == 1


def test_many_games_of_several_turns_share_one_process_and_are_scored_when_cut_off(play, policy):
    def count_up(prompt):
        return f"the {1 + prompt.count('Higher')}"

    games = play("guess-number", count_up, tasks=96)
    assert len({each.problem.id for each in games}) == len({str(each.problem.messages) for each in games}) == 96
    for game in games:
        turns = min(4, number := game.problem.info["number"])
        assert (len(game.replies), game.reward.value) == (turns, pytest.approx(1 - (number - turns) / 9))
        asked = [message["content"] for message in game.conversation if message["role"] == "user"]
        assert asked == ["Guess my number, from 1 to 9."] + ["Higher."] * (turns - 1)

    long = next(game for game in games if game.problem.info["number"] == 7)
    system = {"role": "system", "content": "Be brief."}
    [by_turns] = play(
        "guess-number",
        count_up,
        [replace(long.problem, messages=[system, *long.problem.messages])],
        episodes={"max_turns": 2},
        tasks=96,
    )
    [by_length] = play("guess-number", count_up, [long.problem], (8, long.starts[2].token), tasks=96)
    assert by_turns.conversation[0] == system
    for cut, limit in ((by_turns, "max_turns"), (by_length, "max_length")):
        assert (cut.stop_reason, cut.reward.value, cut.reward.correct) == (limit, pytest.approx(4 / 9), False)
    assert len(bridges()) == 1


def test_the_environments_tool_is_offered_called_and_answered(play, python, policy):
    task = EnvSettings(reward="environment", environment={"verifiers": "stock-lookup", "python": python})
    opening = load_opening(task)(task.environment.problems()[0])
    assert [tool["function"]["name"] for tool in opening[0]["tools"]] == ["stock_count"]

    def call(name, item):
        made = {"type": "function", "function": {"name": name, "arguments": {"item": item}}}
        [sample] = policy.renderer.supervised_samples(
            opening, [{"role": "assistant", "content": "", "tool_calls": [made]}]
        )
        return policy.renderer.tokenizer.decode(sample.tokens[len(policy.renderer.prompt(opening)) : -1])

    calls = {"bolts": ("stock_count", "bolts"), "nuts": ("stock_count", "nuts")}
    calls |= {"washers": ("stock_count", "gears"), "screws": ("bash", "screws")}

    def look_up(prompt):
        item, after = re.search(r"How many (bolts|nuts|washers|screws)\?(.*)", prompt, re.DOTALL).groups()
        return "".join(re.findall(r"\d+", after)[:1]) if '"item"' in after else call(*calls[item])

    episodes = play("stock-lookup", look_up, limits=(200, 2000))
    assert [each.reward.value for each in episodes] == [1, 1, 0, 0]
    results = [each.conversation[2] for each in episodes]
    assert results[0] == {"role": "tool", "name": "stock_count", "content": "41"}
    assert "Error" in results[2]["content"]
    assert "unknown tool 'bash'" in results[3]["content"]


def test_an_episode_that_cannot_be_trained_is_unscored_and_a_dead_process_fails_the_stage(
    play, python, site, monkeypatch, capfd
):
    for name in ("PRIME_API_KEY", "MY_TOKEN", "COLOUR"):
        monkeypatch.setenv(name, "stand-in")
    named = {"secrets": ["MY_TOKEN"]}
    *problems, hangs, dies = VerifiersOptions(verifiers="unruly", python=python, **named).problems()
    episodes = play("unruly", lambda prompt: "Yes" * 9 if "truncated" in prompt else "Yes", problems, (9, 999), **named)
    rewards = {each.conversation[0]["content"]: each.reward for each in episodes}
    assert (rewards["behaves"].value, rewards["behaves"].parts["environment_paid"]) == (1, 0.5)
    assert rewards["streams"].parts["environment_heard"] == 1
    reasons = {"raises": "no such table", "rewrites": "rewrote the chat's history", "twice": "more than once"}
    for way, reason in (reasons | {"unpaid": "without a reward", "judged": "hosted default is turned off"}).items():
        assert rewards[way].value is None
        assert reason in rewards[way].error
    seen = [rewards["secrets"].parts[f"environment_{name}"] for name in ("PRIME_API_KEY", "MY_TOKEN", "COLOUR")]
    assert (seen, rewards["truncated"].parts["environment_truncated"]) == ([0, 1, 1], 1)
    assert capfd.readouterr().err.count("top_p") == 1

    [late] = play("unruly", lambda _: "Yes", [hangs], episodes={"timeout": 1}, **named)
    assert (late.stop_reason, late.reward.value) == ("timeout", None)
    with pytest.raises(StageError, match="tasks are not those that were stored"):
        play("unruly", lambda _: "Yes", [replace(dies, info=dies.info | {"task_key": "other"})], **named)
    with pytest.raises(StageError, match="ended with code 3"):
        play("unruly", lambda _: "Yes", [dies], **named)


def test_a_default_run_connects_only_to_loopback_installs_nothing_and_ends_with_a_killed_stage(python, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("needs strace")
    log = tmp_path / "calls"
    traced = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto,sendmmsg,bind,execve", "-o", log]
    argv = [*traced, sys.executable, "-c", STAGE, python]
    with subprocess.Popen(argv, cwd=REPOSITORY, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as stage:
        assert stage.stdout.readline() == "1.0\n"
        family = psutil.Process(stage.pid).children(recursive=True)
        assert len(family) == 3  # The stage, the environment and its tool server.
        stage.stdin.close()
        until(lambda: not any(map(is_alive, family)), seconds=30)
    calls = log.read_text()
    assert set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', calls)) - {"::1"} == {"127.0.0.1"}
    assert "htons(53)" not in calls
    programs = {Path(path).name for path in re.findall(r'execve\("([^"]+)"', calls)}
    assert programs - {"git"} == {"python"}  # verifiers asks git whether it is itself a checkout.
    assert not re.search(r'"(pip|uv)"', calls)
