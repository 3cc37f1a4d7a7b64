"""Draws the sample document, with reportlab: python examples/draw_report.py examples/report.pdf"""

import sys

from reportlab.lib.styles import getSampleStyleSheet
from reportlab.platypus import Paragraph, SimpleDocTemplate, Spacer, Table

ROWS = [
    ["Drink", "Cups", "Takings"],
    ["Flat white", "1240", "$4,712.00"],
    ["Orange juice", "385", "$1,232.00"],
    ["Green tea", "290", "$754.00"],
]
TEXTS = [
    ("Heading1", "Corner Cafe in March"),
    ("BodyText", "The terrace opened on the tenth, and mornings have been busier ever since."),
    ("Heading2", "What we sold"),
    ("BodyText", "Coffee still brings in most of the takings, but juice is catching up."),
]

if __name__ == "__main__":
    styles = getSampleStyleSheet()
    story = [Paragraph(text, styles[style]) for style, text in TEXTS]
    table = Table(ROWS, 110, style=[("GRID", (0, 0), (-1, -1), 0.5, "grey")], hAlign="LEFT")
    SimpleDocTemplate(sys.argv[1], invariant=True).build([*story, Spacer(0, 12), table])
