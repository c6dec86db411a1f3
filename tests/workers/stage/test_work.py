"""What the stages say that their work would come to without a budget's caps."""

import pytest

from workers.evaluation.settings import GenerationSettings
from workers.evaluation.workload import Sampled, Timed, sampling_work
from workers.methods.rl.workload import TimedBatch, uncapped_factors
from workers.sampling.uncapped import Pace, reply_growth
from workers.stage.work import SAME, Guess
from workers.training.method import Method
from workers.training.workload import Workload


def settings(**given):
    return GenerationSettings.model_construct(max_tokens=513, **given)


def test_replies_that_the_cap_cut_off_may_run_to_the_limit_and_an_untaught_model_will_reply_as_shown():
    cut = [(33, True)] * 4
    assert reply_growth(settings(token_cap=33), [(9, False)]) == SAME
    least, likely, most = reply_growth(settings(token_cap=33), cut)
    assert (least, most) == (1, 16)
    assert 3 < likely < 5
    assert reply_growth(settings(token_cap=33), cut, taught=[9]) == (0.25, 0.25, 16)


def test_more_problems_share_a_pass_and_warming_up_is_paid_once():
    pace = Pace()
    for tokens, seconds in ((100, 4), (100, 1)):
        pace.add(tokens, seconds, of_prompts=True)
    for rows in (8, 4):
        pace.add(rows, 1 + rows / 4, of_prompts=False)
    group = Sampled("test", Timed(9, 5, (0, 2)), done=8, total=8, uncapped=80, at_once=40, replies=[(3, False)])
    replies, prompts = sampling_work(settings(), [group], pace, taught=[])
    assert (prompts.seconds, prompts.uncapped) == (1, Guess.exactly(80))
    # Two batches of two passes, and ten times the rows.
    assert replies.seconds * replies.uncapped.likely / replies.done == pytest.approx(2 * 2 + 10 * 3)


def test_the_first_step_sets_no_rate_and_evaluations_are_counted_by_their_schedule():
    class Validated(Method):
        steps, batch = 100, None

        def evaluates_at(self, step):
            return step % 25 == 0 or step == 2

    steps, evaluations = Workload([9, 2], [5, 5]).work(Validated(), 2, "max_steps")
    assert (steps.seconds / steps.done, steps.uncapped.likely) == (2, 100)
    assert (evaluations.seconds / evaluations.done, evaluations.uncapped.likely) == (5, 6)


def test_rl_steps_that_trained_on_nothing_are_expected_to_once_the_policy_is_taught():
    idle = [TimedBatch(4, 3, [(10, False)], trained_share=0)] * 2
    assert uncapped_factors(settings(), idle, 4, taught=[])[0] == SAME
    step, reply = uncapped_factors(settings(), idle, 4, taught=[4])
    assert reply.likely == pytest.approx(1 / 3)
    assert step.least == pytest.approx(0.5)
    assert step.likely == pytest.approx((2 + 0.5 * (2.5 + 1)) / 4)
    assert step.most > 1
