"""What the sources guess, and how much of it is drafted."""

import random
from itertools import islice, repeat

import pytest

from inlaid.drafts import Drafter
from inlaid.sampling.lookup import GAP, IndexedText, Lookup, Prediction, Repetition
from inlaid.scheduling.speculation import MAX_DRAFT, RowCost, choose_drafts

TEXT = list(range(100, 200))


def after(source, answer):
    for token in answer:
        source.follow(token)
    return source


def expected(source, count=3):
    return [token for token, _ in islice(source.guesses(), count)]


@pytest.mark.parametrize(
    ("answer", "place"),
    [
        (TEXT[:10], 10),
        ([*TEXT[:10], 7], 11),  # One token for another.
        ([*TEXT[:10], 7, 8, 9, TEXT[10]], 11),  # An insertion.
        ([*TEXT[:10], TEXT[14]], 15),  # A deletion.
        ([*TEXT[:10], *TEXT[70:72]], 72),
        ([*TEXT[50:60], *TEXT[3:5]], 5),
    ],
)
def test_the_place_is_found_again_after_a_miss(answer, place):
    assert expected(after(Prediction(IndexedText(TEXT)), answer)) == TEXT[place : place + 3]


def test_the_longest_match_wins_and_then_the_next_place():
    text = IndexedText([1, 2, 30, 9, 1, 2, 31, *TEXT[:9], 50, *TEXT[20:30], 1, 2, 32, 1, 2, 33])
    assert expected(after(Lookup(text), [9, 1, 2]), 1) == [31]
    assert expected(after(Lookup(text), [*TEXT[:9], 60, 1, 2]), 1) == [32]


def test_a_draft_stops_at_media_and_at_the_answers_limit():
    source = Lookup(IndexedText([1, 2, 3, 4, 5, GAP, 6]))
    assert expected(after(source, [1, 2]), 9) == [3, 4, 5]
    assert expected(after(Drafter([Prediction(IndexedText(TEXT))], 5), TEXT[:2]), 9) == TEXT[2:4]


def test_a_loop_is_drafted_past_the_end_of_the_answer():
    assert expected(after(Repetition(), [7, 1, 2, 3, 1, 2]), 7) == [3, 1, 2, 3, 1, 2, 3]


def test_a_predictions_tally():
    source = after(Prediction(IndexedText(TEXT)), [*TEXT[:30], 1, 2, *TEXT[60:90]])
    assert source.tally() == (60, 40)


def test_a_text_that_misleads_costs_little():
    draw = random.Random(0).randrange
    source, rows = Lookup(IndexedText(draw(30) for _ in range(3000))), 0
    for _ in range(500):
        source.follow(draw(30))
        rows += len(*choose_drafts([source.guesses()], 0.25, 64))
    assert 0.25 * rows < 0.02 * 1.25 * 500  # The rows add less than 2% to the steps' time.


def test_a_token_reads_a_bounded_part_of_any_text():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            self.reads += 1
            return super().__getitem__(index)

    def reads(length):
        text = IndexedText([0] * length)
        text.tokens = Counted(text.tokens)
        after(Lookup(text), ([0] * 40 + [1]) * 25)
        return text.tokens.reads

    assert reads(50_000) == reads(500)


def lengths(chances, ratio, most_rows=64, redone_rows=0):
    guesses = [repeat((1, chance)) for chance in chances]
    return list(map(len, choose_drafts(guesses, ratio, most_rows, redone_rows)))


def test_a_drafts_length_follows_its_chances_and_the_cost_of_a_row():
    (poor,), (fair,), (sure,) = (lengths([chance], 0.25) for chance in (0.1, 0.7, 1.0))
    assert 0 == poor < fair < sure == MAX_DRAFT
    assert lengths([0.7], 0.03) > [fair] > lengths([0.7], 1.5)
    assert lengths([0.7], 0.25, redone_rows=16) == [0]
    assert lengths([0.7] * 16, 0.25) == [0] * 16
    assert sum(lengths([1.0] * 10, 0.25, most_rows=40)) == 30


def test_the_cost_of_a_row_is_measured_through_pauses_and_a_change_of_load():
    cost = RowCost()
    for step, rows in enumerate([1, 4, 4, 16, 1, 2, 9] * 4):
        pause = 5 if step % 9 == 0 else 0
        cost.observe(rows, (1 + 0.1 * rows) * (1 if step < 20 else 3) + pause)
    assert cost.ratio == pytest.approx(0.1)
