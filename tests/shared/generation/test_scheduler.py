"""The scheduler and the block manager, on plain values."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shared.generation.block_manager import PAGE_ENTRIES, BlockManager, BlockTable, CacheNeeds
from shared.generation.scheduler import Scheduler, Ticket

SEQUENCES, PAGES = 7, 24
PAGED = st.builds(
    lambda shared, beams, steps: CacheNeeds(beams, shared, beams, steps),
    *(st.integers(0, 150), st.sampled_from([1, 6, 20]), st.integers(1, 9)),
)
DENSE = st.builds(CacheNeeds, st.integers(1, 500), steps=st.integers(1, 9))
NEEDS = st.one_of(PAGED, PAGED, DENSE, st.none())  # the last is only a prefill
TICKETS = st.tuples(st.integers(0, 4), NEEDS, st.integers(1, 6), st.booleans(), st.integers(0, 1))
EVENTS = st.lists(st.one_of(TICKETS, st.integers(0, 99), st.none(), st.none()), max_size=60)


def make(max_sequences=80, pages=10**6, batch_tokens=0):
    return Scheduler(max_sequences, BlockManager(pages), batch_tokens)


def ticket(owner, needs=CacheNeeds(1), prompt=None, tokens=1, batch="all", **more):  # noqa: B008
    prompt = object() if prompt is None else prompt
    return Ticket(owner, prompt, tokens, batch if needs else None, needs or CacheNeeds(), **more)


def admit_all(scheduler):
    started = []
    while prompts := scheduler.admit():
        assert len({ticket.alone for prompt in prompts for ticket in prompt}) == 1
        started += [ticket for prompt in prompts for ticket in prompt]
    return started


def assert_within_limits(scheduler):
    running, blocks = scheduler.running, scheduler.blocks
    own = Counter(page for one in running for page in one.blocks.own)
    shared = {page: one.prompt for one in running for page in one.blocks.shared}
    assert max(own.values(), default=1) == 1 and not own.keys() & shared
    assert all(shared[page] == one.prompt for one in running for page in one.blocks.shared)
    assert len(own) + len(shared) == blocks.used <= PAGES
    assert {*own, *shared} <= {*range(1, PAGES + 1)}
    assert sum(one.batch is not None for one in running) == scheduler.slots <= SEQUENCES


class Run:
    """Does what the engine does, and writes each sequence's name into the entries that it gets."""

    def __init__(self, batch_tokens):
        self.scheduler, self.alive, self.cache = make(SEQUENCES, PAGES, batch_tokens), [], {}
        self.clock = 0

    def add(self, new, first=False):
        self.alive.append(new)
        self.scheduler.add(new, first=first)

    def remove(self, old):
        self.alive.remove(old)
        self.scheduler.remove(old)

    def step(self):
        self.clock += 1
        for one in admit_all(self.scheduler):
            one.prefilled = True
            if one.batch is None:
                self.remove(one)
        plan = self.scheduler.plan_step(self.clock)
        assert_within_limits(self.scheduler)
        for one in plan.preempted:
            self.remove(one)
            reached = replace(one.needs, own=one.needs.a_step * (one.steps + 1) or one.needs.own)
            again = replace(one, needs=reached, blocks=BlockTable(), prefilled=False, steps=0)
            self.add(again, first=True)
        for one in [one for one in self.scheduler.running if one.batch in plan.batches]:
            beams, one.steps = one.needs.a_step, one.steps + 1
            entries = [*map(one.blocks.own_entry, range(one.steps * beams))]
            self.cache |= dict.fromkeys(entries[len(entries) - beams :], one)
            assert all(self.cache[entry] is one for entry in entries)
            if one.steps == one.needs.steps:
                self.remove(one)


@settings(max_examples=200)
@given(EVENTS, st.sampled_from([0, 40]))
def test_limits_hold_and_no_page_leaks_or_is_written_by_two(events, batch_tokens):
    """An event is an arrival, the cancelling of some ticket, or a step. All the others finish."""
    run = Run(batch_tokens)
    for number, event in enumerate(events):
        if isinstance(event, tuple):
            owner, needs, count, alone, priority = event
            for _ in range(count):
                alone = (alone and (number,)) or None
                run.add(ticket(owner, needs, number, 10, alone=alone, priority=priority))
        elif event is None:
            run.step()
        elif run.alive:
            run.remove(run.alive[event % len(run.alive)])
        assert_within_limits(run.scheduler)
        assert len(run.scheduler.running) + run.scheduler.waiting == len(run.alive)
    while run.alive:
        run.step()
        assert run.clock < 10_000
    assert not (run.scheduler.blocks.used or run.scheduler.waiting or run.scheduler.owners)


@given(NEEDS, st.lists(NEEDS, min_size=1))
def test_no_stream_of_others_starves_a_request(needs, others):
    scheduler, waiting = make(SEQUENCES, PAGES), ticket("patient", needs)
    for step in range(60):
        if step == 10:
            scheduler.add(waiting)
        for owner in (step % 5, step % 3):
            scheduler.add(ticket(owner, others[step % len(others)]))
        if waiting in admit_all(scheduler):
            return
        scheduler.remove(next(iter(scheduler.running)))
    raise AssertionError("It never started")


def test_a_prompts_sequences_share_its_pages_until_the_last_ends():
    scheduler, needs = make(batch_tokens=100), CacheNeeds(1, 10 * PAGE_ENTRIES, 1, 5)
    for _ in range(4):
        scheduler.add(ticket("a", needs, "its prompt"))
    *others, last = admit_all(scheduler)
    assert scheduler.blocks.used == 14
    for one in others:
        scheduler.remove(one)
    assert scheduler.blocks.used == 11 == len(last.blocks)


def test_the_request_that_runs_most_gives_way_when_pages_run_out():
    scheduler, needs = make(pages=5, batch_tokens=100), CacheNeeds(1, 0, PAGE_ENTRIES, 9)
    for owner in ("bulk", "bulk", "bulk", "short"):
        scheduler.add(ticket(owner, needs))
        admit_all(scheduler)
    first, second, third, short = scheduler.running
    for one in scheduler.running:
        one.prefilled, one.steps = True, 1
    assert scheduler.plan_step(1).preempted == [third, second]
    assert [*scheduler.running] == [first, short] and scheduler.blocks.used == 4


def test_large_requests_take_turns_and_leave_slots_for_a_short_one():
    scheduler = make()
    for owner in "ab":
        for _ in range(500):
            scheduler.add(ticket(owner))
    assert [ticket.owner for ticket in admit_all(scheduler)] == ["a", "b"] * 32
    for _ in range(4):
        scheduler.add(ticket("short", prompt="its prompt"))
    ((*shared_prefill,),) = scheduler.admit()
    assert [ticket.owner for ticket in shared_prefill] == ["short"] * 4


@pytest.mark.parametrize(
    ("batch_tokens", "beside_it"), [(0, []), (40, ["file"])], ids=["cpu", "gpu"]
)
def test_a_higher_priority_goes_first_and_on_a_cpu_no_lower_one_joins_it(batch_tokens, beside_it):
    scheduler, urgent = make(batch_tokens=batch_tokens), ticket("live", priority=1)
    scheduler.add(ticket("file"))
    scheduler.add(urgent)
    assert [one.owner for one in admit_all(scheduler)] == ["live", *beside_it]
    scheduler.remove(urgent)
    admit_all(scheduler)
    assert [one.owner for one in scheduler.running] == ["file"]


def test_no_stream_of_higher_priorities_starves_a_lower_one():
    scheduler, started = make(), []
    for _ in range(2):
        scheduler.add(ticket("file"))
    for number in range(32):
        scheduler.add(ticket(number, priority=1))
        started += admit_all(scheduler)
    assert [place for place, one in enumerate(started) if one.owner == "file"] == [16, 33]


@pytest.mark.parametrize(("batch_tokens", "steps"), [(0, 2), (100, 32)])
def test_a_cpu_seldom_steps_a_batch_beside_a_more_urgent_one(batch_tokens, steps):
    scheduler = make(batch_tokens=batch_tokens)
    for one in (ticket("file", batch="beams"), turn := ticket("live", priority=1)):
        scheduler.add(one)
        admit_all(scheduler)
        one.prefilled = True
    assert sum("beams" in scheduler.plan_step(step).batches for step in range(32)) == steps
    assert "all" in scheduler.plan_step(1).batches
    scheduler.remove(turn)
    assert scheduler.plan_step(1).batches == ["beams"]


def test_prompts_share_a_prefill_while_their_tokens_fit():
    scheduler = make(batch_tokens=100)
    for tokens in [10, 20, 10, 50, 500, 5]:
        scheduler.add(ticket("a", tokens=tokens))
    assert [len(scheduler.admit()) for _ in range(4)] == [4, 1, 1, 0]


def test_a_request_with_fixed_slots_keeps_to_them_and_shares_prefills_only_with_others():
    scheduler = make(batch_tokens=100)
    for owner in "aaaab":
        scheduler.add(ticket(owner, fixed_slots=3))
    admitted = [[first.owner for first, *_ in scheduler.admit()] for _ in range(4)]
    assert admitted == [["a", "b"], ["a"], ["a"], []]


def test_on_a_cpu_a_long_files_chunks_give_way_to_a_short_clip_but_not_for_ever():
    scheduler = make(10)
    scheduler.add(clip := ticket("clip", tokens=1500))
    for _ in range(4):
        scheduler.add(ticket("file", tokens=1500))
    assert admit_all(scheduler) == [clip]
    started = [step for step in range(70) if scheduler.admit()]
    assert len(started) == 2 and started[0] > 25
    scheduler.remove(clip)
    assert len(admit_all(scheduler)) == 2
