"""Written-out trajectories, played against an endpoint that says what each test has it say."""

import pytest
import yaml

from tests.orchestrator.harness import REPOSITORY
from tests.workers.provider import completion
from workers.data.problem import Problem
from workers.envs.load import load_env
from workers.envs.router.account import open_account
from workers.envs.router.actions import Step, read_action, read_reply
from workers.envs.router.settings import ApiOptions, RewardWeights
from workers.envs.settings import EnvSettings

PROBLEM = Problem("p", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "2 + 2?"}], "4")
# A tenth for any digit makes a wrong number partly right.
RUBRIC = {"right": "numeric", "digit": {"use": "regex", "args": {"pattern": r"^\d$"}, "weight": 0.1}}
DOWN = (500, {})
SURE, UNSURE, WRONG = "Answer: 4\nConfidence: high", "Answer: 50\nConfidence: low", "Answer: 50\nConfidence: high"
YES, NO = "Verdict: correct", "Verdict: incorrect"

# Each step is an action, with the worker's reply if it gets one. Each term stands with what it adds to the reward.
TRAJECTORIES = {
    "by the book": (
        ["plan ask a", ("@a", SURE), ("verify @b", YES), "finish"],
        "correct 7, plan_first .5, verify_finish 1, sig_correct .5, step_cost -.2, diversity 1.5, cross_verify 1, "
        "early_exit 1, intermediate_answer .3, clear_verification .2",
    ),
    "one call": (
        [("@a", SURE), "finish"],
        "correct 7, no_verify -.5, step_cost -.1, early_exit 1, single_model -1.5, intermediate_answer .3",
    ),
    "a guess that is partly right": (["finish 5"], "partial 1.5, no_verify -.5, step_cost -.05"),
    "no answer": (["finish"], "wrong -1.5, no_verify -.5, step_cost -.05"),
    "a warning ignored": (
        [("@a", WRONG), ("verify @a", NO), "finish"],
        "wrong -1.5, verify_finish 1, sig_ignored -1, step_cost -.15, single_model -1.5, clear_verification .2",
    ),
    "a warning heeded": (
        [("@a", WRONG), ("verify @b", NO), "plan again", ("@b", SURE), "finish"],
        "correct 7, no_verify -.5, sig_correct .5, step_cost -.25, plan_late -.5, diversity 1.5, cross_verify 1, "
        "error_recover 1, intermediate_answer .3, clear_verification .2",
    ),
    "a failure, then another worker": (
        [("@a", DOWN), ("@b", SURE), "finish"],
        "correct 7, no_verify -.5, step_cost -.15, early_exit 1, single_model -1.5, error_recover 1, "
        "intermediate_answer .3",
    ),
    "doubt, then another worker": (
        [("@a", UNSURE), ("@b", SURE), ("verify @a", "Hard to say."), "finish"],
        "correct 7, no_verify -.5, step_cost -.2, diversity 1.5, early_exit 1, intermediate_answer .3, "
        "low_confidence_switch .4",
    ),
    "the right answer thrown away": (
        [("@a", SURE), ("@b", WRONG), "hello", "@c", "finish"],
        "wrong -1.5, no_verify -.5, step_cost -.25, diversity 1.5, long_wrong -1, intermediate_answer .3",
    ),
    "stuck until the limit": (
        [("@a", UNSURE), ("@a", DOWN), ("@a", WRONG), ("@a", WRONG), ("verify @a", NO), ("@a", WRONG), "plan", "@b"],
        "wrong -1.5, step_cost -.4, max_step -2, repeat3 -.6, plan_late -.5, single_model -1.5, long_wrong -1, "
        "clear_verification .2, stuck_same_worker -.9",
    ),
}


def terms(text):
    return {name: float(value) for name, value in map(str.split, text.split(","))}


@pytest.fixture
def play(provider, tmp_path):
    def run(steps, **router):
        workers = {"a": provider.worker(about="sums"), "b": provider.worker()}
        with open_account(tmp_path, ApiOptions(retries=0)) as account:
            env = load_env(EnvSettings(reward=RUBRIC, router={"workers": workers, **router}), account)
            chat = env.start(PROBLEM)
            for action, *replies in (step if isinstance(step, tuple) else (step,) for step in steps):
                provider.script += [completion(reply) if isinstance(reply, str) else reply for reply in replies]
                chat.append({"role": "assistant", "content": action})
                if not isinstance(outcome := env.step(PROBLEM, chat), list):
                    return chat, outcome
                chat += outcome
            return chat, env.cut_off(PROBLEM, chat, "max_turns")

    return run


@pytest.mark.parametrize("name", TRAJECTORIES)
def test_a_trajectory_earns_exactly_its_terms(play, provider, name):
    steps, earned = TRAJECTORIES[name]
    _, reward = play(steps)
    assert reward.parts == pytest.approx(dict.fromkeys(RewardWeights.model_fields, 0) | terms(earned))
    assert reward.value == pytest.approx(sum(terms(earned).values()))
    assert reward.correct == ("correct" in terms(earned))
    assert len(provider.requests) == sum(isinstance(step, tuple) for step in steps)


def test_all_22_terms_are_tested_configured_and_defined_in_the_docs():
    defaults = RewardWeights().model_dump()
    assert len(defaults) == 22
    assert {name for _, earned in TRAJECTORIES.values() for name in terms(earned)} == set(defaults)
    config = yaml.safe_load((REPOSITORY / "conf/task/shared/router_defaults.yaml").read_text())
    assert config["router"]["rewards"] == defaults
    docs = (REPOSITORY / "docs/reference/settings.md").read_text()
    assert [name for name, weight in defaults.items() if f".{name}` | number | `{weight:g}" not in docs] == []


def test_a_weight_can_be_changed(play):
    assert play(["finish 5"], rewards={"partial": 3, "no_verify": 0})[1].value == pytest.approx(2.95)


def test_the_policy_sees_answers_and_failures_and_the_workers_see_the_task(play, provider):
    steps = [("@a", DOWN), ("@b in words", f"Two and two.\n{SURE}"), ("verify @a", YES), "finish"]
    chat, reward = play(steps, reply_characters=4)
    assert "@a (sums), @b." in chat[0]["content"]
    seen = [message["content"] for message in chat[1::2]]
    assert seen == ["2 + 2?", "@a failed: HTTP 500", "two.\n@b: 4 (high confidence)", "@a: correct"]
    assert (reward.answer, reward.valid, reward.diversity) == ("4", True, 1)
    _, asked, checked = (request["messages"] for request in provider.requests)
    assert asked[0] == PROBLEM.messages[0]
    assert asked[1]["content"].startswith("2 + 2?\n\nin words\n\n")
    assert "Proposed answer: 4\n" in checked[1]["content"]


@pytest.mark.parametrize(
    ("reply", "step"),
    [
        ("<think>@b</think> Call @A: add them", Step("call", "@a", "add them")),
        ("@a-2", Step("call", "@a-2")),
        ("Verify: @a.", Step("verify", "@a", answer="7")),
        ("FINISH.", Step("finish", answer="7")),
        ("finish: -3", Step("finish", answer="-3")),
        ("finish:.5", Step("finish", answer=".5")),
        *((reply, Step("invalid")) for reply in ("", "planet", "finished", "verify", "@ab", "I ask @a")),
    ],
)
def test_actions_are_read(reply, step):
    assert read_action(reply, ("@a", "@a-2"), [Step("call", "@a", answer="7")]) == step


@pytest.mark.parametrize(
    ("text", "answer", "confidence"),
    [
        ("So it is.\r\n\r\n**Answer:** 1,200\r\n**Confidence:** High.", "1,200", "high"),
        ("Answer: 3\nNo, wait.\n- **Final Answer**: 4.5, Confidence: low", "4.5", "low"),
        ("### Answer:\n12\nConfidence: medium", "12", None),
        ("<think>Answer: 1</think>It is \\boxed{9}.", "9", None),
        ("Paris", "Paris", None),
    ],
)
def test_replies_are_read_as_models_write_them(text, answer, confidence):
    step, _ = read_reply(Step("call", "@a"), text)
    assert (step.answer, step.confidence) == (answer, confidence)
