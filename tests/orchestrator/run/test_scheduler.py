from collections import Counter, deque

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.placement import Machine
from orchestrator.run.scheduling.queue import MOST_OVERTAKES
from orchestrator.run.scheduling.scheduler import (
    MOST_LOSSES,
    BackOff,
    CacheMiss,
    Deferred,
    Failed,
    Job,
    LookUp,
    Scheduler,
    Settle,
    Start,
    Stop,
    Succeeded,
)

BOX = Machine("box", "box", {"CPU": 4, "GPU": 2, "memory": 8})
SMALL = Machine("small", "small", {"CPU": 2, "GPU": 1, "memory": 4})


class World:
    """Plays the driver, and checks each action against the rules."""

    def __init__(self, jobs, machines=(BOX,), look_up=CacheMiss):
        self.scheduler = Scheduler()
        self.jobs = {job.id: job for job in jobs}
        self.machines, self.look_up, self.now = machines, look_up, 0
        self.running, self.final_states, self.launches, self.pauses = {}, {}, [], []
        self.perform(self.scheduler.add(jobs))

    def perform(self, actions):
        pending = deque(actions)
        while pending:
            action = pending.popleft()
            if isinstance(action, LookUp | Start):
                assert all(self.final_states.get(need) == "ok" for need in self.jobs[action.job].needs)
                assert action.job not in self.final_states
                assert action.job not in self.running
            if isinstance(action, LookUp):
                pending += self.scheduler.handle(self.look_up(action.job))
            elif isinstance(action, Start):
                self.running[action.job] = action.placement
                self.launches.append(action.job)
                self.check_resources()
            elif isinstance(action, BackOff):
                self.pauses.append(action.seconds)
            elif isinstance(action, Settle):
                assert action.job not in self.final_states
                assert action.job not in self.running
                self.final_states[action.job] = action.state

    def check_resources(self):
        for machine in self.machines:
            used, cards = Counter(), Counter()
            for job, placement in self.running.items():
                if placement.machine == machine.id:
                    request = self.jobs[job].resources
                    used.update(request.amounts())
                    cards.update(dict.fromkeys(placement.gpus, min(request.gpus, 1)))
                    assert len(placement.gpus) * min(request.gpus, 1) == request.gpus
            assert all(amount <= machine.amounts[name] + 1e-6 for name, amount in used.items())
            assert all(share <= 1 + 1e-6 and card < machine.amounts["GPU"] for card, share in cards.items())

    def tick(self, seconds=1000, foreign=()):
        for _ in range(2):  # The first wakes sleepers, and the second places them.
            self.now += seconds / 2
            self.perform(self.scheduler.advance(self.now, self.machines, foreign))

    def end(self, event):
        del self.running[event.job]
        self.perform(self.scheduler.handle(event))

    def succeed_one_by_one(self):
        while not self.scheduler.idle:
            self.tick()
            self.end(Succeeded(next(iter(self.running))))
        return self.launches


@st.composite
def graphs(draw):
    jobs = []
    for number in range(draw(st.integers(1, 14))):
        needs = draw(st.sets(st.sampled_from([job.id for job in jobs]), max_size=3)) if jobs else ()
        shape = [draw(st.sampled_from(amounts)) for amounts in ([0.5, 1, 4], [0, 0.3, 0.6, 1, 2], [0, 3, 8])]
        jobs.append(
            Job(str(number), tuple(sorted(needs)), Resources(*shape), draw(st.integers(0, 2)), draw(st.integers(1, 9)))
        )
    return jobs


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(graphs(), st.randoms(use_true_random=True))
def test_over_random_graphs_and_failures_the_rules_hold_and_it_ends(jobs, random):
    def look_up(job):
        return random.choices([CacheMiss(job), Succeeded(job), Deferred(job, 1)], [8, 1, 1])[0]

    world = World(jobs, (BOX, SMALL), look_up)
    cancelled = set()
    for _ in range(2000):
        world.tick()
        if world.scheduler.idle:
            break
        if random.random() < 0.02:
            cancelled.add(random.choice(jobs).id)
            world.perform(world.scheduler.cancel(cancelled, "cancelled"))
        if world.running:
            job = random.choice(sorted(world.running))
            world.end(random.choices([Succeeded(job), Failed(job), Failed(job, lost=True)], [4, 2, 1])[0])
    assert set(world.final_states) == set(world.jobs)
    assert not world.running
    for job in jobs:
        assert world.launches.count(job.id) <= 1 + job.retries + MOST_LOSSES
        needs_held = all(world.final_states[need] == "ok" for need in job.needs)
        assert world.final_states[job.id] in (("ok", "failed", "cancelled") if needs_held else ("blocked", "cancelled"))
        assert world.final_states[job.id] != "cancelled" or job.id in cancelled or not needs_held


def test_retries_back_off_and_losses_are_retried_besides():
    world = World([Job("a", (), Resources(), retries=2)])
    for lost in (False, True, True, False, True, False):
        world.tick()
        world.end(Failed("a", lost))
    assert (world.final_states, world.pauses) == ({"a": "failed"}, [1, 0, 0, 2, 0])


def test_a_retry_waits_out_its_pause():
    world = World([Job("a", (), Resources(), retries=1)])
    world.tick()
    world.end(Failed("a"))
    world.tick(0.5)
    assert not world.running
    world.tick(2)
    assert list(world.running) == ["a"]


def test_the_longest_remaining_path_goes_first():
    whole = Resources(cpus=4)
    jobs = [Job("lone", (), whole, 0, 50), Job("head", (), whole, 0, 1), Job("tail", ("head",), whole, 0, 60)]
    assert World(jobs).succeed_one_by_one() == ["head", "tail", "lone"]


def test_a_large_stage_does_not_starve_behind_small_ones_on_longer_paths():
    small = [Job(f"small{n}", (), Resources(gpus=1), 0, 100) for n in range(40)]
    order = World([*small, Job("large", (), Resources(gpus=2), 0, 1)]).succeed_one_by_one()
    assert order.index("large") <= MOST_OVERTAKES


def test_stages_that_take_nothing_from_a_waiting_one_go_ahead():
    gpu = Resources(gpus=2)
    world = World([Job("first", (), gpu, 0, 9), Job("second", (), gpu, 0, 8), Job("cpu", (), Resources(), 0, 1)])
    world.tick()
    assert set(world.running) == {"first", "cpu"}


def test_fractions_share_a_card_and_leave_the_other_whole():
    half = Resources(gpus=0.5)
    world = World([Job("a", (), half, 0, 9), Job("b", (), half, 0, 8), Job("whole", (), Resources(gpus=1), 0, 1)])
    world.tick()
    assert {job: placement.gpus for job, placement in world.running.items()} == {"a": (0,), "b": (0,), "whole": (1,)}


def test_a_gpu_that_another_sweep_holds_is_not_given_out():
    world = World([Job(name, (), Resources(gpus=1)) for name in "ab"])
    world.tick(foreign=[0])
    assert [placement.gpus for placement in world.running.values()] == [(1,)]


def test_a_stage_that_was_called_off_runs_when_a_later_trial_wants_it():
    stopped, stopping = Job("stopped", (), Resources()), Job("stopping", (), Resources())
    scheduler = Scheduler()
    scheduler.add([stopped, stopping])
    scheduler.handle(CacheMiss("stopping"))
    scheduler.advance(0, (BOX,))
    called_off = scheduler.cancel({"stopped", "stopping"}, "pruned")
    assert called_off == [Settle("stopped", "pruned"), Stop("stopping", "pruned")]
    follower = Job("follower", ("stopped", "stopping"), Resources())
    assert scheduler.add([stopped, stopping, follower]) == [LookUp("stopped")]
    assert scheduler.handle(Failed("stopping")) == [LookUp("stopping")]
    scheduler.handle(Succeeded("stopped"))
    assert scheduler.handle(Succeeded("stopping")) == [Settle("stopping", "ok"), LookUp("follower")]


def test_a_late_stage_that_needs_a_failed_one_is_blocked():
    scheduler, first = Scheduler(), Job("first", (), Resources())
    scheduler.add([first])
    scheduler.handle(Failed("first"))
    assert scheduler.add([first, Job("late", ("first",), Resources())]) == [Settle("late", "blocked")]
    assert scheduler.idle
