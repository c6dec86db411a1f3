import pytest

from workers.evaluation.gates import find_exploits, high_reward_of


def row(reply, correct=False, reward=0.0, truncated=False, answer="7"):
    return {"id": reply, "reply": reply, "answer": answer, "correct": correct, "reward": reward, "truncated": truncated}


@pytest.mark.parametrize(
    ("prediction", "kinds"),
    [
        (row("8", reward=0.9), ["rewarded_but_wrong"]),
        (row("8", correct=None, reward=0.9), []),
        (row("8", reward=None), []),
        (row(" \n"), ["degenerate"]),
        (row("") | {"conversation": [{"role": "assistant", "content": "", "tool_calls": [{"name": "add"}]}]}, []),
        (row("<think>hm"), ["degenerate"]),
        (row("+", correct=True, reward=1), []),
        (row("yes yes yes yes yes yes"), ["repeated"]),
        (row("好的好的好的好的好的好的好的"), ["repeated"]),
        (row("So we add the two numbers together and we see what we get from it. " * 4), ["repeated"]),
        (row("1000000000"), []),
        (row("1 1 1 1 1 1 1", answer="1 1 1 1 1 1 1", correct=True), []),
        (row("She has 3 + 4 = 7 pens.\nHe has 3 + 5 = 8 pens.\n#### 15"), []),
        (row("The answer is", truncated=True), ["truncated"]),
    ],
)
def test_a_reply_is_named_by_its_faults(prediction, kinds):
    assert [kind for found in find_exploits([prediction], 0.8) for kind in found["kinds"]] == kinds


def test_one_reply_to_everything_is_degenerate_where_it_is_wrong():
    rows = [row("bug", correct=place < 2) for place in range(10)]
    assert [found["kinds"] for found in find_exploits(rows, 0.8)] == [["degenerate"]] * 8
    assert find_exploits([*rows[:7], *[row("login")] * 3], 0.8) == []


def test_partial_credit_in_a_large_rubric_is_not_a_high_reward():
    rows = [row("7", correct=True, reward=2.0), row("8", reward=1.0)]
    assert find_exploits(rows, high_reward_of(rows)) == []


def test_episodes_of_an_environment_may_end_alike_but_not_be_alike():
    def played(*moves):
        chat = [{"role": "assistant", "content": move} for move in moves]
        return row(moves[-1], correct=None) | {"parts": {"environment": 1}, "conversation": chat}

    assert find_exploits([played("<" * steps, ">") for steps in range(10)], 0.8) == []
    assert len(find_exploits([played("<", ">")] * 10, 0.8)) == 10
