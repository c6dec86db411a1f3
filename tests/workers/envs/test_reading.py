"""Numbers, formulas and choices, as models and data sets write them."""

import psutil
import pytest

from workers.data.problem import Problem
from workers.envs.answers import ByAnswerKind, Exact, Math, Numeric
from workers.envs.env import concurrently


def judge(rule, answer, reply):
    return rule([(Problem("", [], answer), [{"role": "assistant", "content": reply}])])[0]


def cases(table):
    """Each line is an answer, a reply and its reward, between double bars."""
    rows = [line.split(" || ") for line in table.strip().split("\n")]
    return [(answer, reply.replace("⏎", "\n"), int(value)) for answer, reply, value in rows]


NUMBERS = r"""
3 || \boxed{3\sqrt{2}} || 0
2 || \boxed{3\sqrt{2}} || 0
2 || So it is $3\sqrt 2$. || 0
2 || It is 3√2 || 0
2 || It is sqrt(2) || 0
3 || The answer is 3 \pi. || 0
3 || The answer is 3π || 0
3 || <answer>3x</answer> || 0
3 || \boxed{3 x} || 0
3 || \boxed{3ab} || 0
3 || \boxed{3 k} || 0
3 || \boxed{3 e^{x}} || 0
3 || \boxed{3/m} || 0
3 || \boxed{P(3)} || 0
3 || \boxed{\sqrt[3]{x}} || 0
3 || The answer is (3, \infty) || 0
3 m/s || \boxed{3 \text{ m}/s} || 1
$3 a day || \boxed{\textbf{(B) } 3} || 1
3 || \boxed{3m^2 + n} || 0
1 || We get x + 1 || 0
1 || We get $2x-1$ || 0
3 || \boxed{3+4i} || 0
3 || #### 3^5 || 0
5 || That is 3^5 || 0
3 || That is 3² || 0
2 || That is x^2 || 0
2 || \boxed{e^{2}} || 0
5 || \boxed{5!} || 0
8 || \boxed{\frac{\pi}{8}} || 0
8 || \boxed{\frac{8}{x}} || 0
8 || It is \frac{x}{8} || 0
8 || It is \pi/8 || 0
0.5 || \boxed{\frac{1}{2}\pi} || 0
0.5 || \boxed{\sqrt{\frac{1}{2}}} || 0
1 || \boxed{[1, 4)} || 0
4 || The point is (1, 4). || 0
1 || The answer is (1, 4). || 0
1 || \boxed{1, 4} || 0
1 || The answer is 1 or 4. || 0
4 || \boxed{x=1, y=4} || 0
4 || \boxed{x \le 4} || 0
4 || The answer is x >= 4 || 0
4 || So x > 4 || 0
4 || \boxed{\pm 4} || 0
4 || \boxed{\{4\}} || 0
3 || \boxed{3:4} || 0
3 || \boxed{\log_2 3} || 0
101 || \boxed{101_2} || 0
0 || \boxed{0.\overline{6}} || 0
2 || \boxed{(2)^3} || 0
2 || \boxed{2(x+1)} || 0
3 || After 3 steps, \boxed{\pi} || 0
2 || \boxed{2\text{ h }30\text{ min}} || 0
2 || The answer is 2 1/2 || 0
2.5 || The answer is 2 1/2 || 1
2.5 || It takes 2½ hours. || 1
-2.5 || \boxed{-2\tfrac12} || 1
2\frac{1}{2} || 2.5 || 1
243 || \boxed{3^5} || 1
1500 || \boxed{1.5 \times 10^3} || 1
1500 || The answer is 1 500. || 1
0.4 || 1/2.5 || 1
36\text{ cm}^2 || The area is 36 cm^2. || 1
36 || The area is $36\,\mathrm{cm}^{2}$ || 1
36 || The area is 36 m². || 1
60^\circ || \boxed{60^{\circ}} || 1
60\% || \boxed{60\%} || 1
\$60 || It is **$60**/day! || 1
\boxed{60} || The answer is 60! || 1
x = 60 || \boxed{x = 60} || 1
60 || {"total": 60} || 1
60 || <b>60</b> || 1
60 || 6 * 10 = <<6*10=60>>60 || 1
60 || Total -> 60kg || 1
60 || Total:⏎- 60 a day || 1
60 || The answer is 60, 5 more than before. || 1
60 || The answer is 60 (6 * 10). || 1
60 || The answer is 60 - a round number. || 1
60 || It goes at 60 km/h || 1
60 || It is \(\approx 60\). || 1
60 || I put it in \boxed{}: 60 || 1
0.5 || The answer is 0.5 or 50%. || 1
She buys 6 boxes of 10 pens, so 60 pens. || 60 || 1
60 || #### 1: Count the pens⏎6 boxes hold 60 || 1
1 || #### 1: Count the pens⏎6 boxes hold 60 || 0
1 || #### 1: Count the pens || 0
60 || #### 1 - Count⏎6 boxes hold 60 || 1
60 || #### 1.1 Count the pens⏎6 boxes hold 60 || 1
60 || #### 6 boxes⏎The answer is 60. || 1
60 || They hold 60.⏎#### 2: Check it⏎Fine. || 1
60 || #### 60 pens⏎That took 2 steps. || 1
"""


@pytest.mark.parametrize(("answer", "reply", "value"), cases(NUMBERS))
def test_numeric_reads_a_whole_number_and_never_a_piece_of_an_expression(answer, reply, value):
    assert judge(Numeric(), answer, reply).value == value


@pytest.mark.parametrize(
    "answer",
    [
        r"3\sqrt{2}",
        r"\frac{\pi}{8}",
        "[1,4)",
        "1, 4",
        "3-5",
        "3-",
        "2x",
        "x^2+y^2=1",
        "3:4",
        "5!",
        r"So $\boxed{2\pi}$.",
    ],
)
def test_numeric_refuses_an_answer_that_is_an_expression_and_points_to_math(answer):
    reward = judge(Numeric(), answer, answer)
    assert reward.value is None
    assert "task.reward=math" in reward.error


FORMULAS = r"""
3\sqrt{2} || Thus $\boxed{\sqrt{18}}$. || 1
3\sqrt{2} || 3\sqrt2 || 1
3\sqrt{2} || The answer is 3\sqrt{2} because 9 * 2 = 18. || 1
3\sqrt{2} || It comes to 3*sqrt(2) in all. || 1
3\sqrt{2} || It is 3√2. || 1
3\sqrt{2} || \boxed{2} || 0
3\sqrt{2} || <think>\boxed{3\sqrt{2}}</think>No idea. || 0
\frac{\pi}{8} || <answer>\pi/8</answer> || 1
\frac{\pi}{8} || So we get⏎\[⏎\dfrac{\pi}{8}⏎\] || 1
\frac{\pi}{8} || \boxed{8} || 0
[1,4) || \boxed{\left[1, 4\right)} || 1
[1,4) || \boxed{(1,4)} || 0
(1,4) || \boxed{(4,1)} || 0
x^2+2x+1 || The answer is $(x+1)^2$. || 1
$2ab$ || \boxed{2} || 0
$2ab$ || \boxed{2ba} || 1
2\pi || \boxed{2} or \boxed{2\pi} || 0
2\pi || First \boxed{2}. That is wrong, so \boxed{2\pi} || 1
\pm 2 || \boxed{2} || 0
\{1, 2\} || $x = \boxed{2}$ and $x = \boxed{1}$ || 1
36\text{ cm}^2 || \boxed{36} || 1
60^\circ || It is 60 degrees. || 1
60\% || \boxed{60} || 1
60\% || \boxed{0.6} || 1
60\% || \boxed{6\%} || 0
4 || \boxed{\sqrt{16}} || 1
4-3i || \boxed{-3i+4} || 1
Halve it to get $\boxed{\frac{1}{2}}$. || **0.5** || 1
2\frac{1}{2} || \boxed{\frac52} || 1
\text{even} || \boxed{\text{Even}} || 1
\text{even} || \boxed{\text{odd}} || 0
\begin{pmatrix} 1 \\ 2 \end{pmatrix} || \boxed{\begin{pmatrix}1\\2\end{pmatrix}} || 1
\begin{pmatrix} 1 \\ 2 \end{pmatrix} || \boxed{\begin{pmatrix}2\\1\end{pmatrix}} || 0
"""
PLAIN_NUMBERS = r"""
3 || The answer is 3\sqrt{2} || 0
3 || \boxed{3\pi} || 0
3 || \boxed{3t} || 0
1,500 || She pays 3 * 500 = $1,500 a month. || 1
1500 || 1.5e3 || 1
17_8 || \boxed{17_9} || 0
5 || The answer is 5 (2 + 3). || 1
5 || In all:⏎- 5 || 1
0.0000002 || \boxed{0.0000001} || 0
"""


@pytest.mark.parametrize(("answer", "reply", "value"), cases(FORMULAS) + cases(PLAIN_NUMBERS))
def test_math_compares_what_the_formulas_mean(answer, reply, value):
    assert judge(Math(), answer, reply).value == value


@pytest.mark.parametrize(("answer", "reply", "value"), cases(FORMULAS))
def test_the_default_check_judges_formulas_too(answer, reply, value):
    assert judge(ByAnswerKind(), answer, reply).correct is bool(value)


@pytest.mark.parametrize("answer", [r"\frac{1}{", "see the proof of lemma 3", "2 +* ("])
@pytest.mark.parametrize("reply", ["", "3", None])
def test_math_leaves_an_answer_that_it_cannot_read_unscored(answer, reply):
    reward = judge(Math(), answer, answer if reply is None else reply)
    assert reward.value is None
    assert "cannot be read as mathematics" in reward.error


def test_a_tower_of_powers_is_wrong_in_any_thread_and_leaves_nothing_running():
    replies = [r"\boxed{7}", r"\boxed{9^{9^{9^{9}}}}", r"\boxed{\sqrt{49}}", "8"]
    rewards = concurrently(lambda reply: judge(Math(timeout=1), "7", reply), replies, 4)
    assert [(reward.value, reward.valid) for reward in rewards] == [(1, True), (0, False), (1, True), (0, True)]
    servers = [child for child in psutil.Process().children(recursive=True) if "math_server" in str(child.cmdline())]
    assert len(servers) == 2  # the one that forks, and its one fork, which has just answered


CHOICES = r"""
B || The answer is (B). || 1
B || B) copper || 1
B || (B) vitamin A || 1
B || B. Copper conducts. || 1
B || **B** || 1
B || \boxed{\textbf{(B)}} || 1
B || <answer>B</answer> || 1
B || A is too soft.⏎**Answer:** B || 1
B || The correct option is B, not A or C. || 1
B || The answer is option B. A is too soft. || 1
B || A) is too soft.⏎C) melts.⏎So the answer is $B$ || 1
B || Copper conducts best.⏎⏎B || 1
(B) || B || 1
b || The answer is (b). || 1
A || The answer is A because it floats. || 1
B || The answer is (D). || 0
B || D) vitamin B || 0
B || Because it floats. || 0
B || The answer is not B. || 0
B || B is wrong. || 0
A || A metal. || 0
A || The answer is a metal. || 0
I || Answer: I do not know. || 0
B || B or D || 0
B || D or B || 0
B || B, D || 0
B || The answer is B or D. || 0
B || The answer is (B) or (D). || 0
B || Answer: B/D || 0
B || Answer: B and D || 0
B || The answer is B. Or maybe D. || 0
B || B) copper or D) zinc || 0
B || \boxed{D} or \boxed{B} || 0
B || \boxed{B, D} || 0
B || \boxed{B \text{ or } D} || 0
b || (b) or (d) || 0
e || \boxed{e^2} || 0
B || Answer: 'B' || 1
B || Lead is soft. I choose B. || 1
B || The answer is copper (B). || 1
B || So B is the correct option. || 1
B || It cannot be (B). || 0
B || It is (B) or (D). || 0
B || It is one of (B), (D). || 0
B || Q: Which?⏎A: B || 1
A || A) lead⏎B) copper⏎C) zinc || 0
A || Answer:⏎A) lead⏎B) copper || 0
A || A) lead B) copper C) zinc || 0
"""


@pytest.mark.parametrize("rule", [Exact(), ByAnswerKind()], ids=["exact", "default check"])
@pytest.mark.parametrize(("answer", "reply", "value"), cases(CHOICES))
def test_a_letter_is_right_if_it_is_the_one_pick(rule, answer, reply, value):
    assert judge(rule, answer, reply).value == value


def test_only_the_default_check_and_ignore_case_take_a_letter_in_the_other_case():
    rules = (Exact(), Exact(ignore_case=True), ByAnswerKind())
    assert [judge(rule, "B", "The answer is (b)").value for rule in rules] == [0, 1, 1]


@pytest.mark.parametrize(
    ("rule", "answer", "reply", "value"),
    [
        (Exact(), "A", "(A) is wrong, so (C).", 0),
        (Exact(), "A", "A) Oak is too heavy, so it must be pine (C).", 0),
        (Exact(), "A", "A) Oak is not light.", 1),
        (Exact(), "A", "A) Oak. So it is not (C).", 1),
        (Exact(), "A", "A) Oak is heavy, so it must be (A).", 1),
        (Numeric(), "7", "The answer is not 7, it is 9", 0),
        (Numeric(), "9", "The answer is not 7, it is 9", 1),
        (ByAnswerKind(), "not spam", "The answer is not spam", 1),
        (Numeric(), "7", "So __7__", 1),
        (Numeric(), "7", "The tram is 7x faster", 1),
        (Math(), "east", r"\boxed{seat}", 0),
        (Math(), "east", r"\boxed{\text{East}}", 1),
        (Math(), "BCA", r"\boxed{ABC}", 0),
        (Math(), "xyz", r"\boxed{zyx}", 1),
        (Math(), "4:30", r"\boxed{2:15}", 0),
        (Math(), "1:2", r"\boxed{2:4}", 1),
        (Math(), r"\frac{1}{2^{99}}", r"\boxed{\frac{1}{2^{98}}}", 0),
        (Math(), r"\frac{1}{2^{99}}", r"\boxed{2^{-99}}", 1),
    ],
)
def test_what_only_looks_like_the_answer_is_told_from_it(rule, answer, reply, value):
    assert judge(rule, answer, reply).value == value
