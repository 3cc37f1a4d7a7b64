"""The scheduler against a model of the cache, which remembers what was written to each slot."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inlaid.ops import PAGE_TOKENS, pages_for
from inlaid.prompt import Prompt, Span
from inlaid.scheduling.scheduler import Scheduler
from inlaid.scheduling.sequence import Sequence

PAGES = 9


def sequence_of(length, variant=0, picture=None, is_two_way=False):
    """Prompts share their first 70 tokens. A picture's tokens do not tell which picture it is."""
    span = Span("image", bytes([picture or 0]), 40, None, 20, is_two_way=is_two_way)
    spans = [span] if picture and length > 60 else []
    return Sequence(Prompt([i if i < 70 else variant for i in range(length)], spans))


def history(sequence, index):
    """All that the cached keys of one token depend on."""
    pictures = [span.digest for span in sequence.prompt.spans if span.start <= index]
    return hash((*sequence.token_ids[: index + 1], *pictures))


class Simulation:
    def __init__(self, step_tokens, window=0, pages=PAGES, max_running=4, **state):
        self.scheduler = Scheduler(pages, step_tokens, max_running, window, **state)
        self.most_rows, self.summaries = step_tokens + state.get("two_way_tokens", 0), {}
        self.window, self.window_slots = window, {}
        self.slots, self.encoded, self.goals = {}, set(), {}

    def step(self):
        scheduler = self.scheduler
        plan = scheduler.schedule(self.encoded)
        assert plan.chunks or plan.encode or not self.goals
        assert sum(end - start for _, start, end in plan.chunks) <= self.most_rows
        for sequence, start, end in plan.chunks if scheduler.snapshots.pool.size else ():
            assert end in sequence.next_slots
            for tokens, slot in sequence.next_slots.items():
                self.summaries[slot] = history(sequence, tokens - 1)
            assert sequence.slot is None or start
        for chunk in plan.chunks:
            sequence, start, end = chunk
            if start and scheduler.snapshots.pool.size:
                assert self.summaries[sequence.slot] == history(sequence, start - 1)
            assert not any(s.is_two_way and s.start < end < s.end for s in sequence.prompt.spans)
            assert all(s.digest in self.encoded for s in sequence.prompt.spans_in(start, end))
            for index in range(end):
                slot = sequence.pages[index // PAGE_TOKENS], index % PAGE_TOKENS
                if index >= start:
                    assert sum(slot[0] in other.pages for other in scheduler.running) == 1
                    self.slots[slot] = history(sequence, index)
                elif index % 8 == 7:
                    assert self.slots[slot] == history(sequence, index)
            for index in range(max(0, start - self.window + 1), end if self.window else 0):
                slot = sequence.window_pages[index // PAGE_TOKENS], index % PAGE_TOKENS
                if index >= start:
                    self.window_slots[slot] = history(sequence, index)
                elif index % 8 == 7:
                    assert self.window_slots[slot] == history(sequence, index)
            scheduler.advance(chunk)
            assert len(sequence.window_pages) <= pages_for(self.window) + 1
            if chunk.is_last:
                sequence.token_ids.append(1)
                if len(sequence.token_ids) == self.goals[sequence]:
                    self.end(sequence)
        if plan.encode:
            self.encoded.add(plan.encode.digest)
        held = {page for sequence in scheduler.running for page in sequence.pages}
        assert scheduler.pool.available == scheduler.pool.size - len(held)
        return plan

    def add(self, sequence, answer, owner=None):
        sequence.owner = owner or sequence.owner
        self.goals[sequence] = len(sequence.token_ids) + answer
        self.scheduler.add(sequence)
        return sequence

    def end(self, sequence):
        del self.goals[sequence]
        self.scheduler.remove(sequence)


ARRIVAL = st.tuples(st.integers(1, 200), st.integers(0, 1), st.integers(0, 2), st.integers(1, 88))
OWNER = st.sampled_from([None, "a", "a", "b"])


@settings(max_examples=200)
@given(
    st.sampled_from([7, 32, 100]),
    st.sampled_from([0, 4, 33, 64]),
    st.fixed_dictionaries(
        {"is_recurrent": st.booleans(), "two_way_tokens": st.sampled_from([0, 40])}
    ),
    st.lists(
        st.tuples(ARRIVAL, OWNER, st.integers(0, 12), st.none() | st.integers(0, 9)), max_size=12
    ),
)
def test_no_page_leaks_or_is_misread_under_arrivals_and_cancellations(
    step_tokens, window, state, events
):
    simulation, is_two_way = Simulation(step_tokens, window, **state), bool(state["two_way_tokens"])
    for (length, variant, picture, answer), owner, steps, victim in events:
        simulation.add(sequence_of(length, variant, picture, is_two_way), answer, owner)
        for _ in range(steps):
            simulation.step()
        if victim is not None and simulation.goals:
            simulation.end(list(simulation.goals)[victim % len(simulation.goals)])
    for _ in range(5000):
        if simulation.goals:
            simulation.step()
    assert not simulation.goals
    scheduler = simulation.scheduler
    for pool in scheduler.pool, scheduler.windows.pool, scheduler.snapshots.pool:
        assert sorted(pool.allocate() for _ in range(pool.size)) == list(range(pool.size))


def test_a_step_mixes_decodes_with_short_and_long_prompts():
    scheduler = Scheduler(100, step_tokens=80)  # A decode halves what prompts get.
    for length in (500, 300, 1, 12):
        scheduler.add(sequence_of(length))
    sizes = {len(c.sequence.token_ids): c.end - c.start for c in scheduler.schedule(()).chunks}
    assert sizes == {1: 1, 500: 20, 12: 12, 300: 8}


def test_a_lone_prompt_fills_a_step_unless_somebody_is_being_answered():
    for lengths, expected in [([500], 80), ([500, 1], 20)]:
        scheduler = Scheduler(100, step_tokens=80)
        for length in lengths:
            scheduler.add(sequence_of(length))
        assert max(chunk.end for chunk in scheduler.schedule(()).chunks) == expected


def test_equal_prompts_that_arrive_together_share_their_work():
    simulation = Simulation(32)
    twins = [simulation.add(sequence_of(100), answer=1) for _ in range(2)]
    while simulation.goals:
        simulation.step()
    assert [sequence.cached_tokens for sequence in twins] == [0, 96]


def distinct(length, number):
    return Sequence(Prompt([number] * length))


@pytest.mark.parametrize(
    ("owners", "each", "length", "pages"),
    [(1, 64, 10, 1000), (4, 16, 10, 1000), (3, 64, 10, 1000), (1, 64, 10, 40), (1, 64, 300, 1000)],
    ids=["one call", "four calls", "a queue behind them", "every page", "their prompts"],
)
def test_a_newcomer_starts_at_once_beside_calls_that_fill_the_engine(owners, each, length, pages):
    simulation = Simulation(512, pages=pages, max_running=64)
    for number in range(owners * each):
        simulation.add(distinct(length, number), answer=8, owner=1 + number // each)
    simulation.step()
    newcomer = simulation.add(distinct(310 if length == 300 else 100, -1), answer=2)
    for _ in range(3):
        simulation.step()
    assert len(newcomer.token_ids) > len(newcomer.prompt.token_ids)


def test_a_large_call_gets_a_part_of_a_shared_step_and_its_answers_take_turns():
    simulation = Simulation(512, pages=1000, max_running=64)
    many = [simulation.add(distinct(1, number), answer=99, owner="n") for number in range(48)]
    assert len(simulation.step().chunks) == 48
    simulation.add(distinct(1, -1), answer=6)
    assert [len(simulation.step().chunks) for _ in range(7)] == [17] * 6 + [48]
    assert {len(sequence.token_ids) for sequence in many} == {5}


def test_a_newcomers_first_step_is_not_filled_with_a_large_calls_prompts():
    simulation = Simulation(512, pages=1000, max_running=64)
    for number in range(60):
        simulation.add(distinct(20, number), answer=9, owner="n")
    newcomer = simulation.add(distinct(30, -1), answer=2)
    assert [chunk.end for chunk in simulation.step().chunks] == [20, 30]
    assert newcomer.generated == 1
    assert len(simulation.step().chunks) > 10


def test_short_prompts_pass_one_that_waits_for_pages_but_not_for_ever():
    simulation = Simulation(512)
    simulation.add(distinct(100, 0), answer=20)
    large = simulation.add(distinct(270, 1), answer=1)
    for number in range(2, 40):
        short = simulation.add(distinct(5, number), answer=2)
        simulation.step()
        if number < 20:
            assert short.computed > large.computed == 0
    assert large not in simulation.goals


def test_a_sequence_that_gathers_waits_for_its_own_owners_prompts_alone():
    simulation, owner = Simulation(step_tokens=16), object()
    own, other = simulation.add(sequence_of(3), 40, owner), simulation.add(sequence_of(4), 40)
    own.gathers = other.gathers = True
    simulation.step()
    late = simulation.add(sequence_of(61, picture=1), 5, owner)
    while late.remaining > 1:  # A last token costs no more than a decode.
        ran = [chunk.sequence for chunk in simulation.step().chunks]
        assert other in ran
        assert own not in ran
    assert {chunk.sequence for chunk in simulation.step().chunks} == {own, other, late}
