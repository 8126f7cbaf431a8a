"""The scheduler and the plan of the cache, on plain values."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from shared.generation.pools import CachePlan, Pool, can_hold
from shared.generation.scheduler import Scheduler, Ticket

SMALL, LARGE = Pool(6, 16, 17), Pool(2, 64, 65)
SEQUENCES, BUDGET = 7, 100
POOLS = st.sampled_from([(SMALL, LARGE), (LARGE,), ()])
TICKETS = st.tuples(st.integers(0, 4), st.integers(1, 130), POOLS, st.integers(1, 6), st.booleans())
EVENTS = st.lists(st.one_of(TICKETS, st.integers(0, 99), st.none()), max_size=60)


def admit_all(scheduler):
    started = []
    while prompts := scheduler.admit():
        assert len({ticket.alone for prompt in prompts for ticket in prompt}) == 1
        started += [ticket for prompt in prompts for ticket in prompt]
    return started


def assert_within_limits(scheduler):
    running = [ticket for ticket in scheduler.running if ticket.pools]
    reserved = sum(ticket.cache_bytes for ticket in running)
    assert reserved == scheduler.used["bytes"]
    assert len(running) <= SEQUENCES and (reserved <= BUDGET or len(running) == 1)
    assert all(ticket.pool in ticket.pools for ticket in running)
    assert all(n <= pool.slots for pool, n in Counter(ticket.pool for ticket in running).items())


@given(EVENTS, st.sampled_from([0, 40]))
def test_limits_hold_and_nothing_leaks(events, batch_tokens):
    """An event is an arrival, the ending or cancelling of some ticket, or a step."""
    scheduler, alive, started = Scheduler(SEQUENCES, BUDGET, batch_tokens), [], []
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            owner, size, pools, count, alone = event
            for _ in range(count):
                alive.append(Ticket(owner, number, 10, size, pools, (alone and (number,)) or None))
                scheduler.add(alive[-1])
        elif event is None:
            started += admit_all(scheduler)
        elif alive:
            scheduler.remove(alive.pop(event % len(alive)))
        assert_within_limits(scheduler)
        assert len(scheduler.running) + scheduler.waiting == len(alive)
    while alive:
        started += admit_all(scheduler)
        assert_within_limits(scheduler)
        oldest = next(iter(scheduler.running))
        scheduler.remove(oldest)
        alive.remove(oldest)
    assert len(started) == len(set(started))
    assert not (scheduler.used or scheduler.waiting or scheduler.owners)


@given(st.integers(1, 130), POOLS, st.lists(st.tuples(st.integers(1, 30), POOLS), min_size=1))
def test_no_stream_of_others_starves_a_request(size, pools, others):
    scheduler, waiting = Scheduler(SEQUENCES, BUDGET), Ticket("patient", 0, 1, size, pools)
    for step in range(60):
        if step == 10:
            scheduler.add(waiting)
        other_size, other_pools = others[step % len(others)]
        scheduler.add(Ticket(step % 5, step, 1, other_size, other_pools))
        scheduler.add(Ticket(step % 3, step, 1, other_size, other_pools))
        if waiting in admit_all(scheduler):
            return
        scheduler.remove(next(iter(scheduler.running)))
    raise AssertionError("It never started")


def test_large_requests_take_turns_and_leave_slots_for_a_short_one():
    scheduler, pool = Scheduler(80, 10**6), Pool(80, 8, 9)
    for owner in "ab":
        for number in range(500):
            scheduler.add(Ticket(owner, (owner, number), 1, 1, (pool,)))
    assert [ticket.owner for ticket in admit_all(scheduler)] == ["a", "b"] * 32
    for _ in range(4):
        scheduler.add(Ticket("short", "its prompt", 1, 1, (pool,)))
    ((*shared_prefill,),) = scheduler.admit()
    assert [ticket.owner for ticket in shared_prefill] == ["short"] * 4


def ticket(owner, priority=0):
    return Ticket(owner, object(), 1, 1, (Pool(80, 8, 9),), priority=priority)


@pytest.mark.parametrize(
    ("batch_tokens", "beside_it"), [(0, []), (40, ["file"])], ids=["cpu", "gpu"]
)
def test_a_higher_priority_goes_first_and_on_a_cpu_no_lower_one_joins_it(batch_tokens, beside_it):
    scheduler, urgent = Scheduler(80, 10**6, batch_tokens), ticket("live", priority=1)
    scheduler.add(ticket("file"))
    scheduler.add(urgent)
    assert [one.owner for one in admit_all(scheduler)] == ["live", *beside_it]
    scheduler.remove(urgent)
    admit_all(scheduler)
    assert [one.owner for one in scheduler.running] == ["file"]


def test_no_stream_of_higher_priorities_starves_a_lower_one():
    scheduler, started = Scheduler(80, 10**6), []
    for _ in range(2):
        scheduler.add(ticket("file"))
    for number in range(32):
        scheduler.add(ticket(number, priority=1))
        started += admit_all(scheduler)
    assert [place for place, one in enumerate(started) if one.owner == "file"] == [16, 33]


@pytest.mark.parametrize(("batch_tokens", "steps"), [(0, 2), (100, 32)])
def test_a_cpu_seldom_steps_a_pool_beside_a_more_urgent_one(batch_tokens, steps):
    scheduler = Scheduler(80, 10**6, batch_tokens)
    for one in (file := ticket("file"), turn := ticket("live", priority=1)):
        scheduler.add(one)
        admit_all(scheduler)
    assert sum(not scheduler.sits_out([file], step) for step in range(32)) == steps
    assert not scheduler.sits_out([file, turn], 1)
    scheduler.remove(turn)
    assert not scheduler.sits_out([file], 1)


def test_prompts_share_a_prefill_while_their_padded_size_fits():
    scheduler = Scheduler(80, 10**6, batch_tokens=100)
    for number, tokens in enumerate([10, 20, 10, 50, 500, 5]):
        scheduler.add(Ticket("a", number, tokens, 1, (Pool(80, 8, 9),)))
    assert [len(scheduler.admit()) for _ in range(5)] == [3, 1, 1, 1, 0]


@given(st.integers(1, 10**7), st.integers(1, 8192), st.sampled_from([0, 1500]), st.integers(1, 16))
def test_captured_pools_keep_the_budget_and_have_few_shapes(budget, positions, window, beams):
    plan = CachePlan(budget, 40, 3, positions, window, (1, beams, 16), lazy=False)
    pools = plan.captured_pools()
    sizes = (one.slots * plan.slot_bytes(one.beams, one.capacity, window) for one in pools)
    assert sum(sizes) <= budget
    for pool in pools:
        assert len(pool.shapes()) <= 16 and pool.shapes()[-1] == (pool.slots, pool.capacity)
    needs = Pool(1, positions, 3 * positions, beams, 1, window)
    assert can_hold(plan.eager_pool(needs), needs)


def test_on_a_cpu_a_long_files_chunks_give_way_to_a_short_clip_but_not_for_ever():
    scheduler, pool = Scheduler(10, 10**6), Pool(10, 8, 9)
    scheduler.add(clip := Ticket("clip", "clip", 1500, 1, (pool,)))
    for number in range(4):
        scheduler.add(Ticket("file", number, 1500, 1, (pool,)))
    assert admit_all(scheduler) == [clip]
    started = [step for step in range(70) if scheduler.admit()]
    assert len(started) == 2 and started[0] > 25
    scheduler.remove(clip)
    assert len(admit_all(scheduler)) == 2
