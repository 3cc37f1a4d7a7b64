"""Draws receipts of varied layout, whose values are known."""

import datetime
import random
from decimal import Decimal
from typing import NamedTuple

import font_roboto
from PIL import Image, ImageDraw, ImageFilter, ImageFont

NAMES = ("Harbour", "Maple", "Sunrise", "Olive", "Northgate", "Bluebird", "Juniper", "Station")
TRADES = ("Bakery", "Hardware", "Pharmacy", "Books", "Grocery", "Cafe", "Florist", "Deli")
GOODS = ("Bread", "Batteries", "Notebook", "Tea", "Soap", "Apples", "Candles", "Tape", "Olive oil")
DATES = ("%Y-%m-%d", "%d %b %Y", "%B %d, %Y", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%m/%d/%y")
TOTALS = ("TOTAL", "Total", "Total due", "Amount due", "Grand total")


class Receipt(NamedTuple):
    picture: Image.Image
    values: dict  # A value that the receipt lacks is None.
    printed: dict


def receipt(seed):
    draw = random.Random(seed)
    shop = f"{draw.choice(NAMES)} {draw.choice(TRADES)}"
    # After the 12th, so that the order of day and month can be told from the receipt alone.
    date = datetime.date(draw.randint(2021, 2026), draw.randint(1, 12), draw.randint(13, 28))
    prices = {
        good: Decimal(draw.randint(60, 4000)) / 100 for good in draw.sample(GOODS, 2 + seed % 5)
    }
    tax = round(sum(prices.values()) * Decimal("0.08"), 2)
    total, number = sum(prices.values()) + tax, draw.randint(1000, 99999) if seed % 2 else None
    payment, form = draw.choice(("cash", "card")), draw.choice(("${}", "{}", "£{}", "{} €"))

    def money(amount):
        return form.format(f"{amount:.2f}".replace(".", "," if "€" in form else "."))

    printed = {"shop": shop, "date": date.strftime(draw.choice(DATES)), "total": money(total)}
    when = (draw.choice(("", "Date: ")) + printed["date"], f"{draw.randint(8, 19)}:{seed % 60:02}")
    rows = [(f"{draw.randint(2, 98)} {draw.choice(NAMES)} Road", ""), ("", "")]
    rows += [(f"Order number: {number}", "")] * bool(number)
    rows += [(good, money(price)) for good, price in prices.items()]
    rows += [("", ""), ("Subtotal", money(total - tax)), ("Tax", money(tax))]
    rows += [(draw.choice(TOTALS), money(total)), (f"Paid by {payment}", "")]
    rows += [("Tendered", money(total // 10 * 10 + 10))] * (payment == "cash")
    rows.insert(draw.choice((1, len(rows))), when)
    values = {"shop": shop, "date": date.isoformat(), "total": total}
    others = {"payment": payment, "order_number": number}
    picture = _drawn(draw, shop, [*rows, ("", ""), ("Thank you!", "")])
    return Receipt(picture, values | others, printed | others)


def _drawn(draw, heading, rows):
    size, case = draw.randint(20, 26), draw.choice((str, str, str.upper))
    face = font_roboto.font_files[draw.choice(("Roboto", "RobotoMedium", "RobotoLight"))]
    font, large = ImageFont.truetype(face, size), ImageFont.truetype(face, size * 3 // 2)
    width, step, paper = 21 * size, round(size * draw.uniform(1.5, 2)), draw.randint(225, 255)
    picture = Image.new("L", (width, max(2 * width, step * (len(rows) + 5))), paper)
    pen, is_centred = ImageDraw.Draw(picture), draw.random() < 0.6
    place = (width // 2, step) if is_centred else (size, step)
    pen.text(place, case(heading), 20, large, "ma" if is_centred else "la")
    for line, (left, right) in enumerate(rows, 3):
        pen.text((size, line * step), case(left), 30, font)
        pen.text((width - size, line * step), right, 30, font, "ra")
    picture = picture.rotate(draw.uniform(-2, 2), Image.Resampling.BICUBIC, fillcolor=paper)
    return picture.filter(ImageFilter.GaussianBlur(draw.uniform(0, 0.8))).convert("RGB")
