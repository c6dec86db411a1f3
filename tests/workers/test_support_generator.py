import collections
import itertools
import re

from workers.data.generators.support import generate


def messages(split, rows=800, seed=0):
    return [problem.messages[-1]["content"] for problem in generate(split, rows, seed)]


def test_no_sentence_is_in_two_splits():
    sentences = [{re.sub(r"^(Hi|Hello|Hey)\. ", "", m) for m in messages(s)} for s in ("train", "validation", "test")]
    assert not any(one & other for one, other in itertools.combinations(sentences, 2))


def test_the_teams_are_balanced_and_named_in_the_system_message():
    problems = list(generate("test", 64, 0))
    assert list(collections.Counter(problem.answer for problem in problems).values()) == [8] * 8
    assert all(p.answer in p.messages[0]["content"] and p.demonstration[0]["content"] == p.answer for p in problems)


def test_the_seed_decides_the_messages_and_they_are_distinct():
    assert messages("train", 512) == messages("train", 512) != messages("train", 512, seed=1)
    assert len(set(messages("train", 512))) == 512
