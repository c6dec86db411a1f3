"""What a reward function's parameters get, and what it may return."""

import numpy
import pytest

from workers.data.problem import Problem
from workers.envs.answers import ByAnswerKind, Exact
from workers.envs.rubric import RubricEnv, RubricPart, by_answers
from workers.envs.user_rewards import FunctionScorer

PROMPT = [{"role": "user", "content": "PROMPT"}]
CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"city": "Graz"}}}


def turn(info=(), answer="GOLD", **reply):
    return Problem("p", PROMPT, answer, info=dict(info)), [*PROMPT, {"role": "assistant", "content": "REPLY"} | reply]


def received(signature, *turns):
    seen = []
    function = eval(f"lambda {signature}: seen.append(locals())", {"seen": seen})
    FunctionScorer("f", function, {}, conversational=False)(turns)
    return [seen[0][name.partition("=")[0]] for name in signature.split(", ") if name not in ("/", "**kwargs")]


@pytest.mark.parametrize(
    ("signature", "values"),
    [
        ("a, b", "REPLY GOLD"),
        ("text, expected", "REPLY GOLD"),
        ("text, y, /", "REPLY GOLD"),
        ("text, label", "REPLY column"),
        ("answer, expected", "REPLY GOLD"),
        ("answer, solution", "REPLY GOLD"),
        ("sql, gold_sql", "REPLY GOLD"),
        ("sql, answer", "REPLY GOLD"),
        ("answer", "REPLY"),
        ("prompt, answer", "PROMPT REPLY"),
        ("prompt, out, wanted", "PROMPT REPLY GOLD"),
        ("solution_str, ground_truth, method='strict'", "REPLY GOLD strict"),
        ("label, said", "column REPLY"),
        ("text, prediction", "column REPLY"),
        ("answer, guess", "GOLD REPLY"),
        ("expected, prediction", "GOLD REPLY"),
        ("expected, reply", "GOLD REPLY"),
        ("reference, hypothesis", "GOLD REPLY"),
        ("y_true, y_pred", "GOLD REPLY"),
        ("correct_answer, student_answer", "GOLD REPLY"),
        ("target, gold_target", "REPLY GOLD"),
        ("completion, target=''", "REPLY GOLD"),
        ("prediction, reference=None", "REPLY GOLD"),
        ("completion, target='short'", "REPLY short"),
        ("ground_truth, said", "GOLD REPLY"),
        ("label, said, expected", "column REPLY GOLD"),
        ("data_source='any', solution_str='', ground_truth=None, **kwargs", "any REPLY GOLD"),
    ],
)
def test_a_parameter_is_bound_by_its_name_and_else_by_its_place(signature, values):
    assert received(signature, turn(dict.fromkeys(("text", "label", "sql"), "column"))) == values.split()


@pytest.mark.parametrize(
    ("row", "values"),
    [
        ({"data_source": "maps", "ground_truth": 7}, ["maps", "REPLY", 7, {}]),
        ({"reward_model": {"ground_truth": ["a"]}, "extra_info": {"n": 1}}, ["", "REPLY", ["a"], {"n": 1}]),
        ({"reward_model": '{"ground_truth": "7"}', "extra_info": '{"n": 1}'}, ["", "REPLY", "7", {"n": 1}]),
        ({}, ["", "REPLY", "GOLD", {}]),
    ],
)
def test_a_function_written_for_verl_gets_what_verl_gives(row, values):
    assert received("data_source, solution_str, ground_truth, extra_info=None", turn(row)) == values
    assert received("data_source, solution, ground_truth, extra_info", turn(row)) == values
    batched = received("data_sources, solution_strs, ground_truths, extra_infos", turn(row), turn(row))
    assert batched == [[value, value] for value in values]


def test_a_function_may_ask_for_the_reasoning_and_the_calls(capsys):
    assert received("reasoning, tool_calls", turn()) == ["", []]
    assert received("reasoning, tool_calls", turn(reasoning_content="Hm.", tool_calls=[CALL])) == ["Hm.", [CALL]]
    assert received("reply, reasoning", turn(content="<think>Hm.</think>7")) == ["<think>Hm.</think>7", "Hm."]
    with_a_column = turn({"reasoning": "column"}, reasoning_content="Hm.")
    assert received("reply, reasoning, reply_reasoning", with_a_column) == ["REPLY", "column", "Hm."]
    assert "name the parameter reply_reasoning" in capsys.readouterr().err


def step(function, *turns):
    part = RubricPart("own", FunctionScorer("f", function, {}, conversational=False), 1, optional=False)
    return RubricEnv([part], by_answers).step_all(turns)


def test_a_mapping_counts_by_its_score_and_its_other_numbers_are_parts():
    [reward] = step(lambda reply: {"score": 0.5, "acc": numpy.True_, "pred": "7", "gap": float("nan")}, turn())
    assert (reward.value, reward.parts) == (0.5, {"own": 0.5, "own_acc": 1})
    [reward] = step(lambda reply: {"acc": 1}, turn())
    assert reward.value is None
    assert "'score'" in reward.error


def test_a_reply_of_only_tool_calls_is_not_empty():
    calling, silent = step(lambda tool_calls: len(tool_calls), turn(content="", tool_calls=[CALL]), turn(content=""))
    assert [(reward.value, reward.valid) for reward in (calling, silent)] == [(1, True), (0, False)]


@pytest.mark.parametrize("rule", [Exact(), ByAnswerKind()])
def test_a_demonstrated_call_is_matched_by_the_same_call_and_not_by_silence(rule):
    problem = Problem("p", PROMPT, demonstration=[{"role": "assistant", "content": "", "tool_calls": [CALL]}])
    other = CALL | {"function": {"name": "look_up", "arguments": {"city": "Linz"}}}
    replies = [{"tool_calls": [CALL | {"id": "1"}]}, {"tool_calls": [other]}, {}]
    rewards = rule([(problem, [{"role": "assistant", "content": ""} | reply]) for reply in replies])
    assert [reward.value for reward in rewards] == [1, 0, 0]


def test_a_batch_has_the_ground_truth_without_a_column_of_that_name():
    assert received("completions, ground_truth=None", turn())[1] == ["GOLD"]
