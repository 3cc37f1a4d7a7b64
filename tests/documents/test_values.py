"""Printed values, and the answers that hold them."""

import datetime
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inlaid.documents.fields import Field, fields_of, read_fields
from inlaid.documents.values import Ambiguous, Unclear, date_in, number_in
from inlaid.errors import InputError

NUMBERS = {
    "$16.75.": "16.75",
    "98,96 €": "98.96",
    "1.234,50": "1234.50",
    "USD 1,234.50, with tax": "1234.50",
    "$1,234": "1234",
    "1\u202f234,5": "1234.5",
    "CHF 1'234.50": "1234.50",
    "1,23,456.70": "123456.70",
    "0.965": "0.965",
    "007": "7",
    ".5": "0.5",
    "-$12.50": "-12.50",
    "\u221212.50": "-12.50",
    "(12.50)": "-12.50",
    "12.50-": "-12.50",
    "No. A-17": "17",
    "a 12-month lease": "12",
}
DATES = {
    "2024-03-05T10:00": "2024-03-05",
    "on 15.06.2024 at 11:47": "2024-06-15",
    "07/22/25.": "2025-07-22",
    "04/04/2024": "2024-04-04",
    "Monday, March 3rd, 2024": "2024-03-03",
    "05-Mar-22": "2022-03-05",
    "3. März 2024": "2024-03-03",
    "3 de marzo de 2024": "2024-03-03",
    "1er février 2024": "2024-02-01",
    "12 OKT. 2023": "2023-10-12",
    "2024年3月5日": "2024-03-05",
}


@pytest.mark.parametrize(("printed", "value"), NUMBERS.items())
def test_a_number_as_printed(printed, value):
    assert number_in(printed) == Decimal(value)


@pytest.mark.parametrize(("printed", "value"), DATES.items())
def test_a_date_as_printed(printed, value):
    assert date_in(printed).isoformat() == value


def test_what_can_be_read_in_two_ways_is_not_guessed():
    with pytest.raises(Ambiguous, match=r"1\.234 or 1234"):
        number_in("1.234")
    with pytest.raises(Ambiguous, match="2024-03-04 or 2024-04-03"):
        date_in("03/04/2024")
    assert number_in("1.234", whole=True) == 1234
    assert date_in("03/04/2024", "mdy") == datetime.date(2024, 3, 4)


@pytest.mark.parametrize("text", ["16:44", "08/13/2022", "1.2.3", "3 million", "1e9", "none"])
def test_what_is_no_number(text):
    with pytest.raises(Unclear):
        number_in(text)


@pytest.mark.parametrize(
    "text",
    [
        "6805-10-20",
        "2024-13-05",
        "31/02/2024",
        "30 Feb 2024",
        "March 2024",
        "3 xyz 2024",
        "today",
        "11:47",
    ],
)
def test_what_is_no_date(text):
    with pytest.raises(Unclear):
        date_in(text)


@given(st.dates(datetime.date(1990, 1, 1), datetime.date(2060, 1, 1)), st.integers(0, 10**9))
def test_values_survive_their_printing(date, cents):
    assert date_in(f"{date:%d/%m/%Y}", "dmy") == date_in(f"{date:%B %d, %Y}") == date
    printed = f"{(amount := Decimal(cents) / 100):,.2f}"
    assert number_in(printed) == number_in(printed.translate(str.maketrans(".,", ",."))) == amount


@pytest.mark.parametrize(
    ("spec", "answer", "value"),
    [
        ("shop", 'called "St. Mary\'s Cafe."', "St. Mary's Cafe"),
        ("shop", "**Corner Cafe**, by the look of it.", "Corner Cafe"),
        ("state:paid|not paid", "NOT PAID.", "not paid"),
        ("signed:boolean", "No, it is not.", False),
        ("count:Integer", "1,200 boxes", 1200),
    ],
)
def test_a_value_in_an_answer(spec, answer, value):
    assert read_fields(spec)[0].value_in(answer) == value


@pytest.mark.parametrize("spec", ["", "a,a", "a:money", ":date", "a:x|"])
def test_fields_that_are_none(spec):
    with pytest.raises(InputError, match="--fields"):
        read_fields(spec)


def test_only_a_plain_schema_becomes_fields():
    plain = {
        "day": {"type": "string", "format": "date", "description": "Due"},
        "a": {"enum": ["x"]},
    }
    assert fields_of({"type": "object", "properties": plain}) == [
        Field("day", "date", (), "Due"),
        Field("a", "choice", ("x",)),
    ]
    assert fields_of({"properties": {"n": {"type": "integer", "minimum": 1}}}) is None
