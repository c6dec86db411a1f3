import argparse

import pytest

from orchestrator.plan.argv import argument_words


@pytest.mark.parametrize(
    ("value", "template", "words"),
    [
        (2e-05, None, ["--my-name", "2e-05"]),
        (True, None, ["--my-name"]),
        (False, None, ["--no-my-name"]),
        (None, None, []),
        ([1, "a b"], None, ["--my-name", "1", "a b"]),
        ({"a": 1, "b": None}, None, ["--my-name", '{"a":1}']),
        (True, "--{name} {value}", ["--my_name", "true"]),
        ("a {name} b", "{name}={value}", ["my_name=a {name} b"]),
        ([1, 2], "{name}={value}", ["my_name=[1,2]"]),
        ([1, 2], "--{name} {value}", ["--my_name", "1", "2"]),
        (False, "hf", ["--my_name", "false"]),
        (None, "hf", []),
        (-1e-06, "hf", ["--my_name", "-0.000001"]),
        ("-x", "hf", ["--my_name=-x"]),
        (["q_proj", "v_proj"], "hf", ["--my_name", "q_proj", "v_proj"]),
        ({"a": False, "b": None}, "hf", ["--my_name", '{"a":false,"b":null}']),
    ],
)
def test_words_of_one_argument(value, template, words):
    assert argument_words("my_name", value, template) == words


@pytest.mark.parametrize("value", [-1e-06, -3, "-x", "--help"])
def test_argparse_reads_back_values_that_start_with_a_dash(value):
    parser = argparse.ArgumentParser()
    parser.add_argument("--x", type=type(value))
    assert parser.parse_args(argument_words("x", value, None)).x == value


def test_a_string_command_is_split_before_values_are_filled_in(argvs_of):
    sweep = """
    text: "it's two words; $(rm -rf x)"
    stages:
      a:
        cmd: echo ${text} 'a b' --x=${if:true, 1, 2} '|'
    """
    assert argvs_of(sweep)["default"] == ["echo", "it's two words; $(rm -rf x)", "a b", "--x=1", "|"]


def test_first_out_takes_the_first_enabled_stage_or_drops_the_flag(argvs_of):
    sweep = """
    stages:
      off_: {cmd: [x], enabled: false}
      on_: {cmd: [x]}
      a: {cmd: [x], args: {one: "${first_out:off_,on_}", two: "${first_out:off_}"}}
    """
    assert argvs_of(sweep)["default"] == ["x", "--one", "${out:on_}"]
