"""Tables in OTSL, where each place of the grid has a tag that begins a cell or joins one."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby

from inlaid.results import Cell

_HEADERS = ("ched", "rhed", "srow")  # Of a column, a row and a section.
_JOINS = {"lcel": (0, -1), "ucel": (-1, 0), "xcel": (-1, 0)}  # Where the place that it joins lies.
TAGS = ("fcel", "ecel", "nl", *_HEADERS, *_JOINS)


def cells_of(pieces: Iterable[tuple[str, str]]) -> list[Cell]:
    """The cells in reading order, from each tag and the text after it. Rows may be ragged.

    Text where none belongs, and a join with nothing to join, get a cell of their own.
    """
    cells: list[Cell] = []
    owners: dict[tuple[int, int], int] = {}  # The index of the cell that covers each place.
    row = column = 0
    for tag, written in pieces:
        text = " ".join(written.split())
        if tag == "nl":
            row, column = row + bool(column), 0
        if tag in ("", "nl") and not text:
            continue
        up, left = _JOINS.get(tag, (0, 0))
        index = None if text else owners.get((row + up, column + left))
        if index is None:
            index = len(cells)
            cells.append(Cell(text=text, row=row, column=column, is_header=tag in _HEADERS))
        elif (cell := cells[index]).row == row:
            cells[index] = replace(cell, column_span=column - cell.column + 1)
        elif cell.column == column:
            cells[index] = replace(cell, row_span=row - cell.row + 1)
        owners[row, column] = index
        column += 1
    return cells


def as_text(cells: Iterable[Cell]) -> str:
    """A line for each row, with a tab for each column that is passed."""
    lines = []
    for _, row in groupby(cells, lambda cell: cell.row):
        texts = {cell.column: cell.text for cell in row}
        lines.append("\t".join(texts.get(column, "") for column in range(max(texts) + 1)))
    return "\n".join(line.rstrip("\t") for line in lines).strip("\n")
