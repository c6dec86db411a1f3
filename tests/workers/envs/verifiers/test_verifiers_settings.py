import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from workers.data.problem import Problem
from workers.envs.episode_settings import EpisodeOptions
from workers.envs.settings import EnvSettings
from workers.envs.verifiers.planning import close_bridges, environment_findings
from workers.envs.verifiers.settings import VerifiersOptions
from workers.methods.rl.options import EvalEnvironment
from workers.stage.errors import StageError

OWN = {"verifiers": "me/mine", "python": "env/bin/python"}
TASK = {"environment": OWN, "reward": ["environment", "exact"], "episodes": {"max_turns": 3}}
LOCAL = {"agent": {"runtime": {"type": "subprocess"}}, "judge": {"base_url": "http://127.0.0.1:9/v1"}}
BASH = {"harness": {"id": "bash"}}
# Each is an environment, its settings, and a part of its refusal or None.
CONFIGS = [
    ("examples/pick-word", {"version": "0.1.0", "args": {"split": "test"}}, None),
    ("pick-word", {"version": "0.2"}, "has 0.1.0"),
    ("me/absent", {}, "is not installed"),
    ("older", {}, "`load_environment` of verifiers 0.3"),
    ("pick-word", {"args": {"spilt": "test"}}, "args has no 'spilt'. It takes agent,"),
    ("pick-word", {"args": {"split": "dev"}}, "args.split: Input should be 'train'"),
    ("pick-word", {"args": {"id": "user-sim"}}, "would play assistant and user"),
    ("pick-word", {"args": {"id": "user-sim", "user": {"client": {"type": "eval"}}}}, "for user.client.base_url"),
    ("pick-word", {"args": {"id": "user-sim", "user": {"client": {"type": "eval", **LOCAL["judge"]}}}}, None),
    ("pick-word", {"args": {"task": {"judges": [{"id": "reference"}]}}}, "for task.judges.0.base_url"),
    ("pick-word", {"args": {"agent": BASH}}, "the harness bash installs a program"),
    ("pick-word", {"args": {"agent": BASH | LOCAL["agent"]}}, "allow_host_code"),
    ("pick-word", {"args": {"agent": BASH}, "allow_host_code": True}, None),
    ("pick-word", {"args": {"agent": BASH | {"runtime": {"type": "docker"}}}}, None),
    ("runs-code", {}, "CodeTask.passes takes a `runtime`"),
    ("runs-code", {"allow_host_code": True}, None),
    ("hosted", {"args": {"agent": LOCAL["agent"]}}, "for judge.base_url"),
    ("hosted", {"args": {"judge": LOCAL["judge"]}}, "for agent.runtime.type"),
    ("hosted", {"args": LOCAL}, None),
    ("hosted", {"args": LOCAL | {"tools_in_code": True}}, "puts the tools Tools in prime"),
]


@pytest.fixture(autouse=True)
def _as_a_check_command_ends():
    yield
    close_bridges()


def findings(**environment):
    return list(environment_findings(EnvSettings(reward="environment", environment=environment)))


def test_planning_refuses_what_is_missing_or_unnamed_and_keys_the_rest(python, site):
    for name, given, refusal in CONFIGS:
        first = findings(verifiers=name, python=python, **given)[0]
        assert refusal in first.get("message", "") if refusal else "inputs" in first, (name, given, first)

    inputs, *notices = findings(verifiers="unruly", python=python)
    assert inputs == {"inputs": [str(site / "unruly.py")]}
    assert "ignores top_p=0.5" in notices[-1]["notice"]
    installed = findings(verifiers="pick-word", python=python)[0]["inputs"]
    assert {Path(path).name for path in installed} == {"pick_word.py", "guess_number.py", "stock_lookup.py", "METADATA"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"python": "absent/python"}, "there is no interpreter absent/python"),
        ({"python": "false"}, "ended with code 1"),
        ({"secrets": ["ABSENT_KEY"]}, "ABSENT_KEY, which is not set"),
        ({}, f"{sys.executable} has no verifiers"),
    ],
)
def test_an_interpreter_that_will_not_do_is_named_at_planning_time(given, message):
    [finding] = findings(verifiers="me/mine", **given)
    assert finding["argument"] == "environment"
    assert message in finding["message"]


def test_a_version_may_follow_the_name():
    assert VerifiersOptions(verifiers="me/mine@1.2") == VerifiersOptions(verifiers="me/mine", version=1.2)
    with pytest.raises(ValidationError, match="disagree"):
        VerifiersOptions(verifiers="me/mine@1.2", version="1.3")


def test_a_row_of_other_data_is_not_played():
    with pytest.raises(StageError, match="not one of the tasks of me/mine"):
        VerifiersOptions(**OWN).factory(EpisodeOptions()).session(Problem("row", []))


def test_the_address_of_a_service_is_not_recorded():
    def recorded(url):
        own = OWN | {"args": {"judge": {"base_url": url}}}
        entries = (EvalEnvironment(args={"environment": each}) for each in (own, {"openenv": url}))
        return [each.keyed_values() for each in (VerifiersOptions(**own), *entries)]

    assert recorded("http://127.0.0.1:4001/v1") == recorded("http://127.0.0.1:4002/v1")
    assert recorded("https://one.example/v1")[0] != recorded("https://two.example/v1")[0]


@pytest.mark.parametrize(
    ("args", "environment", "parts", "max_turns"),
    [
        ({}, "me/mine", ["environment", "exact"], 3),
        ({"reward": "numeric"}, "me/mine", ["numeric"], 3),
        ({"environment": {"verifiers": "me/other"}}, "me/other", ["environment"], 3),
        ({"environment": None, "reward": "numeric"}, None, ["numeric"], None),
        ({"tools": "json:dumps", "reward": "numeric"}, None, ["numeric"], 3),
    ],
)
def test_an_entry_of_rl_inherits_what_it_does_not_replace(args, environment, parts, max_turns):
    scoring = EvalEnvironment(args=args).scoring(EnvSettings(**TASK))
    assert scoring.environment == (environment and VerifiersOptions(**OWN | {"verifiers": environment}))
    assert (list(scoring.reward), scoring.episodes and scoring.episodes.max_turns) == (parts, max_turns)


def test_a_split_is_not_ignored_beside_an_environment_with_its_own_problems():
    with pytest.raises(ValidationError, match="brings its own problems"):
        EvalEnvironment(split="test", args={"environment": OWN})
