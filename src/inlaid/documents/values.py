"""Converts a number or a date as it is printed. What can be read in two ways is not guessed."""

import datetime
import re
import threading
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any, Literal

DateOrder = Literal["dmy", "mdy"]

# Between them they write 1,234.5, 1,23,456.7, 1.234,5, 1 234,5 and 1'234.5.
_POINT_LOCALES, _OTHER_LOCALES = ("en_US", "en_IN"), ("de_DE", "fr_FR", "de_CH")
_NUMBER = re.compile(
    r"(?P<before>(?:(?<!\w)[-\u2212(])?(?:[^\w\s.,:-]|[A-Z]{3} ?)?(?:(?<!\w)[-\u2212])?)"
    r"(?P<digits>[.,]?\d+(?:[.,:/'\u2019-]\d+| \d{3}(?!\d))*)(?P<after>(?:[-)](?!\w))?)"
    r"(?P<scaled>[eE][-+]?\d| ?(?:[kKM]|bn|thousand|million|billion)\b)?"
)
_MONTH, _DAY = r"[^\W\d]{3,}\.?", r"\d{1,2}(?:st|nd|rd|th|er)?"
_DATE = re.compile(
    r"(?<!\d)(?:(?P<iso>\d{4} ?[-/.\u5e74] ?\d{1,2} ?[-/.\u6708] ?\d{1,2}\u65e5?)"
    r"|\d{1,2}[-/.] ?\d{1,2}[-/.] ?(?:\d{4}|\d\d)"
    rf"|(?P<named>{_DAY}[-/. ]*(?:of |de )?{_MONTH}[-/, ]*(?:de )?(?:\d{{4}}|\d\d)"
    rf"|{_MONTH} ?{_DAY},? ?\d{{4}}))(?![\d:])"
)
_PARSING = threading.Lock()  # dateparser changes settings that its calls share.
EARLIEST_YEAR, YEARS_AHEAD = 1800, 100


class Unclear(ValueError):
    """Why an answer gives no value."""


class Ambiguous(Unclear):
    """The value is there, but it can be read in several ways."""


def number_in(text: str, whole: bool = False) -> Decimal:
    """The first number in `text`. With `whole`, only a reading that is an integer counts."""
    from babel.numbers import NumberFormatError, get_group_symbol, parse_decimal

    found = _NUMBER.search(unicodedata.normalize("NFKC", text))
    if not found or found["scaled"]:
        raise Unclear("is not a plain number")
    digits = re.sub(r"^0*(?=\d)", "", f"0{found['digits']}")  # 007 is 7, and .5 is 0.5.
    # After $ or £, a comma before three digits marks thousands.
    is_english = re.search(r"[$\u00a3][\d,]+,\d{3}$", found["before"] + digits)
    readings = set()
    for locale in _POINT_LOCALES + (() if is_english else _OTHER_LOCALES):
        with suppress(NumberFormatError, ArithmeticError):
            symbol = get_group_symbol(locale)
            grouped = digits if symbol in ".," else re.sub("[ '\u2019]", symbol, digits)
            readings.add(parse_decimal(grouped, locale, strict=True))
    readings = {value for value in readings if not whole or value == int(value)}
    if len(readings) > 1:
        raise Ambiguous(f"could be {' or '.join(map(str, sorted(readings)))}")
    if not readings:
        raise Unclear("is not a whole number" if whole else "is not a number")
    signs = found["before"] + found["after"]
    is_negative = set(signs) & set("-\u2212") or set("()") <= set(signs)
    return -readings.pop() if is_negative else readings.pop()


def date_in(text: str, order: DateOrder | None = None) -> datetime.date:
    """The first date in `text` that has a day, a month and a year."""
    import dateparser

    if not (found := _DATE.search(text)):
        raise Unclear("is not a whole date")
    orders = (
        ["ymd"] if found["iso"] else ["dmy"] if found["named"] else [order or "dmy", order or "mdy"]
    )
    dates = set()
    for each in set(orders):
        settings: Any = {
            "DATE_ORDER": each.upper(),
            "STRICT_PARSING": True,
            "PARSERS": ["absolute-time"],
        }
        with _PARSING:
            parsed = dateparser.parse(
                found[0], languages=None if found["named"] else ["en", "zh"], settings=settings
            )
        if parsed:
            dates.add(parsed.date())
    if not found["named"]:  # The library swaps a day and a month to make a date of any it can.
        numbers = [int(number) for number in re.findall(r"\d+", found[0])]
        places = {"ymd": numbers[:0:-1], "dmy": numbers[:2], "mdy": numbers[1::-1]}
        dates = {d for d in dates if any([d.day, d.month] == places[each] for each in orders)}
    if len(dates) > 1:
        raise Ambiguous(f"could be {' or '.join(map(str, sorted(dates)))} (--date-order)")
    latest = datetime.date.today().year + YEARS_AHEAD
    if not dates or not EARLIEST_YEAR <= (date := dates.pop()).year <= latest:
        raise Unclear("is not a possible date")
    return date
