import random
import time
from dataclasses import replace
from statistics import fmean

import pytest

from benchmarks.early_answers import ESTIMATES, plain_sweep, random_sweep, ratios
from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.jobs import Job
from orchestrator.run.scheduling.placement import Machine, Service
from orchestrator.run.scheduling.protocol import Succeeded
from orchestrator.run.scheduling.queue import MOST_OVERTAKES
from tests.orchestrator.run.test_scheduler import BOX, SMALL, World

GPU, CPU = Resources(gpus=1), Resources()


def trial(name, *requests, seconds=1):
    """A stage for each request, one after another: a0, a1 and so on."""
    return [
        Job(f"{name}{n}", (f"{name}{n - 1}",) if n else (), request, 0, seconds, trials=(name,))
        for n, request in enumerate(requests)
    ]


@pytest.mark.parametrize("estimates", ["exact", "unknown"])
@pytest.mark.parametrize("slots", [1, 2, 4])
@pytest.mark.parametrize("rounds", [1, 2, 3, 6])
def test_equal_trials_score_sooner_and_take_no_longer(estimates, slots, rounds):
    times = ratios(plain_sweep(rounds * slots, slots), estimates, random.Random(0))
    assert times.total <= 1
    assert times.first_score <= 1 / rounds + 0.05


@pytest.mark.parametrize("estimates", ESTIMATES)
def test_random_sweeps_score_sooner_and_take_about_as_long(estimates):
    chance = random.Random(0)
    times = [ratios(random_sweep(chance, slots), estimates, chance) for slots in (1, 2, 2, 3, 4, 4)]
    assert fmean(each.first_score for each in times) < 0.6
    assert fmean(each.total for each in times) < 1.02


@pytest.mark.parametrize(
    "asked", [GPU, Resources(gpus=0.6), Resources(gpus=1, gpu_memory=50), Resources(cpus=2)], ids=str
)
def test_with_one_slot_trials_finish_one_after_another(asked):
    machine = Machine("one", "one", {"CPU": 3, "GPU": 1}, card_bytes=(80,))
    jobs = [job for name in "cab" for job in trial(name, asked, asked, asked)]
    assert World(jobs, (machine,)).succeed_one_by_one() == [job.id for job in jobs]


def test_stages_that_follow_on_cpus_do_not_make_the_next_trial_urgent():
    jobs = [job for name in "ab" for job in trial(name, GPU, GPU, GPU, CPU, CPU, CPU)]
    order = World(jobs, (SMALL,)).succeed_one_by_one()
    assert order[:3] == ["a0", "a1", "a2"]


def test_a_shorter_run_of_a_chain_is_evaluated_before_the_longer_ones_go_on():
    jobs = []
    for steps, after in ((400, ("rl200",)), (200, ("rl100",)), (100, ())):
        jobs += [Job(f"rl{steps}", (), GPU, after=after, trials=(str(steps),))]
        jobs += [Job(f"eval{steps}", (f"rl{steps}",), GPU, trials=(str(steps),))]
    assert World(jobs, (SMALL,)).succeed_one_by_one() == ["rl100", "eval100", "rl200", "eval200", "rl400", "eval400"]


def test_a_late_trial_with_a_long_path_starts_in_time():
    world = World([job for name in "abcd" for job in trial(name, GPU, GPU)], (BOX,))
    world.add(trial("z", GPU, GPU, seconds=50))
    world.tick(0)
    assert list(world.running) == ["z0", "a0"]


def test_a_later_trial_waits_its_turn_and_a_shared_stage_takes_its_first_trials():
    first, second = trial("a", GPU, GPU), trial("b", GPU, GPU)
    world = World([*first, *second], (SMALL,))
    world.add([*trial("c", GPU), replace(second[0], trials=("a", "b"))])
    assert [job for job, _ in world.scheduler.in_order()] == ["a0", "b0", "c0"]
    assert world.succeed_one_by_one() == ["a0", "b0", "a1", "b1", "c0"]


def test_the_order_shown_is_the_order_of_starting():
    world = World([job for name in "abcd" for job in trial(name, GPU, GPU, GPU)])
    world.tick(0)
    while world.running:
        world.end(Succeeded(next(iter(world.running))))
        shown, before = [job for job, _ in world.scheduler.in_order()], len(world.launches)
        world.tick(0)
        assert world.launches[before:][:1] == shown[:1]


def test_work_for_a_service_that_is_up_goes_before_an_earlier_trial():
    judge = (Service("judge", Resources(0)),)
    jobs = [job for name in "abc" for job in trial(name, GPU, GPU)]
    jobs = [replace(job, services=judge) if job.id in ("a0", "c1") else job for job in jobs]
    assert World(jobs, (SMALL,)).succeed_one_by_one()[:3] == ["a0", "c0", "c1"]


def test_a_large_stage_of_the_last_trial_does_not_starve():
    jobs = [*(job for n in range(40) for job in trial(f"t{n}-", GPU)), *trial("large", Resources(gpus=2))]
    assert World(jobs).succeed_one_by_one().index("large0") <= MOST_OVERTAKES


def test_a_decision_costs_the_same_however_many_stages_wait():
    def seconds(trials):
        world = World([job for n in range(trials) for job in trial(f"t{n}-", GPU)])
        world.tick(0)
        times = []
        for _ in range(50):
            began = time.process_time()
            world.end(Succeeded(next(iter(world.running))))
            world.tick(0)
            times.append(time.process_time() - began)
        return min(times)

    assert seconds(10_000) < 3 * seconds(100)
