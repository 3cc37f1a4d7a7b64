"""The table of `ask --each`, in CSV or JSONL, which is also the record of how far a job has come.

A row is kept as the text that the file holds, so what a user has corrected in it stays. A hidden
file beside the table says which question it answers.
"""

import csv
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from inlaid.batch.journal import Journal
from inlaid.batch.rows import FILE, PROBLEM
from inlaid.errors import InputError

VERSION = 1
# A spreadsheet runs a cell that begins so. After an apostrophe, it is text.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")


class Number(str):
    """A number's digits as they were printed, for CSV."""


class Row(NamedTuple):
    file: str
    text: str  # With its line ending.
    has_failed: bool  # It has a problem and no value, so its file is tried again.


class Csv:
    start = "\ufeff"  # Without it, Excel does not take a file for UTF-8.

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns
        self.header = self._line(columns)

    def row(self, cells: Mapping[str, Any], printed: Mapping[str, str]) -> str:
        numbers = {name: Number(digits) for name, digits in printed.items()}
        return self._line([{**cells, **numbers}.get(name) for name in self.columns])

    def key(self, file: str) -> str:
        return self._cell(file)

    def rows(self, text: str) -> Iterator[Row]:
        """Raises `ValueError` if this is not such a table. A last row that is cut is left out."""
        file = io.StringIO(text, newline="")
        csv.field_size_limit(max(csv.field_size_limit(), len(text)))
        records, start = csv.reader(iter(file.readline, "")), 0
        for cells in records:
            own, start = text[start : file.tell()], file.tell()
            if start == len(text) and (not own.endswith(("\n", "\r")) or own.count('"') % 2):
                return
            if start == len(own):
                if cells != list(map(self._cell, self.columns)):
                    raise ValueError("its first line is not the header, with commas")
            elif any(cells):
                if len(cells) != len(self.columns):
                    raise ValueError(f"its line {records.line_num} has {len(cells)} cells")
                yield Row(cells[0], own, bool(cells[-1]) and not any(cells[1:-1]))

    def _line(self, values: Sequence[Any]) -> str:
        csv.writer(line := io.StringIO()).writerow(map(self._cell, values))
        return line.getvalue()

    def _cell(self, value: Any) -> str:
        if isinstance(value, Number) or value is None:
            return value or ""
        if not isinstance(value, str):
            return json.dumps(value, ensure_ascii=False)
        text = value.encode(errors="backslashreplace").decode().replace("\0", "\ufffd")
        return f"'{text}" if _FORMULA.match(text) else text


class JsonLines:
    start = header = ""

    def __init__(self, columns: Sequence[str]) -> None:
        self.columns = columns

    def row(self, cells: Mapping[str, Any], printed: Mapping[str, str]) -> str:
        return json.dumps({name: cells.get(name) for name in self.columns}) + "\n"

    def key(self, file: str) -> str:
        return file

    def rows(self, text: str) -> Iterator[Row]:
        for number, line in enumerate(io.StringIO(text, newline=""), 1):
            if line.strip() and line.endswith(("\n", "\r")):
                try:
                    file, *values, problem = map(json.loads(line).__getitem__, self.columns)
                except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
                    raise ValueError(f"its line {number} is not a row") from None
                yield Row(str(file), line, bool(problem) and all(v is None for v in values))


Format = Csv | JsonLines
FORMATS: dict[str, type[Format]] = {".csv": Csv, ".jsonl": JsonLines, ".ndjson": JsonLines}


def stamp_of(path: Path) -> Path:
    """The hidden file that says which question a table answers."""
    return path.with_name(f".{path.name}.inlaid")


class Table:
    """Rows are appended as they finish, and put in the order of `files` at the end."""

    def __init__(self, path: Path, form: Format, question: object, files: Sequence[str]) -> None:
        """Opens and locks the file. One that answers another `question` is refused."""
        self._path, self._form = path, form
        self._order = {form.key(file): place for place, file in enumerate(files)}
        self._journal = Journal(path)
        try:
            with self._journal.explaining():
                self._resume({"version": VERSION, "question": json.loads(json.dumps(question))})
        except BaseException:
            self._journal.close()
            raise
        self._done = {row.file for row in self._rows}

    def has(self, file: str) -> bool:
        return self._form.key(file) in self._done

    def append(self, cells: Mapping[str, Any], printed: Mapping[str, str]) -> None:
        row = Row(self._form.key(cells[FILE]), self._form.row(cells, printed), bool(cells[PROBLEM]))
        self._journal.append(row.text.encode())
        self._rows.append(row)

    def finish(self) -> None:
        """Sort the rows by their files. Those of files that this run was not given come first."""
        ordered = sorted(self._rows, key=lambda row: self._order.get(row.file, -1))
        if ordered != self._rows:
            self._write(ordered)

    def close(self) -> None:
        """A new table that got no row is emptied, so that any question may take its name."""
        if self._is_new and not self._rows and not self._journal.file.closed:
            self._journal.file.truncate(0)
        self._journal.close()

    def _resume(self, stamp: dict[str, Any]) -> None:
        self._journal.file.seek(0)
        data, rows = self._journal.file.read(), []
        self._is_new = not data
        if self._is_new:
            stamp_of(self._path).write_text(json.dumps(stamp), "ascii")
        elif (difference := self._difference(stamp)) is not None:
            raise InputError(f"{self._path}: {difference}; name another --out, or remove it")
        try:
            text = data.rstrip(b"\0").decode(json.detect_encoding(data), "surrogateescape")
            rows = list(self._form.rows(text))
            "".join(row.text for row in rows).encode()  # Raises if a kept row did not decode.
        except (ValueError, csv.Error) as error:
            cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
            raise InputError(
                f"{self._path}: cannot be added to, since {cause}; mend it, or name another --out"
            ) from None
        self._write([row for row in rows if not (row.has_failed and row.file in self._order)], data)

    def _difference(self, stamp: dict[str, Any]) -> str | None:
        with suppress(OSError, ValueError, LookupError, TypeError):
            old = json.loads(stamp_of(self._path).read_bytes())
            if old["version"] > VERSION:
                return "was made by a newer Inlaid"
            asked, now = old["question"], stamp["question"]
            changed = [name for name in now | asked if asked.get(name) != now.get(name)]
            return f"was made with another {changed[0]}" if changed else None
        return f"is there, and no {stamp_of(self._path).name} says that it answers this question"

    def _write(self, rows: list[Row], present: bytes | None = None) -> None:
        self._rows = rows
        form = self._form
        data = "".join([form.start, form.header, *(row.text for row in rows)]).encode()
        if data != present:
            self._journal.rewrite([data])
