from collections import Counter, deque
from dataclasses import replace
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.plan.resources import Resources
from orchestrator.run.scheduling.jobs import Job
from orchestrator.run.scheduling.placement import Machine, Service, could_ever_run, why_impossible
from orchestrator.run.scheduling.protocol import (
    BackOff,
    CacheMiss,
    Deferred,
    Failed,
    LookUp,
    ServiceEnded,
    ServiceOutdated,
    ServiceReady,
    Settle,
    Start,
    StartService,
    Stop,
    StopService,
    Succeeded,
)
from orchestrator.run.scheduling.queue import MOST_OVERTAKES
from orchestrator.run.scheduling.scheduler import MOST_LOSSES, Scheduler
from orchestrator.run.scheduling.services import LEAST_IDLE_SECONDS

BOX = Machine("box", "box", {"CPU": 4, "GPU": 2, "memory": 8}, card_bytes=(80, 40))
SMALL = Machine("small", "small", {"CPU": 2, "GPU": 1, "memory": 4})


class World:
    """Plays the driver, and checks each action against the rules."""

    def __init__(self, jobs, machines=(BOX,), look_up=CacheMiss):
        self.scheduler = Scheduler()
        self.jobs = {}
        self.machines, self.look_up, self.now = machines, look_up, 0
        self.running, self.final_states, self.launches, self.pauses = {}, {}, [], []
        self.services, self.ready, self.stopping, self.service_starts, self.doomed = {}, set(), set(), [], set()
        self.add(jobs)

    def add(self, jobs):
        for job in jobs:
            if job.id not in self.running and job.id not in self.scheduler.waiting:
                self.jobs[job.id] = job
            if self.final_states.get(job.id) == "cancelled":
                del self.final_states[job.id]
        self.perform(self.scheduler.add(jobs))

    def perform(self, actions):
        pending = deque(actions)
        while pending:
            action = pending.popleft()
            if isinstance(action, LookUp | Start):
                assert all(self.final_states.get(need) == "ok" for need in self.jobs[action.job].needs)
                assert all(job in self.final_states for job in self.jobs[action.job].after if job in self.jobs)
                assert action.job not in self.final_states
                assert action.job not in self.running
            if isinstance(action, LookUp):
                pending += self.scheduler.handle(self.look_up(action.job))
            elif isinstance(action, Start):
                self.running[action.job] = action.placement
                self.launches.append(action.job)
                assert len({part.machine for part in action.placement.parts}) == self.jobs[action.job].resources.nodes
                self.check_resources()
                for service in self.jobs[action.job].services:
                    assert service in self.ready - self.stopping
                    assert not service.local or self.services[service].machine == action.placement.machine
            elif isinstance(action, StartService):
                assert action.service not in self.services
                assert action.service in self.jobs[action.first_user].services
                self.services[action.service] = action.placement
                self.service_starts.append(action.service.id)
                self.check_resources()
            elif isinstance(action, StopService):
                assert not self.users_of(action.service) - self.doomed
                self.stopping.add(action.service)
            elif isinstance(action, BackOff):
                self.pauses.append(action.seconds)
            elif isinstance(action, Settle):
                assert action.job not in self.final_states
                assert action.job not in self.running
                self.final_states[action.job] = action.state

    def check_resources(self):
        for machine in self.machines:
            used, cards = Counter(), Counter()
            taken = [(self.jobs[job].resources, part) for job, placed in self.running.items() for part in placed.parts]
            for request, placement in [*taken, *((s.resources, placed) for s, placed in self.services.items())]:
                if placement.machine == machine.id:
                    used.update(request.amounts() | {"GPU": 0})
                    assert len(placement.gpus) * min(request.gpus, 1) == request.gpus
                    for card in placement.gpus:
                        size = request.gpu_memory and machine.size_of(card)
                        cards[card] += request.gpu_memory / size if size else min(request.gpus, 1)
            assert all(amount <= machine.amounts[name] + 1e-6 for name, amount in used.items())
            assert all(share <= 1 + 1e-6 and card < machine.amounts["GPU"] for card, share in cards.items())

    def tick(self, seconds=1000, foreign=()):
        for _ in range(2):  # The first wakes sleepers, and the second places them.
            self.now += seconds / 2
            self.perform(self.scheduler.advance(self.now, self.machines, foreign))

    def end(self, event):
        del self.running[event.job]
        self.doomed.discard(event.job)
        self.perform(self.scheduler.handle(event))

    def users_of(self, service):
        return {job for job in self.running if service in self.jobs[job].services}

    def service_ready(self, service):
        self.ready.add(service)
        self.perform(self.scheduler.handle_service(ServiceReady(service)))

    def service_ended(self, service):
        self.doomed |= self.users_of(service)
        del self.services[service]
        self.ready.discard(service)
        self.stopping.discard(service)
        self.perform(self.scheduler.handle_service(ServiceEnded(service)))

    def settle_services(self):
        """Each does what it was asked to, and what fits after that is started."""
        self.tick(0)
        while changing := [s for s in self.services if s in self.stopping or s not in self.ready]:
            (self.service_ended if changing[0] in self.stopping else self.service_ready)(changing[0])
            self.tick(0)

    def succeed_one_by_one(self):
        while not self.scheduler.idle:
            self.tick(2)
            self.settle_services()
            self.end(Succeeded(next(iter(self.running))))
            self.settle_services()
        return self.launches


def with_after_and_trials(draw, jobs):
    """In another order, in which a job comes after its needs but may come before those in its `after`."""
    ids, shuffled, chance = [job.id for job in jobs], {}, Random(draw(st.integers(0, 999)))
    for job in chance.sample(jobs, len(jobs)):
        wanted = [job]
        for later in wanted:
            wanted += [jobs[ids.index(need)] for need in later.needs if need not in shuffled]
        for each in sorted(set(wanted), key=jobs.index):
            after = set(chance.choices(["unknown", *ids[: ids.index(each.id)]], k=chance.choice([0, 0, 1, 2])))
            trials = chance.sample("abcd", chance.randrange(3))
            shuffled.setdefault(each.id, replace(each, after=tuple(sorted(after)), trials=tuple(trials)))
    return list(shuffled.values())


@st.composite
def graphs(draw):
    jobs = []
    for number in range(draw(st.integers(1, 14))):
        needs = draw(st.sets(st.sampled_from([job.id for job in jobs]), max_size=3)) if jobs else ()
        shape = [draw(st.sampled_from(amounts)) for amounts in ([0.5, 1, 4], [0, 0.3, 0.6, 1, 2], [0, 3, 8])]
        jobs.append(
            Job(str(number), tuple(sorted(needs)), Resources(*shape), draw(st.integers(0, 2)), draw(st.integers(1, 9)))
        )
    return with_after_and_trials(draw, jobs)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(graphs(), st.randoms(use_true_random=True))
def test_over_random_graphs_and_failures_the_rules_hold_and_it_ends(jobs, random):
    def look_up(job):
        return random.choices([CacheMiss(job), Succeeded(job), Deferred(job, 1)], [8, 1, 1])[0]

    early = [replace(job, after=job.after[:1]) for job in jobs[: random.randint(1, len(jobs))]]
    world, cancelled, rest_at = World(early, (BOX, SMALL), look_up), set(), random.randrange(3)
    for step in range(2000):
        if step == rest_at:
            world.add(jobs)
        world.tick()
        if step >= rest_at and world.scheduler.idle:
            break
        if step >= rest_at and random.random() < 0.02:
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


@st.composite
def graphs_with_services(draw):
    def resources():
        gpus, gpu_memory = draw(
            st.sampled_from([(0, 0), (0.3, 0), (0.6, 0), (1, 0), (2, 0), (1, 10), (1, 30), (1, 50)])
        )
        return Resources(
            draw(st.sampled_from([0, 1, 2, 3])), gpus, draw(st.sampled_from([0, 3])), gpu_memory=gpu_memory
        )

    machines = draw(st.sampled_from([(BOX,), (SMALL,), (BOX, SMALL)]))
    services, jobs = [Service(f"s{n}", resources(), draw(st.booleans())) for n in range(4)], []
    for number in range(draw(st.integers(1, 16))):
        needs = draw(st.sets(st.sampled_from([job.id for job in jobs]), max_size=2)) if jobs else ()
        used = draw(st.lists(st.sampled_from(services), max_size=2, unique=True))
        job = Job(str(number), tuple(sorted(needs)), resources(), 1, draw(st.integers(1, 9)), tuple(used))
        jobs += [job] * could_ever_run(job.demand, machines)  # Planning refuses the others.
    return with_after_and_trials(draw, jobs), machines


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(graphs_with_services(), st.randoms(use_true_random=True), st.sampled_from([0, 0.15]))
def test_no_graph_with_services_deadlocks_or_leaves_one_up(graph, random, risk):
    jobs, machines = graph
    world = World(jobs, machines)
    for _ in range(2000):
        world.tick(random.choice([0, 1000]))
        if world.scheduler.idle:
            break
        ends = [(world.end, Failed(job, lost=True) if job in world.doomed else Succeeded(job)) for job in world.running]
        ends += [(world.service_ended, service) for service in world.services if service in world.stopping]
        ends += [(world.service_ready, service) for service in world.services if service not in world.ready]
        assert ends, "nothing runs, and so nothing ever will"
        if world.services and random.random() < risk:
            service = random.choice(list(world.services))
            ends = [(world.service_ended, service), (world.scheduler.handle_service, ServiceOutdated(service))]
            ends += [(lambda job: world.perform(world.scheduler.cancel({job}, "cancelled")), random.choice(jobs).id)]
        happen, what = random.choice(ends)
        happen(what)
    assert (set(world.final_states), world.services, world.running) == (set(world.jobs), {}, {})
    if not risk:
        assert set(world.final_states.values()) <= {"ok"}
        assert all(
            world.service_starts.count(s.id) <= sum(s in job.services for job in jobs) for j in jobs for s in j.services
        )


def test_work_for_a_service_that_is_up_goes_first_so_each_starts_once():
    gpu, jobs = Resources(gpus=1), []
    for trial in range(3):
        for service in (Service(name, gpu) for name in "ab"):
            first, middle, last = (f"{service.id}{trial}-{step}" for step in range(3))
            jobs += [
                Job(first, (), gpu, 0, 1, (service,)),
                Job(middle, (first,), gpu),
                Job(last, (middle,), gpu, 0, 1, (service,)),
            ]
    world = World(jobs)
    assert "".join(job[0] for job in world.succeed_one_by_one()) == "a" * 9 + "b" * 9
    assert world.service_starts == ["a", "b"]


def test_a_stage_that_needs_the_whole_card_waits_for_the_service_to_end_unless_the_service_waits_for_it():
    part, whole = Resources(gpus=0.3), Resources(gpus=1)
    engine = (Service("engine", part),)
    users = [Job(f"user{n}", (), part, 0, 1, engine) for n in range(2 * MOST_OVERTAKES)]
    world = World([*users, Job("timing", ("user0",), whole, 0, 99)], (SMALL,))
    assert (world.succeed_one_by_one()[-1], world.service_starts) == ("timing", ["engine"])
    world = World([users[0], Job("train", ("user0",), whole), Job("after", ("train",), part, 0, 1, engine)], (SMALL,))
    assert (world.succeed_one_by_one(), world.service_starts) == (["user0", "train", "after"], ["engine"] * 2)


def test_a_second_service_does_not_take_what_the_users_of_the_first_need():
    a, b, light = Service("a", Resources(0, 0.3)), Service("b", Resources(0, 0.3)), Resources(0.5)
    jobs = [Job("first", (), light, 0, 9, (a,)), Job("large", ("first",), Resources(gpus=0.6), 0, 1, (a,))]
    world = World([*jobs, Job("other", (), light, 0, 1, (b,))], (SMALL,))
    assert (world.succeed_one_by_one(), world.service_starts) == (["first", "large", "other"], ["a", "b"])


def test_a_service_that_stays_idle_gives_its_card_to_a_waiting_stage():
    gpu = Resources(gpus=1)
    judge = (Service("judge", gpu),)
    jobs = [Job("ask", (), Resources(), 0, 1, judge), Job("a", ("ask",), gpu), Job("b", ("ask",), gpu)]
    world = World([*jobs, Job("ask again", ("a", "b"), Resources(), 0, 1, judge)])
    world.settle_services()
    world.end(Succeeded("ask"))
    for seconds, running in ((LEAST_IDLE_SECONDS - 1, {"a"}), (2, {"a", "b"})):
        world.tick(seconds)
        world.settle_services()
        assert set(world.running) == running


def test_gpu_memory_is_a_share_of_the_card_that_it_gets_and_spreads_over_the_cards():
    world = World([Job(name, (), Resources(0.5, 1, gpu_memory=20), 0, 9 - n) for n, name in enumerate("abcdefg")])
    world.tick()
    placed = [(*placement.gpus, placement.share) for placement in world.running.values()]
    assert placed == [(0, 0.25), (1, 0.5), (0, 0.25), (0, 0.25), (1, 0.5), (0, 0.25)]
    unknown = World([Job(name, (), Resources(1, 1, gpu_memory=1)) for name in "ab"], (SMALL,))
    unknown.tick()
    assert [placement.share for placement in unknown.running.values()] == [1]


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


@pytest.mark.parametrize("ending", ["ok", "failed", "cancelled"])
def test_a_job_waits_for_those_in_its_after_however_they_end(ending):
    world = World([Job("long", (), Resources(), after=("short", "unknown")), Job("short", (), Resources())])
    world.tick()
    assert (list(world.running), world.scheduler.waits_for("long")) == (["short"], ["short"])
    if ending == "cancelled":
        world.perform(world.scheduler.cancel({"short"}, "cancelled"))
    world.end(Succeeded("short") if ending == "ok" else Failed("short"))
    world.tick()
    assert (world.final_states, list(world.running)) == ({"short": ending}, ["long"])
    assert world.scheduler.waits_for("long") == []


def test_jobs_that_wait_count_in_the_path():
    whole = Resources(cpus=4)
    jobs = [Job("lone", (), whole, 0, 50), Job("head", (), whole)]
    world = World(jobs)
    world.add([Job("tail", (), whole, 0, 60, after=("head",))])
    assert world.succeed_one_by_one() == ["head", "tail", "lone"]


def test_a_job_that_gains_one_to_wait_for_leaves_the_queue_unless_it_has_started():
    whole = Resources(cpus=4)
    started, queued = Job("started", (), whole, 1, 9), Job("queued", (), whole, 0, 5)
    world = World([started, queued])
    world.tick()
    world.add([*(replace(job, after=("short",)) for job in (started, queued)), Job("short", (), whole)])
    assert [job for job, _ in world.scheduler.in_order()] == ["short"]
    assert [world.scheduler.waits_for(job) for job in ("started", "queued")] == [[], ["short"]]
    assert world.succeed_one_by_one() == ["started", "short", "queued"]


def test_a_job_that_gains_one_to_wait_for_during_a_pause_is_looked_up_once_after_both():
    long = Job("long", (), Resources(), retries=1)
    world = World([long])
    world.tick()
    world.end(Failed("long"))
    world.add([replace(long, after=("short",)), Job("short", (), Resources())])
    assert world.succeed_one_by_one() == ["long", "short", "long"]


def test_a_cancelled_job_that_is_wanted_again_is_waited_for_again():
    short = Job("short", (), Resources())
    world = World([short, Job("long", (), Resources(), after=("short",))])
    world.perform(world.scheduler.cancel({"short"}, "cancelled"))
    assert [job for job, _ in world.scheduler.in_order()] == ["long"]
    world.add([short])
    world.tick()
    assert list(world.running) == ["short"]
    assert world.succeed_one_by_one() == ["short", "long"]


def test_cancelling_a_whole_chain_looks_none_of_it_up():
    scheduler = Scheduler()
    scheduler.add([Job("short", (), Resources()), Job("long", (), Resources(), after=("short",))])
    assert scheduler.cancel({"short", "long"}, "cancelled") == [Settle(job, "cancelled") for job in ("short", "long")]


NODES = tuple(Machine(name, name, {"CPU": 4, "GPU": 2, "memory": 8}) for name in "xyz")


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(graphs(), st.randoms(use_true_random=True))
def test_stages_on_several_nodes_keep_the_rules_beside_others_and_their_services(jobs, random):
    judge = Service("judge", Resources(cpus=0, gpus=1))
    jobs = [replace(job, resources=replace(job.resources, nodes=random.randint(1, 3))) for job in jobs]
    served = (replace(job, services=(judge,) * random.randrange(2)) for job in jobs)
    jobs = [job if could_ever_run(job.demand, NODES) else replace(job, services=()) for job in served]
    assert sorted(World(jobs, NODES).succeed_one_by_one()) == sorted(job.id for job in jobs)


def test_a_stage_gets_all_its_nodes_or_none_and_small_ones_do_not_starve_it():
    small = [Job(f"small {n}", (), Resources(gpus=1), trials=(str(n),)) for n in range(60)]
    world = World(small, NODES)
    world.tick()
    world.add([Job("wide", (), Resources(gpus=2, nodes=2), trials=("last",))])
    launches = world.succeed_one_by_one()
    assert 6 < launches.index("wide") <= 6 + MOST_OVERTAKES + 6


def test_a_waiting_stage_keeps_others_off_only_as_many_nodes_as_it_needs():
    world = World([Job(name, (), Resources(cpus=3)) for name in "ab"], NODES)
    world.tick()
    world.add([Job("wide", (), Resources(cpus=4, nodes=2), 0, 9), *(Job(name, (), Resources()) for name in "cde")])
    world.tick()
    assert {job: placement.machine for job, placement in world.running.items()} == {"a": "x", "b": "y", "c": "y"}
    world.end(Succeeded("a"))
    world.tick()
    assert {part.machine for part in world.running["wide"].parts} == {"x", "z"}


def test_too_many_nodes_are_impossible_even_with_an_autoscaler():
    kind = Machine("", "gpu", {"CPU": 4, "GPU": 2}, most=2)
    assert why_impossible(Resources(gpus=2, nodes=3), [BOX, SMALL, *[kind] * 3]) is None
    assert "4 nodes with 1 CPU, 2 GPUs each, but at most 3 can" in why_impossible(
        Resources(gpus=2, nodes=4), [BOX, SMALL, *[kind] * 4]
    )
    assert "declares the resource accelerator_type:H100" in why_impossible(Resources(accelerator="H100"), [BOX, kind])
    assert "only one node" in why_impossible(Resources(nodes=2), [BOX])
