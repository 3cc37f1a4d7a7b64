"""Converts a number or a date as it is printed. What can be read in two ways is not guessed."""

import datetime
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Literal

DateOrder = Literal["dmy", "mdy"]

# A whole part, and any decimals. These are 1,234.5, 1,23,456.7, 1 234.5 and 1'234.5.
_WITH_POINT = re.compile(
    r"(\d+|[1-9]\d{0,2}(?:[, '\u2019]\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.(\d+))?"
)
_WITH_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}(?:[. '\u2019]\d{3})+)(?:,(\d+))?")  # 1.234,5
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
EARLIEST_YEAR, YEARS_AHEAD = 1800, 100
# In English, German, French, Spanish, Italian, Portuguese and Dutch.
_MONTHS = (
    "jan january januar jänner janv janvier ene enero gen gennaio janeiro januari",
    "feb february februar févr février febrero febbraio fev fevereiro februari",
    "mar march mär märz mrz mars marzo março mrt maart",
    "apr april avr avril abr abril aprile",
    "may mai mayo mag maggio maio mei",
    "jun june juni juin junio giu giugno junho",
    "jul july juli juil juillet julio lug luglio julho",
    "aug august août ago agosto augustus",
    "sep sept september septembre septiembre set settembre setembro",
    "oct october okt oktober octobre octubre ott ottobre out outubro",
    "nov november novembre noviembre novembro",
    "dec december dez dezember déc décembre dic diciembre dicembre dezembro",
)
_MONTH_NUMBERS = {name: str(n) for n, names in enumerate(_MONTHS, 1) for name in names.split()}


class Unclear(ValueError):
    """Why an answer gives no value."""


class Ambiguous(Unclear):
    """The value is there, but it can be read in several ways."""


def number_in(text: str, whole: bool = False) -> Decimal:
    """The first number in `text`. With `whole`, only a reading that is an integer counts."""
    found = _NUMBER.search(unicodedata.normalize("NFKC", text))
    if not found or found["scaled"]:
        raise Unclear("is not a plain number")
    digits = re.sub(r"^0*(?=\d)", "", f"0{found['digits']}")  # 007 is 7, and .5 is 0.5.
    # After $ or £, a comma before three digits marks thousands.
    is_english = re.search(r"[$\u00a3][\d,]+,\d{3}$", found["before"] + digits)
    styles = [_WITH_POINT] if is_english else [_WITH_POINT, _WITH_COMMA]
    readings = {
        Decimal(".".join([re.sub(r"\D", "", parts[1]), parts[2] or ""]))
        for style in styles
        if (parts := style.fullmatch(digits))
    }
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
    if not (found := _DATE.search(unicodedata.normalize("NFKC", text))):
        raise Unclear("is not a whole date")
    numbers = re.findall(r"\d+", found[0])
    orders = ["ymd"] if found["iso"] else [order] if order else ["dmy", "mdy"]
    if found["named"]:
        words = re.findall(r"[^\W\d]+", found[0].lower())
        if not (months := [_MONTH_NUMBERS[word] for word in words if word in _MONTH_NUMBERS]):
            raise Unclear("has no month whose name is known")
        numbers, orders = [months[0], *numbers], ["mdy"]
    dates = set()
    for each in orders:
        form = " ".join(f"%{part}" for part in each)
        form = form.replace("y", "Y") if len(numbers[each.index("y")]) == 4 else form
        with suppress(ValueError):
            dates.add(datetime.datetime.strptime(" ".join(numbers), form).date())
    if len(dates) > 1:
        raise Ambiguous(f"could be {' or '.join(map(str, sorted(dates)))} (--date-order)")
    latest = datetime.date.today().year + YEARS_AHEAD
    if not dates or not EARLIEST_YEAR <= (date := dates.pop()).year <= latest:
        raise Unclear("is not a possible date")
    return date
