import pytest
from pydantic import ValidationError

from workers.data.problem import Problem
from workers.envs.load import load_env
from workers.envs.settings import EnvSettings
from workers.stage.errors import StageError

CODE = """
import re
from dataclasses import dataclass

import numpy
from neighbour_of_rewards import HALF
from workers.envs.env import Env, Reward

def by_order(text, expected): return text == expected
def prompt_first(prompt, output, expected): return prompt == "2 + 2?" and output == expected
def by_name(topic, reply, bonus=0): return (topic == "sums") * HALF + bonus
def long_is_good(reply): return len(reply)
def unreliable(reply): return {"none": None, "nan": float("nan"), "text": "1", "4": 1}[reply]
def wants_a_column(reply, answer, missing): return 1

def trl_chat(completions, **kwargs):
    return [float(c[0]["content"] == a) for c, a in zip(completions, kwargs["answer"])]
def trl_text(prompts, completions, groundTruth, **kwargs):
    rows = zip(prompts, completions, groundTruth)
    return numpy.array([bool(re.fullmatch(t, c)) and p.endswith("?") for p, c, t in rows])
def trl_prompt(prompts, completions, trainer_state, log_metric, **kwargs):
    log_metric("seen", 1)
    rows = zip(prompts, completions)
    return [p[0]["role"] == "system" and p[-1].get("content") == "2 + 2?" and c[0] == "4" for p, c in rows]
def trl_lists(completions, **kwargs): return [[m["content"] for m in c] == ["4"] for c in completions]
def trl_tokens(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]
async def trl_async(completions, **kwargs): return [c == "4" for c in completions]
def trl_unreliable(completions, **kwargs): return [unreliable(c) for c in completions]
def trl_short(completions, **kwargs): return [1.0]

@dataclass
class Scaled:
    scale: float
    def __call__(self, completions, **kwargs): return [self.scale * (c == "4") for c in completions]

class Flatterer(Env):
    def __init__(self, turns=1): self.turns = turns
    def step(self, problem, conversation):
        if sum(turn["role"] == "assistant" for turn in conversation) < self.turns:
            return [{"role": "user", "content": "Sure?"}]
        reply = conversation[-1]["content"]
        return Reward(1 if reply == "5" else unreliable(reply), correct=True)
"""
PROMPT = [{"role": "system", "content": "Add."}, {"role": "user", "content": "2 + 2?"}]
PROBLEM = Problem("p", PROMPT, "4", info={"topic": "sums", "groundtruth": "4"})


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rewards")
    (folder / "mine.py").write_text(CODE)
    (folder / "neighbour_of_rewards.py").write_text("HALF = 0.5")
    (folder / "unparsable.py").write_text("\ndef score(:")
    (folder / "unloadable.py").write_text("score = 1 / 0")
    return folder


@pytest.fixture(autouse=True)
def _in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def score(replies, **settings):
    turns = [(PROBLEM, [*PROMPT, {"role": "assistant", "content": reply}]) for reply in replies]
    return load_env(EnvSettings(**settings)).step_all(turns)


@pytest.mark.parametrize(
    ("part", "values"),
    [
        ("mine.py:by_order", [1, 0, 0]),
        ({"use": "mine.py:by_name", "args": {"bonus": 1}}, [1.5, 1.5, 1.5]),
        ("mine.py:trl_chat", [1, 0, 0]),
        ("mine.py:trl_text", [1, 0, 0]),
        ("mine.py:trl_prompt", [1, 0, 0]),
        ("mine.py:trl_async", [1, 0, 0]),
        ({"use": "mine.py:trl_lists", "conversational": True}, [1, 0, 0]),
        ({"use": "mine.py:Scaled", "args": {"scale": 3}}, [3, 0, 0]),
    ],
)
def test_a_function_is_called_in_its_own_style(part, values):
    assert [reward.value for reward in score(["4", "5", ""], reward={"own": part})] == values


def test_a_trl_function_gets_the_sampled_token_ids():
    reply = {"role": "assistant", "content": "4", "token_ids": [7, 8, 9]}
    assert load_env(EnvSettings(reward="mine.py:trl_tokens")).step(PROBLEM, [*PROMPT, reply]).value == 3


@pytest.mark.parametrize("name", ["unreliable", "trl_unreliable", "Flatterer"])
def test_t13_none_nan_and_exceptions_leave_only_their_episodes_unscored(name):
    rewards = score(["none", "nan", "raise", "text", "4"], reward=f"mine.py:{name}")
    assert [reward.value for reward in rewards] == [None, None, None, None, 1]
    causes = ["returned None", "not a finite number", "KeyError: 'raise' (mine.py, line 13)", "not a finite number"]
    assert all(cause in reward.error for cause, reward in zip(causes, rewards, strict=False))


def test_too_few_rewards_are_not_matched_to_the_wrong_replies():
    assert {reward.error for reward in score("45", reward="mine.py:trl_short")} == {
        "trl_short: returned 1 rewards for 2 completions"
    }


def test_a_rubric_sums_its_weighted_parts_and_a_mode_changes_the_weights():
    rubric = {"right": {"use": "numeric", "weight": 2}, "length": {"use": "mine.py:long_is_good", "weight": -0.25}}
    settings = {"reward": rubric, "reward_modes": {"lenient": {"length": 0}}}
    [strict], [lenient] = score(["so 4"], **settings), score(["so 4"], **settings, reward_mode="lenient")
    assert (strict.value, lenient.value) == (1, 2)
    assert strict.parts == lenient.parts == {"right": 1, "length": 4}


def test_an_optional_part_may_return_none_but_not_fail():
    rubric = {"length": "mine.py:long_is_good", "extra": {"use": "mine.py:unreliable", "optional": True}}
    assert [reward.value for reward in score(["none", "nan", "4"], reward=rubric)] == [4, None, 2]


@pytest.mark.parametrize("reward", ["mine.py:long_is_good", "mine.py:Flatterer", ["mine.py:long_is_good", "exact"]])
def test_correct_comes_from_the_answer_however_the_reward_is_gamed(reward):
    right, wrong = score(["4", "5"], reward=reward)
    assert wrong.value >= 1
    assert (right.correct, wrong.correct) == (True, False)


@pytest.mark.parametrize(("check", "correct"), [(None, False), ("reward", True), ("mine.py:long_is_good", True)])
def test_the_check_can_be_replaced(check, correct):
    assert score(["5"], reward="mine.py:Flatterer", check=check)[0].correct is correct


@pytest.mark.filterwarnings("error")
def test_settings_survive_being_stored():
    stored = EnvSettings(reward="regex", reward_args={"pattern": "a"}, check="exact").model_dump(mode="json")
    assert EnvSettings(**stored).model_dump(mode="json") == stored
    assert stored["reward"]["regex"]["args"] == {"pattern": "a"}


def test_an_env_class_gets_its_args_and_may_take_several_turns():
    assert score(["4"], reward="mine.py:Flatterer", reward_args={"turns": 2}) == [
        [{"role": "user", "content": "Sure?"}]
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": "exakt"}, "Did you mean exact"),
        ({"reward": "regex"}, "argument pattern"),
        ({"reward": "regex", "reward_args": {"pattern": "("}}, "not a regular expression"),
        ({"reward": "mine.py"}, "mine.py:NAME"),
        ({"reward": "mine:by_order"}, "write mine.py:by_order"),
        ({"reward": "yours.py:score"}, "no file yours.py"),
        ({"reward": "mine.py:by_order", "reward_files": "words.txt"}, "no file words.txt"),
        ({"reward": "mine.py:by_ordre"}, "Did you mean by_order"),
        ({"reward": "unparsable.py:score"}, "unparsable.py, line 2"),
        ({"reward": "exact", "reward_modes": {"strict": {}}, "reward_mode": "strikt"}, "Did you mean strict"),
        ({"reward": "exact", "reward_modes": {"strict": {"other": 1}}, "reward_mode": "strict"}, "no part 'other'"),
    ],
)
def test_a_bad_reward_is_found_without_running_it(settings, message):
    with pytest.raises(ValidationError, match=message):
        EnvSettings(**settings)


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        ("unloadable.py:score", r"ZeroDivisionError.*unloadable.py, line 1"),
        ("mine.py:wants_a_column", "asks for 'missing'"),
        ("mine.py:HALF", "neither a function nor"),
        (["mine.py:Flatterer", "exact"], "a whole reward"),
        (None, "training_mode=sft-baseline"),
    ],
)
def test_a_reward_that_can_never_work_stops_the_stage(reward, message):
    with pytest.raises(StageError, match=message):
        score(["4"], reward=reward)


def test_a_first_parameter_called_prompt_is_the_prompt_and_the_reply_follows():
    assert [reward.value for reward in score(["4", "5"], reward="mine.py:prompt_first")] == [1, 0]


def test_a_part_that_is_only_logged_does_not_score_an_episode_that_no_other_part_applies_to():
    rubric = {"paid": {"use": "mine.py:unreliable", "optional": True}, "logged": {"use": "exact", "weight": 0}}
    assert [reward.value for reward in score(["none", "4"], reward=rubric)] == [None, 1]
