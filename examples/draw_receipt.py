"""Draws the sample picture: python examples/draw_receipt.py examples/receipt.jpg"""

import sys

from PIL import Image, ImageDraw, ImageFont

ITEMS = {"Flat white": 3.80, "Lemon tart": 4.50, "Orange juice": 3.20, "Cheese roll": 5.25}


def draw_receipt():
    paper = Image.new("RGB", (560, 700), "#fbfaf5")
    draw = ImageDraw.Draw(paper)

    def write(x, y, text, size, anchor):
        draw.text((x, y), text, "#222", ImageFont.load_default(size), anchor)

    def row(y, name, price, size):
        write(50, y, name, size, "lm")
        write(510, y, f"${price:.2f}", size, "rm")

    write(280, 70, "CORNER CAFE", 52, "mm")
    write(280, 125, "Table 4", 28, "mm")
    for y in (175, 465):
        draw.line((50, y, 510, y), "#222", 2)
    for index, (name, price) in enumerate(ITEMS.items()):
        row(230 + 60 * index, name, price, 34)
    row(525, "TOTAL", sum(ITEMS.values()), 44)
    write(280, 630, "Thank you!", 28, "mm")

    table = Image.new("RGB", (640, 850), "#7a5a3c")
    tilted = paper.convert("RGBA").rotate(2, Image.Resampling.BICUBIC, expand=True)
    table.paste(tilted, (28, 65), tilted)
    return table


if __name__ == "__main__":
    draw_receipt().save(sys.argv[1], quality=85)
